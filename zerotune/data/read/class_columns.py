"""The ClassLabel columns of a table that `datasets` has written. They hold numbers, and the names are in the schema."""

import contextlib
import functools
import json

import pyarrow

from zerotune.preprocess.fields import ClassIndex, Row


@functools.lru_cache(maxsize=8)
def _names_by_column(metadata: bytes) -> dict[str, tuple[str, ...]]:
    names = {}
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # The numbers are then the labels.
        for column, feature in json.loads(metadata)["info"]["features"].items():
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                names[column] = tuple(map(str, feature["names"]))
    return names


def with_class_names(row: Row, schema: pyarrow.Schema) -> Row:
    """The row, with a `ClassIndex` for each value of a ClassLabel column."""
    metadata = (schema.metadata or {}).get(b"huggingface", b"")
    for column, names in _names_by_column(metadata).items():
        if isinstance(row.get(column), int):
            row = row | {column: ClassIndex.of(row[column], names)}
    return row
