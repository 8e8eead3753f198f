"""Conditional SFT: train on good and bad answers alike, each after a control token that says which it is."""

from dataclasses import replace

from zerotune.data.needs import DataNeeds
from zerotune.objectives.sft import SFT


class ConditionalSFT(SFT):
    """It differs from SFT only in its data."""

    name = "csft"
    default_for = None
    needs = replace(
        SFT.needs,
        data=DataNeeds(kinds=("pair", "labelled"), answers="labelled", control_tokens=("<|good|>", "<|bad|>")),
    )
