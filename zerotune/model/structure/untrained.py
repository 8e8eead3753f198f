"""Find the added tokens whose embeddings a model has never trained, such as a base model's chat tokens.

A token that never occurs in pretraining gets the same gradient as every other such token, so their rows end up almost
equal. LoRA cannot teach a model to tell them apart, because it leaves the rows frozen.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zerotune.distributed.parameters import gathered
from zerotune.options.resolved import UsedTokens

_TWIN_DISTANCE = 0.1
"""A row has a twin if another is closer than this fraction of the typical distance between a row and its nearest.
For the ChatML tokens, the fraction is at most 0.04 in SmolLM2-135M, and at least 0.19 in its Instruct version."""
_TYPICAL_ROWS = 64
_ROWS_AT_ONCE = 8192


def _to_nearest_row(weight: Tensor, rows: Sequence[int]) -> Tensor:
    """The distance from each of these rows to the nearest other row."""
    chosen = weight[list(rows)].float()  # [rows, hidden]
    distances = []
    for block in weight.split(_ROWS_AT_ONCE):  # The whole matrix in fp32 could take gigabytes.
        distances.append(torch.cdist(chosen, block.float()))
    # Each row is nearest to itself, so the second smallest of its distances is the one to another row.
    two_nearest = torch.cat(distances, 1).topk(2, largest=False).values  # [rows, 2]
    return two_nearest[:, 1]


def _with_twins(table: nn.Module | None, rows: Sequence[int]) -> set[int]:
    """The table may be in one of peft's wrappers. If it trains in full, none of its rows needs to be found."""
    if not rows or table is None or hasattr(table, "modules_to_save"):
        return set()
    if hasattr(table, "token_adapter"):
        table = table.get_submodule("token_adapter.base_layer")
    weight = cast(Tensor, table.weight)
    # Any row may be the nearest, so the whole table is gathered.
    with torch.no_grad(), gathered([weight]):
        stride = max(1, len(weight) // _TYPICAL_ROWS)
        typical_rows = range(0, len(weight), stride)
        all_distances = _to_nearest_row(weight, [*rows, *typical_rows])
    distances, typical_distances = all_distances.split([len(rows), len(typical_rows)])
    threshold = _TWIN_DISTANCE * typical_distances.median()
    return {row for row, distance in zip(rows, distances, strict=True) if distance < threshold}


def untrained_tokens(model: PreTrainedModel, used: UsedTokens) -> set[int]:
    """Those of the tokens that the model cannot tell from another token, where it reads them or predicts them."""
    predicted = _with_twins(model.get_output_embeddings(), used.as_target)
    return predicted | _with_twins(model.get_input_embeddings(), used.anywhere)
