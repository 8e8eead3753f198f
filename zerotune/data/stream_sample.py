"""The first rows of a stream. They are tokenized before training, for the plan and for the eval set."""

import math
from collections.abc import Sequence
from dataclasses import replace

from zerotune.data.needs import DataSpec
from zerotune.data.read.parts import SourcePart
from zerotune.data.read.shards import HeadPart, in_seeded_order, shards_of
from zerotune.data.read.sources import DataSource
from zerotune.data.rows import RowRules
from zerotune.data.split import MOST_ROWS

OPEN_SHARDS = 4
"""How many shards of a source are read side by side."""
BYTES_PER_ROW = 2000
"""A limit on a number of rows also limits their size, to this mean."""
_ROWS = 5000
_MOST_SHARDS = 256
_IMAGE_ROW_COST = 10
"""Reading a row's images takes as long as tokenizing at least this many rows."""


def fewer_with_images(rows: int, spec: DataSpec) -> int:
    """The number of rows to read at a time, which is lower if they have images."""
    if spec.model and spec.model.loading.reads_images:
        return math.ceil(rows / _IMAGE_ROW_COST)
    return rows


def _heads(spec: DataSpec, source: DataSource, parts: Sequence[SourcePart], rows: int, size: int) -> list[SourcePart]:
    """So many rows and bytes in all, from the shards that the stream begins with."""
    by_name = shards_of(source, parts)
    names = list(by_name) if spec.options.no_shuffle else in_seeded_order(by_name, spec.seed)
    reading = RowRules.of(spec.options, source, spec.needs).reading(lambda remark: None)
    count = min(OPEN_SHARDS, len(names))
    heads: list[HeadPart] = []
    for name in names[:_MOST_SHARDS]:
        if len(heads) >= count and sum(head.fullness for head in heads) >= count:
            break  # Otherwise the files are small, and further ones make up for that.
        heads.append(HeadPart(by_name[name], reading, math.ceil(rows / count), size // count))
    return list(heads)


def sample_of(
    spec: DataSpec, source: DataSource, used: Sequence[SourcePart], own_split: Sequence[SourcePart]
) -> tuple[list[SourcePart], list[SourcePart]]:
    """The first rows of a source's training parts, and those of its own eval split."""
    options = spec.options
    rows = math.ceil((fewer_with_images(_ROWS, spec) + (options.eval_rows or 0)) / len(options.dataset_name))
    size = (_ROWS + (options.eval_rows or 0)) * BYTES_PER_ROW // len(options.dataset_name)
    eval_rows = max(1, options.eval_rows or options.max_eval_examples or MOST_ROWS)
    return (
        _heads(spec, source, used, rows, size),
        _heads(spec, replace(source, limit=None), own_split, eval_rows, max(_ROWS, eval_rows) * BYTES_PER_ROW),
    )
