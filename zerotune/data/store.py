"""Tokenized examples in an Arrow file: written a batch at a time, read memory-mapped."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from zerotune.data.example import Example, TokenSequence
from zerotune.data.prefixes import common_length

# Runs store files of this schema, so a later release must still read each of its columns.
SCHEMA = pa.schema(
    {
        # An example's sequences lie end to end, each without the unlearned tokens that it takes from the one before.
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.uint8()),
        "lengths": pa.list_(pa.int32()),
        "taken": pa.list_(pa.int32()),
        "sides": pa.list_(pa.string()),
        "row": pa.int64(),
        "item": pa.int32(),  # It counts the examples that a preprocessor made of one row.
        "label": pa.int8(),  # It is -1 where there is none.
        "record": pa.large_binary(),
        # The remaining columns give statistics without reading the tokens.
        "prompt_length": pa.int32(),
        "sequences": pa.int32(),
        "longest": pa.int32(),
        "tokens": pa.int32(),
        "unshared_tokens": pa.int64(),
        "targets": pa.int32(),
        "digest": pa.uint64(),
        "prompt_digest": pa.uint64(),
    }
)


def _label(example: Example) -> int:
    return -1 if example.label is None else int(example.label)


def _taken(example: Example) -> list[int]:
    """For each sequence, how many of its first tokens are stored only with the sequence before it."""
    return [0] + [
        common_length(before.input_ids, sequence.input_ids[: int(sequence.loss_mask.argmax())])
        for before, sequence in itertools.pairwise(example.sequences)
    ]


def _digest(example: Example, taken: list[int]) -> int:
    """A hash of the tokens, the loss masks and the label. Checkpoints record it, so it cannot change."""
    starts = [0, example.prompt_length] if len(taken) == 2 else taken
    ids = [sequence.input_ids[start:] for sequence, start in zip(example.sequences, starts, strict=True)]
    masks = [sequence.loss_mask[start:] for sequence, start in zip(example.sequences, starts, strict=True)]
    parts: list[np.ndarray] = [*ids, *masks, *([np.array(taken, np.int32)] if len(taken) > 2 else [])]
    return xxhash.xxh3_64_intdigest(b"".join(part.tobytes() for part in parts) + example.record, _label(example) + 1)


def to_batch(places: Sequence[tuple[int, int]], examples: Sequence[Example]) -> pa.RecordBatch:
    """The examples, of which there must be at least one, with the row and the item that each came from."""
    lengths, taken = [list(map(len, example.sequences)) for example in examples], list(map(_taken, examples))
    stored = [
        pair
        for example, starts in zip(examples, taken, strict=True)
        for pair in zip(example.sequences, starts, strict=True)
    ]
    offsets = np.cumsum(
        [0, *(sum(own) - sum(starts) for own, starts in zip(lengths, taken, strict=True))], dtype=np.int32
    )
    masks = np.concatenate([sequence.loss_mask[start:] for sequence, start in stored]).view(np.uint8)
    prompts = (example.sequences[0].input_ids[: example.prompt_length] for example in examples)
    columns = [
        pa.ListArray.from_arrays(offsets, np.concatenate([sequence.input_ids[start:] for sequence, start in stored])),
        pa.ListArray.from_arrays(offsets, masks),
        lengths,
        taken,
        [[sequence.side for sequence in example.sequences] for example in examples],
        [row for row, _ in places],
        [item for _, item in places],
        list(map(_label, examples)),
        [example.record for example in examples],
        [example.prompt_length for example in examples],
        list(map(len, lengths)),
        list(map(max, lengths)),
        [example.tokens for example in examples],
        list(map(sum, lengths)),
        np.add.reduceat(masks, offsets[:-1], dtype=np.int32),
        list(map(_digest, examples, taken)),
        [xxhash.xxh3_64_intdigest(prompt.tobytes()) for prompt in prompts],
    ]
    return pa.record_batch(columns, schema=SCHEMA)


class Store:
    """One file of tokenized examples, memory-mapped."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self._columns = {name: self._table[name] for name in SCHEMA.names}

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def column(self, name: str) -> NDArray[np.int64]:
        """One of the numeric columns of `SCHEMA`."""
        return self._columns[name].to_numpy().astype(np.int64)

    def added_token_ids(self, added: Collection[int]) -> tuple[set[int], set[int]]:
        """Those of the ids that occur in any example, and those that occur as a target."""
        anywhere, as_target = set[int](), set[int]()
        for batch in self._table.select(["input_ids", "loss_mask"]).to_batches():
            ids, mask = (column.values.to_numpy() for column in batch.columns)
            is_added = np.isin(ids, list(added))
            anywhere.update(np.unique(ids[is_added]).tolist())
            as_target.update(np.unique(ids[is_added & mask.view(bool)]).tolist())
        return anywhere, as_target

    def example(self, index: int, key: int) -> Example:
        """The example at this index of the file, whose index in the whole pool is `key`."""
        ids, mask = (self._columns[name][index].values.to_numpy() for name in ("input_ids", "loss_mask"))
        lengths, taken, sides, row, label, prompt_length, record = (
            self._columns[name][index].as_py()
            for name in ("lengths", "taken", "sides", "row", "label", "prompt_length", "record")
        )
        sequences, end = list[TokenSequence](), 0
        for length, count, side in zip(lengths, taken, sides, strict=True):
            own = slice(end, end := end + length - count)
            input_ids, loss_mask = ids[own], mask[own].view(bool)
            if count:
                input_ids = np.concatenate([sequences[-1].input_ids[:count], input_ids])
                loss_mask = np.concatenate([np.zeros(count, bool), loss_mask])
            sequences.append(TokenSequence(input_ids, loss_mask, side))
        return Example(
            tuple(sequences),
            prompt_length,
            None if label < 0 else bool(label),
            key,
            f"{self.name} row {row}",
            record=record,
        )
