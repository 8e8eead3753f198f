"""Data and functions that a program has passed as objects.

Options hold only text, which a run can record. So for the length of a call each object has a name, such as
`memory:exact_match`, and whatever opens a file by its name opens an object by the same way.
"""

import contextlib
from collections.abc import Iterator, Mapping

from zerotune.errors import UserError

PREFIX = "memory:"

_by_name: dict[str, object] = {}


def is_one(name: str) -> bool:
    """Whether an option's value names an object."""
    return name.startswith(PREFIX)


def named(name: str) -> object:
    """The object of this name. A stored run has only the name."""
    if name not in _by_name:
        raise UserError(
            f"{name} was an object that the run was given. Pass it again from Python, or name a file in its place."
        )
    return _by_name[name]


@contextlib.contextmanager
def available(by_name: Mapping[str, object]) -> Iterator[None]:
    """In this block, the names stand for these objects."""
    earlier = dict(_by_name)
    _by_name.update(by_name)
    try:
        yield
    finally:
        _by_name.clear()
        _by_name.update(earlier)
