"""Tokenized examples in an Arrow file: written a batch at a time, read memory-mapped."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from zerotune.data.example import Continuation, Example
from zerotune.data.fit import Tokens

SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "learned": pa.binary(),  # a byte a token
        "row": pa.int64(),
        "context": pa.int32(),
        "first": pa.int32(),
        "length": pa.int32(),
        "targets": pa.int32(),
        "label": pa.int8(),  # -1 for none
        "digest": pa.uint64(),  # of the tokens, the mask and the label
        "prompt_digest": pa.uint64(),
    }
)


def to_batch(rows: Sequence[int], examples: Sequence[Tokens]) -> pa.RecordBatch:
    lengths = [len(each.ids) for each in examples]
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    flat = np.fromiter(itertools.chain.from_iterable(each.ids for each in examples), np.int32, offsets[-1])
    masks = [bytes(each.learned) for each in examples]
    labels = [-1 if each.label is None else int(each.label) for each in examples]
    raw = [flat[a:b].tobytes() for a, b in itertools.pairwise(offsets.tolist())]
    columns = [
        pa.ListArray.from_arrays(offsets, flat),
        masks,
        rows,
        [each.context for each in examples],
        [each.first for each in examples],
        lengths,
        [mask.count(1) for mask in masks],
        labels,
        [xxhash.xxh3_64_intdigest(ids + mask, label + 1) for ids, mask, label in zip(raw, masks, labels, strict=True)],
        [xxhash.xxh3_64_intdigest(ids[: 4 * each.context]) for ids, each in zip(raw, examples, strict=True)],
    ]
    return pa.record_batch(columns, schema=SCHEMA)


class Store:
    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self._columns = {name: self._table[name] for name in SCHEMA.names}

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def column(self, name: str) -> NDArray[np.int64]:
        return self._columns[name].to_numpy().astype(np.int64)

    def example(self, index: int, key: int) -> Example:
        ids = self._columns["ids"][index].values.to_numpy()
        mask, row, context, first, label = (
            self._columns[name][index].as_py() for name in ("learned", "row", "context", "first", "label")
        )
        learned = np.frombuffer(mask, bool)
        bounds = sorted({context, context + first, len(ids)})
        continuations = tuple(Continuation(ids[a:b], learned[a:b]) for a, b in itertools.pairwise(bounds))
        return Example(ids[:context], continuations, None if label < 0 else bool(label), key, f"{self.name} row {row}")
