"""Rows that a program has in memory: a `datasets.Dataset`, a DataFrame or a list of dicts."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from zerotune.data.read.parts import ReadOptions, SourcePart, SplitPart, without_fill
from zerotune.data.read.records import Record, record


def _as_read_from_a_file(value: Any) -> object:
    """The value in the types that JSON has, apart from images, bytes and dates."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_read_from_a_file(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_read_from_a_file, value))
    if isinstance(value, np.ndarray) and value.dtype == object:  # This is how pandas holds a list of Arrow's.
        return without_fill(_as_read_from_a_file(list(value)))
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class RowsPart:
    """Anything that has a length, and gives a row for each index."""

    name: str
    rows: Any

    def _values(self) -> Iterator[object]:
        for index in range(len(self.rows)):
            yield _as_read_from_a_file(self.rows[index])

    @functools.cached_property
    def _digest(self) -> str:
        from datasets.fingerprint import Hasher

        digest = xxhash.xxh3_128()
        for value in self._values():
            digest.update(json.dumps(value, default=Hasher.hash).encode())
        return digest.hexdigest()

    def digest(self) -> str:
        """A digest of the rows' content."""
        return self._digest

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The rows."""
        for value in self._values():
            yield record(None, value)


def is_rows(value: object) -> bool:
    """Whether `splits_of` reads it."""
    import datasets

    if isinstance(value, datasets.DatasetDict):
        return True
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_indexed and not isinstance(value, str | bytes | Mapping)


def _part(name: str, rows: Any) -> SourcePart:
    import datasets
    import pandas as pd

    if isinstance(rows, pd.DataFrame):
        return RowsPart(name, rows.astype(object).where(rows.notna(), None).to_dict("records"))
    if not isinstance(rows, datasets.Dataset) or rows.format["type"] == "custom":  # A transform runs as rows are read.
        return RowsPart(name, rows)
    if not rows.format["output_all_columns"]:
        rows = rows.select_columns(rows.format["columns"])
    return SplitPart(name, rows)


def splits_of(name: str, rows: object) -> dict[str, list[SourcePart]]:
    """The parts by their split, of which only a `DatasetDict` has several."""
    if isinstance(rows, Mapping):
        return {str(split): [_part(f"{name} ({split})", own)] for split, own in rows.items()}
    return {"train": [_part(name, rows)]}
