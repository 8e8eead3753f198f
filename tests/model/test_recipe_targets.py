"""A recipe's LoRA targets adapt the matrices that peft would adapt."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import tiny
from zerotune.model.lora.adapters import mark_trainable
from zerotune.options.resolved import LoadingRules, ModelSpec, NewLora

SEVEN = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def trainable(model):
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "mixtral", "phi3"])
@pytest.mark.parametrize("targets", [("all-linear",), SEVEN, (r".*\.0\..*o_proj",)])
def test_peft_chooses(family, targets):
    with torch.device("meta"):
        ours, theirs = tiny.model(family), tiny.model(family)
        get_peft_model(theirs, LoraConfig(r=2, target_modules=targets[0] if len(targets) == 1 else list(targets)))
    mark_trainable(
        ours, ModelSpec("m", new_lora=NewLora(2, 4, 0.05, targets), loading=LoadingRules(lets_peft_choose=True))
    )
    assert trainable(ours) == trainable(theirs) != {}
