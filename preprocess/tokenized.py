"""Rows that are already tokenized: `input_ids` with `labels` or a mask, or the ids of a prompt and two answers."""

import itertools
import os

from .fields import BadRow, Format, Row, required
from .shapes import Tokens
from .turns import from_json

_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_IGNORED = -100


def _numbers(row: Row, name: str, length: int | None = None) -> list[int]:
    values = from_json(required(row, name), name)
    if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
        raise BadRow(f"field '{name}' is not a list of whole numbers")
    if length not in (None, len(values)):
        raise BadRow(f"field '{name}' has {len(values):,} entries, and input_ids has {length:,}")
    return values


def convert(row: Row) -> list[Row]:
    """The row without its padding, or each of its sequences if TRL has packed it."""
    ids = _numbers(row, "input_ids")
    present = {
        name: _numbers(row, name, len(ids)) for name in FORMAT.optional if name != "seq_lengths" and row.get(name)
    }
    masks = [present[name] for name in _MASKS if name in present]
    if labels := present.get("labels"):
        if any(label not in (token, _IGNORED) for label, token in zip(labels, ids, strict=True)):
            raise BadRow("field 'labels' must hold each position's own token or -100, and must not be shifted")
        masks.append([label != _IGNORED for label in labels])
    is_real = present.get("attention_mask", [1] * len(ids))
    lengths = _numbers(row, "seq_lengths") if row.get("seq_lengths") else [len(ids)]
    if sum(lengths) != len(ids) or min(lengths) < 0:
        raise BadRow(f"field 'seq_lengths' does not add up to the {len(ids):,} entries of input_ids")
    ranges = itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0)))
    sequences = ([index for index in indices if is_real[index]] for indices in ranges)
    return [
        {"tokens": [Tokens([ids[at] for at in kept], [all(mask[at] for mask in masks) for at in kept])]}
        for kept in sequences
    ]


def convert_pair(row: Row) -> Row:
    """Without `prompt_ids`, the prompt is what the two sides begin with."""
    prompt = _numbers(row, "prompt_ids") if row.get("prompt_ids") else []
    sides = [_numbers(row, name) for name in ("chosen_ids", "rejected_ids")]
    if not all(side[: len(prompt)] == prompt for side in sides):
        sides = [prompt + side for side in sides]
    start = len(prompt or os.path.commonprefix(sides))
    return {"tokens": [Tokens(side, [index >= start for index in range(len(side))]) for side in sides]}


FORMAT = Format(
    "tokenized",
    convert,
    required={"input_ids": ()},
    optional=dict.fromkeys(("labels", *_MASKS, "attention_mask", "seq_lengths"), ()),
    # Beside a text, ids are of use only if they come with a loss mask. They may be another tokenizer's.
    accepts=lambda columns: "text" not in columns or any(name in columns for name in ("labels", *_MASKS)),
)
PAIRS = Format(
    "tokenized_pairs",
    convert_pair,
    required={f"{side}_ids": (f"{side}_input_ids", f"input_ids_{side}") for side in ("chosen", "rejected")},
    optional={"prompt_ids": ("prompt_input_ids",)},
)
