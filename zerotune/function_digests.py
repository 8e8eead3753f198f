"""What identifies a function or a class that was passed as an object, and so may have no file."""

import contextlib
import functools
import inspect
import sys
import uuid
from pathlib import Path
from typing import Any

import xxhash

from zerotune import disk
from zerotune.plugin_sources import is_the_users


def definition_of(code: Any) -> Any:
    """The function or class that was written, from a partial, a decorated function or an instance that is called."""
    while isinstance(code, functools.partial):
        code = code.func
    code = inspect.unwrap(code)
    return code if inspect.isroutine(code) or inspect.isclass(code) else type(code)


def _functions_of(code: object) -> list[Any]:
    if isinstance(code, dict):
        return [function for part in code.values() for function in _functions_of(part)]
    definition = definition_of(code)
    if inspect.isclass(definition):
        return [function for _, function in inspect.getmembers(definition, inspect.isfunction)]
    return [definition]


def file_of(code: object) -> Path:
    """The file that tracebacks name for it. That of a notebook's cell does not exist."""
    compiled = [function.__code__ for function in _functions_of(code) if hasattr(function, "__code__")]
    return Path(compiled[0].co_filename if compiled else "<unknown>").absolute()


def _instructions(compiled: Any) -> list[object]:
    """Compiled code without its file and line numbers, which change whenever a notebook's cell is run again."""
    constants: list[object] = []
    for constant in compiled.co_consts:
        if inspect.iscode(constant):
            constants.append(_instructions(constant))
        elif isinstance(constant, frozenset):  # Its order differs between processes.
            constants.append(sorted(map(repr, constant)))
        else:
            constants.append(constant)
    return [compiled.co_code, compiled.co_names, constants]


def of_code(code: object) -> str:
    """A digest of its own instructions. The variables that it reads may change while it runs, and do not count."""
    functions = [function for function in _functions_of(code) if hasattr(function, "__code__")]
    return xxhash.xxh3_64_hexdigest(repr([_instructions(function.__code__) for function in functions]).encode())


def _users_modules() -> list[str]:
    checksums = []
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_the_users(Path(file).resolve()):
            with contextlib.suppress(OSError):
                checksums.append(disk.checksum(Path(file)))
    return sorted(checksums)


def of_all_it_uses(code: object) -> str:
    """A digest that also covers the variables that it reads, and every module of the user's that is loaded."""
    from datasets.fingerprint import Hasher

    try:
        return str(Hasher.hash([of_code(code), code, _users_modules()]))
    except Exception:  # It refers to something that cannot be pickled, so no earlier result may be taken for its own.
        return uuid.uuid4().hex
