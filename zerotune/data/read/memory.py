"""Rows that a program has in memory: a `datasets.Dataset` or `IterableDataset`, a DataFrame or a list of dicts."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from zerotune.data.read.parts import ReadOptions, SourcePart, SplitPart, streamed_records, without_fill
from zerotune.data.read.pillow_objects import find_damage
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


def _hash_of(value: object) -> str:
    from datasets.fingerprint import Hasher

    damage = find_damage(value) if isinstance(value, Image.Image) else ""  # Its row is refused when it is read.
    return Hasher.hash(damage or value)


def digest_of(rows: Iterable[object]) -> str:
    """A digest of the rows' content, which may include images and bytes."""
    digest = xxhash.xxh3_128()
    for row in rows:
        digest.update(json.dumps(row, default=_hash_of).encode())
    return digest.hexdigest()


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
        return digest_of(self._values())

    def digest(self) -> str:
        """A digest of the rows' content."""
        return self._digest

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The rows."""
        for value in self._values():
            yield record(None, value)


@dataclass(frozen=True)
class IterablePart:
    """A `datasets.IterableDataset`, in the order that its owner has given it."""

    name: str
    dataset: Any

    def digest(self) -> str:
        """A digest of the rows' content. This reads all of them."""
        return digest_of([str(self.dataset.features), digest_of(entry.value for entry in self._records(0))])

    def _records(self, skipped: int) -> Iterator[Record]:
        if self.dataset.features:
            yield from streamed_records(self.dataset, skipped)
            return
        # Arrow would take the columns of a batch from its first row, and lose any others.
        for row in self.dataset.with_format(None):
            yield record(None, {name: without_fill(_as_read_from_a_file(value)) for name, value in row.items()})

    def records(self, reading: ReadOptions) -> Iterator[Record]:
        """The rows."""
        return self._records(reading.skipped)


def is_iterable(value: object) -> bool:
    """Whether it is a data set that can only be read from start to end."""
    import datasets

    return isinstance(value, datasets.IterableDataset | datasets.IterableDatasetDict)


def is_rows(value: object) -> bool:
    """Whether `splits_of` reads it."""
    import datasets

    if isinstance(value, datasets.DatasetDict) or is_iterable(value):
        return True
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_indexed and not isinstance(value, str | bytes | Mapping)


def _part(name: str, rows: Any) -> SourcePart:
    import datasets
    import pandas as pd

    if is_iterable(rows):
        return IterablePart(name, rows)
    if isinstance(rows, pd.DataFrame):
        return RowsPart(name, rows.astype(object).where(rows.notna(), None).to_dict("records"))
    if not isinstance(rows, datasets.Dataset) or rows.format["type"] == "custom":  # A transform runs as rows are read.
        return RowsPart(name, rows)
    if not rows.format["output_all_columns"]:
        rows = rows.select_columns(rows.format["columns"])
    return SplitPart(name, rows)


def splits_of(name: str, rows: object) -> dict[str, list[SourcePart]]:
    """The parts by their split, of which only a dict of data sets has several."""
    if isinstance(rows, Mapping):
        return {str(split): [_part(f"{name} ({split})", own)] for split, own in rows.items()}
    return {"train": [_part(name, rows)]}
