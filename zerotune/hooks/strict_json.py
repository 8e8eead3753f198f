"""JSON that every parser reads, made of whatever a model, a data set or the user's code has produced."""

import math
import re
from collections.abc import Mapping
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
_DEEPEST = 64
"""A model can nest a call's arguments more deeply than Python can recurse."""


def strict(value: object, depth: int = 0) -> Any:
    """A copy in JSON's own types. NaN and infinity become None, and an object of any other type becomes its text."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    if depth >= _DEEPEST:
        return "…"
    if isinstance(value, Mapping):
        return {strict(str(key)): strict(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and scalars have this.
        return strict(value.tolist(), depth + 1)
    return strict(str(value))
