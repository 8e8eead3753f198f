"""Rows that are already tokenized: `input_ids` with `labels` or a mask, or the ids of a prompt and two answers."""

import os

from .fields import BadRow, Format, Row, required
from .shapes import Tokens
from .turns import from_json

_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_PER_TOKEN = ("labels", *_MASKS, "attention_mask")
_IGNORED = -100  # PyTorch's cross entropy leaves a position with this label out of the loss.


def _numbers(row: Row, name: str, length: int | None = None) -> list[int]:
    values = from_json(required(row, name), name)
    if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
        raise BadRow(f"field '{name}' is not a list of whole numbers")
    if length not in (None, len(values)):
        raise BadRow(f"field '{name}' has {len(values):,} entries, and input_ids has {length:,}")
    return values


def _loss_masks(ids: list[int], per_token: dict[str, list[int]]) -> list[list[int]]:
    """Each of the row's masks. A token is in the loss only if all of them keep it."""
    masks = [per_token[name] for name in _MASKS if name in per_token]
    labels = per_token.get("labels")
    if labels:
        if any(label not in (token, _IGNORED) for label, token in zip(labels, ids, strict=True)):
            raise BadRow("field 'labels' must hold each position's own token or -100, and must not be shifted")
        masks.append([label != _IGNORED for label in labels])
    return masks


def convert(row: Row) -> list[Row]:
    """The row without its padding, or each of its sequences if TRL has packed it."""
    ids = _numbers(row, "input_ids")
    per_token = {}
    for name in _PER_TOKEN:
        if row.get(name):
            per_token[name] = _numbers(row, name, len(ids))
    masks = _loss_masks(ids, per_token)
    attention_mask = per_token.get("attention_mask", [1] * len(ids))
    lengths = [len(ids)]
    if row.get("seq_lengths"):
        lengths = _numbers(row, "seq_lengths")
    if sum(lengths) != len(ids) or min(lengths) < 0:
        raise BadRow(f"field 'seq_lengths' does not add up to the {len(ids):,} entries of input_ids")

    examples = []
    start = 0
    for length in lengths:
        sequence = Tokens([], [])
        for position in range(start, start + length):
            if attention_mask[position]:
                sequence.ids.append(ids[position])
                sequence.loss_mask.append(all(mask[position] for mask in masks))
        examples.append({"tokens": [sequence]})
        start += length
    return examples


def convert_pair(row: Row) -> Row:
    """Without `prompt_ids`, the prompt is what the two sides begin with."""
    prompt = []
    if row.get("prompt_ids"):
        prompt = _numbers(row, "prompt_ids")
    chosen = _numbers(row, "chosen_ids")
    rejected = _numbers(row, "rejected_ids")
    # Some files repeat the prompt in both sides, and others hold only the answers.
    if chosen[: len(prompt)] != prompt or rejected[: len(prompt)] != prompt:
        chosen = prompt + chosen
        rejected = prompt + rejected
    # `commonprefix` compares item by item, so it works on lists of ids as well as on paths.
    prompt_length = len(prompt or os.path.commonprefix([chosen, rejected]))
    sides = []
    for ids in (chosen, rejected):
        loss_mask = [position >= prompt_length for position in range(len(ids))]
        sides.append(Tokens(ids, loss_mask))
    return {"tokens": sides}


FORMAT = Format(
    "tokenized",
    convert,
    required={"input_ids": ()},
    optional=dict.fromkeys((*_PER_TOKEN, "seq_lengths"), ()),
    # Beside a text, ids are of use only if they come with a loss mask. They may be another tokenizer's.
    accepts=lambda columns: "text" not in columns or any(name in columns for name in ("labels", *_MASKS)),
)
PAIRS = Format(
    "tokenized_pairs",
    convert_pair,
    required={
        "chosen_ids": ("chosen_input_ids", "input_ids_chosen"),
        "rejected_ids": ("rejected_input_ids", "input_ids_rejected"),
    },
    optional={"prompt_ids": ("prompt_input_ids",)},
)
