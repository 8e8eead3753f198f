import json

import pytest
import torch

from tests.support.ranks import Launch
from zerotune.distributed.startup import join
from zerotune.engine.optimizer import lr_schedule
from zerotune.settings import request


@pytest.mark.parametrize(
    ("shape", "last"), [("constant", [4, 4, 4, 4]), ("linear", [4, 3.5, 3, 2.5]), ("cosine", [4, 3.7071, 3, 2.2929])]
)
def test_the_rate_warms_up_and_falls(shape, last):
    rate = lr_schedule(
        request({"objective": "sft", "learning_rate": 4, "min_lr": 2, "warmup": 0.3, "lr_scheduler": shape})
        .checked()
        .optimizer_spec,
        total=6,
    )
    assert [rate(step) for step in range(1, 7)] == pytest.approx([2, 4, *last], abs=1e-4)


def deepspeeds_own_learning_rates(config, file):
    """Those that its engine applies when it steps the JSON's scheduler by itself."""
    import deepspeed

    join()
    model, rates = torch.nn.Linear(1, 1), []
    settings = {"train_batch_size": 1, "scheduler": json.loads(config.read_text())["scheduler"]}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1e-3), config=settings)[0]
    for _ in range(6):
        rates.append(engine.optimizer.param_groups[0]["lr"])
        engine.backward(engine(torch.ones(1)).sum())
        engine.step()
    file.write_text(json.dumps(rates))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("WarmupLR", {"warmup_max_lr": 1e-3}),
        ("WarmupDecayLR", {"warmup_max_lr": 1e-3, "total_num_steps": 6}),
        ("WarmupCosineLR", {"total_num_steps": 6}),
    ],
)
def test_a_jsons_scheduler_gives_deepspeeds_own_learning_rates(config, tmp_path, name, params):
    path = config(scheduler={"type": name, "params": params | {"warmup_num_steps": 3}})
    result = Launch(deepspeeds_own_learning_rates, path, tmp_path / "rates.json", ranks=1).finish()
    assert result.statuses == [0], result.output
    schedule = lr_schedule(
        request({"objective": "sft", "deepspeed_config": path, "learning_rate": 1e-3}).checked().optimizer_spec, 6
    )
    assert list(map(schedule, range(1, 7))) == pytest.approx(json.loads((tmp_path / "rates.json").read_text()))
