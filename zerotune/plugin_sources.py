"""All that a user's function depends on: the user's modules that it imports, and the files that it reads."""

import ast
import contextlib
import contextvars
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import source_from_cache
from pathlib import Path

import xxhash

from zerotune import disk

_READING_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "sqlite3.connect"))
_WRITES = os.O_WRONLY | os.O_RDWR
_WATCHER: contextvars.ContextVar["Sources | None"] = contextvars.ContextVar("watcher", default=None)


@functools.cache
def _not_the_users() -> tuple[Path, ...]:
    folders = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        "/proc",
        "/sys",
        "/dev",
    ]
    return (Path(__file__).resolve().parent, *(Path(folder).resolve() for folder in folders))


def is_the_users(path: Path) -> bool:
    """Whether a file is neither part of Python, nor of an installed library, nor of the system."""
    return not any(map(path.is_relative_to, _not_the_users()))


def _files_of(name: str, folders: list[str]) -> Iterator[Path]:
    """The files that importing a dotted name from these folders would run. Nothing is imported."""
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return
        if spec.origin:
            yield Path(spec.origin).resolve()
        folders = [os.path.join(folder, part) for folder in folders]


def _imported_files(path: Path, folders: list[str]) -> Iterator[Path]:
    """The files that a module's import statements name, also those inside its functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            start = [str(path.parents[node.level - 1])] if node.level else folders
            for alias in node.names:
                yield from _files_of(f"{node.module or ''}.{alias.name}".lstrip("."), start)


def _named_paths(path: Path) -> Iterator[str]:
    """The paths that a module's string constants may stand for. A library's native code opens files unseen."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            for name in (os.path.abspath(node.value), os.path.join(path.parent, node.value)):
                if os.path.isfile(name):
                    yield name


def _checksum(path: Path) -> str:
    """Of a file's content, or of the names in a folder."""
    if path.is_dir():
        return xxhash.xxh3_64_hexdigest(str(sorted(os.listdir(path))).encode())
    return disk.checksum(path)


def _on_event(event: str, arguments: tuple) -> None:
    if event not in _READING_EVENTS or not isinstance(arguments[0], str | os.PathLike):
        return
    sources = _WATCHER.get()
    if sources is None:
        return
    path = os.path.abspath(arguments[0])
    if event == "open" and arguments[2] & _WRITES:
        sources.written.add(path)
    elif path not in map(os.path.abspath, sys.path):  # Every import lists those folders.
        sources.read.add(path)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # Python has no way to remove one, so there is one for all plugins.


class Sources:
    """What one Python file of the user's depends on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read: set[str] = set()
        self.written: set[str] = set()

    def modules(self) -> list[Path]:
        """The user's other modules that the file imports, directly or through others."""
        folders = [*sys.path, str(self.path.parent)]
        found = [self.path]
        for path in found:  # The list grows while it is walked.
            # Importing the module reports these errors, and a notebook's cell has no file.
            with contextlib.suppress(SyntaxError, ValueError, IndexError, OSError):
                for file in _imported_files(path, folders):
                    if file not in found and is_the_users(file):
                        found.append(file)
        return found[1:]

    def digest_of_modules(self) -> str:
        """It is empty for a file that imports none."""
        checksums = "".join(map(disk.checksum, self.modules()))
        return checksums and xxhash.xxh3_64_hexdigest(checksums.encode())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note the files that this block opens."""
        _install_hook()
        token = _WATCHER.set(self)
        try:
            yield
        finally:
            _WATCHER.reset(token)

    def files_read(self) -> dict[str, str]:
        """The checksum of each file or folder that was only read, by its path from the Python file's folder."""
        names = set(self.read)
        for module in (self.path, *self.modules()):
            with contextlib.suppress(SyntaxError, ValueError, OSError):  # As in `modules`.
                names.update(_named_paths(module))
        checksums = {}
        for name in sorted(names - self.written):
            # Python may have read a module's bytecode in place of its source.
            path = Path(source_from_cache(name) if name.endswith(".pyc") and "__pycache__" in name else name).resolve()
            is_a_package = (path / "__init__.py").exists()  # Importing from it lists it, and adds its __pycache__.
            if (path.is_file() or path.is_dir()) and is_the_users(path) and not is_a_package:
                checksums[os.path.relpath(path, self.path.parent)] = _checksum(path)
        return checksums

    def are_unchanged(self, checksums: dict[str, str]) -> bool:
        """Whether the files of an earlier `files_read` are still the same."""
        with contextlib.suppress(OSError):
            return all(_checksum(self.path.parent / name) == checksum for name, checksum in checksums.items())
        return False
