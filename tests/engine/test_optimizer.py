import pytest

from zerotune.engine.optimizer import learning_rate
from zerotune.options import resolve


@pytest.mark.parametrize(
    ("shape", "last"), [("constant", [4, 4, 4, 4]), ("linear", [4, 3.5, 3, 2.5]), ("cosine", [4, 3.7071, 3, 2.2929])]
)
def test_the_rate_warms_up_and_falls(shape, last):
    rate = learning_rate(resolve({"learning_rate": 4, "min_lr": 2, "warmup": 0.3, "lr_scheduler": shape}), total=6)
    assert [rate(step) for step in range(1, 7)] == pytest.approx([2, 4, *last], abs=1e-4)
