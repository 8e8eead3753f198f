"""Runs on images equal the model's own processor and forward pass, one example at a time."""

import itertools

import pytest

from tests.support import plain, vision
from tests.support.ranks import train

_QUICK = {
    ("qwen3_5", 2, False),
    ("qwen3_vl", 2, True),
    ("qwen2_5_vl", 1, False),
    ("gemma3", 2, False),
    ("gemma4", 1, True),
    ("mistral3", 1, True),
    ("llava", 2, True),
    ("idefics3", 1, False),
}
_MATRIX = [
    pytest.param(*case, marks=() if case in _QUICK else pytest.mark.slow)
    for case in itertools.product(vision.FAMILIES, (1, 2), (False, True))
]


def with_frozen_tower(model):
    for parameter in vision.tower_parameters(model):
        parameter.requires_grad_(False)
    return model


@pytest.mark.parametrize(("family", "ranks", "trains_vision"), _MATRIX)
def test_sft_equals_the_models_own_forward(seeing, pictures, flags, family, ranks, trains_vision):
    folder = seeing(family)
    flags |= {"model_name": folder, "dataset_name": pictures / "single.jsonl", "train_vision": trains_vision}
    output = train(ranks, **flags)
    assert "packed" in output and "falls back" not in output
    model = vision.load(folder)
    if not trains_vision:
        with_frozen_tower(model)
    plain.assert_follows(flags, model, vision.Oracle(folder, pictures).sft, vision.rows(pictures), noise=1e-6)
