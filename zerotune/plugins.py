"""Load a user's function: `FILE.py:FUNCTION`, or an installed package's entry point."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import xxhash

from zerotune import disk
from zerotune.errors import UserError, first_line


class Plugin(NamedTuple):
    """A function of the user's."""

    function: Callable[..., Any]
    digest: str
    """A digest of the source file, so that an edit is noticed by caches and on resume."""


def names_a_file(spec: str) -> bool:
    """Whether an option's value names a Python file, and not something that is built in."""
    return ".py:" in spec or spec.endswith(".py")


def files_named_in(value: str) -> list[str]:
    """The Python files in an option's value, which is `FILE.py:FUNCTION` or a source with `format=FILE.py:FUNCTION`."""
    files = []
    for part in re.split(r"format\s*=", value):
        if match := re.match(r"\s*(.*?\.py):", part):
            files.append(match[1])
    return files


@functools.cache
def _run_file(path: Path, digest: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"zerotune_plugin_{digest}", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses and pickle look a class's module up there.
    if str(path.parent) not in sys.path:  # The file may import its neighbours. They come last, so they hide no package.
        sys.path.append(str(path.parent))
    # Compiled from the text: Python's bytecode cache misses an edit of the same size within the same second.
    with contextlib.chdir("."):  # It may change the working folder, from which the run's paths start.
        exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
    return module


def from_file(spec: str, flag: str) -> Plugin:
    """Load `FILE.py:FUNCTION`. `flag` is the option that named it, for messages."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"{flag} {spec}: name the function too, as in {spec.removesuffix('.py')}.py:my_function.")
    path = disk.user_path(file).resolve()
    try:
        digest = xxhash.xxh3_64_hexdigest(path.read_bytes())
        module = _run_file(path, digest)
    except Exception as error:
        raise UserError(f"{flag}: cannot load {file}: {type(error).__name__}: {first_line(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        found = ", ".join(names) or "none"
        raise UserError(f"{flag}: {file} has no function '{name}'. Its functions: {found}.")
    return Plugin(function, f"{digest}:{name}")


def from_entry_point(group: str, name: str) -> Plugin | None:
    """Load the entry point with this name, if an installed package has one."""
    for entry in importlib.metadata.entry_points(group=group, name=name):
        function = entry.load()
        source = inspect.getsource(sys.modules[entry.module])
        digest = xxhash.xxh3_64_hexdigest(source.encode())
        return Plugin(function, f"{digest}:{entry.value}")
    return None
