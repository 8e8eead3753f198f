"""Load a user's function: `FILE.py:FUNCTION`, `MODULE.FUNCTION`, an object, or an installed package's entry point."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import xxhash

from zerotune import disk, function_digests, objects
from zerotune.errors import UserError, first_line
from zerotune.plugin_sources import Sources

_DOTTED = re.compile(r"([A-Za-z_]\w*\.)+[A-Za-z_]\w*")


class Plugin(NamedTuple):
    """A function of the user's."""

    function: Callable[..., Any]
    digest: str
    """A digest of its own file, so that an edit is noticed on resume."""
    whole_digest: str
    """It also covers the user's modules that the file imports."""
    sources: Sources


class _Loaded(NamedTuple):
    module: ModuleType
    sources: Sources
    modules: list[Path]
    digests: tuple[str, str]
    """Of the file and of its modules."""
    files_read: dict[str, str]


_LOADED: dict[Path, _Loaded] = {}
_FOLDERS: list[str] = []
"""The folders that were put on `sys.path` for the users' files."""


def names_a_function(spec: str) -> bool:
    """Whether an option's value names a Python file's function or an object, and not something that is built in."""
    return ".py:" in spec or spec.endswith(".py") or objects.is_one(spec)


def is_dotted(spec: str) -> bool:
    """Whether a value has the form MODULE.FUNCTION."""
    return bool(_DOTTED.fullmatch(spec)) and not names_a_function(spec)


def files_named_in(value: str) -> list[str]:
    """The Python files in an option's value, which is `FILE.py:FUNCTION` or a source with `format=FILE.py:FUNCTION`."""
    files = []
    for part in re.split(r"format\s*=", value):
        if match := re.match(r"\s*(.*?\.py):", part):
            files.append(match[1])
    return files


def paths_of_module(value: str) -> list[str]:
    """The folder or the file in the working folder that `MODULE.FUNCTION` would be imported from."""
    top = value.partition(".")[0]
    return [name for name in (top, f"{top}.py") if is_dotted(value) and os.path.exists(name)]


def _put_on_path(folder: Path) -> None:
    """The folder comes after the installed packages, so it hides none, and before those of earlier plugins."""
    name = str(folder)
    if name in sys.path and name not in _FOLDERS:
        return
    _FOLDERS[:] = dict.fromkeys([name, *_FOLDERS])
    sys.path[:] = [entry for entry in sys.path if entry not in _FOLDERS] + _FOLDERS
    importlib.invalidate_caches()


def _package_of(path: Path) -> tuple[Path, str]:
    """The folder from which the file is imported, and the name of its package, which is empty if it has none."""
    root = path.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    return root, ".".join(path.parent.relative_to(root).parts)


@contextlib.contextmanager
def _importing_afresh(sources: Sources) -> Iterator[None]:
    """A process may have imported a module before its last edit, or another plugin's module of the same name."""
    stale = set(sources.modules())
    for loaded in _LOADED.values():
        stale.update(loaded.modules)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file) in stale and name != "__main__":
            del sys.modules[name]
    # Python's bytecode cache misses an edit of the same size within the same second.
    earlier = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        with contextlib.chdir("."), sources.watching():  # The run's paths start from the working folder.
            yield
    finally:
        sys.dont_write_bytecode = earlier


def _load(path: Path) -> _Loaded:
    """Run the file, unless it has run in this process and nothing that it depends on has changed."""
    root, package = _package_of(path)
    _put_on_path(path.parent)
    _put_on_path(root)
    code = path.read_bytes()
    digest = xxhash.xxh3_64_hexdigest(code)
    sources = Sources(path)
    earlier = _LOADED.get(path)
    is_same_code = earlier and earlier.digests == (digest, sources.digest_of_modules())
    if earlier and is_same_code and sources.are_unchanged(earlier.files_read):
        return earlier

    spec = importlib.util.spec_from_file_location(f"zerotune_plugin_{digest}", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses and pickle look a class's module up there.
    # For relative imports, a file outside any package is its own, whose modules are the file's neighbours.
    module.__spec__ = None
    module.__package__ = package or spec.name
    module.__path__ = [str(path.parent)]
    with _importing_afresh(sources):
        exec(compile(code, str(path), "exec"), module.__dict__)
    digests = (digest, sources.digest_of_modules())
    files_read = sources.files_read()
    # A module that was imported by a computed name shows only as a file that was read.
    modules = [*sources.modules(), *((path.parent / name).resolve() for name in files_read)]
    _LOADED[path] = _Loaded(module, sources, modules, digests, files_read)
    return _LOADED[path]


def _function_of(module: ModuleType, name: str, flag: str, shown: str, may_be_a_dict: bool) -> Any:
    function = getattr(module, name, None)
    if not callable(function) and not (may_be_a_dict and isinstance(function, dict)):
        names = []
        for key, value in vars(module).items():
            is_own_class = inspect.isclass(value) and value.__module__ == module.__name__
            if inspect.isfunction(value) or is_own_class:
                names.append(key)
        found = ", ".join(names) or "none"
        raise UserError(f"{flag}: {shown} has no function '{name}'. Its functions and classes: {found}.")
    return function


def _plugin(function: Callable[..., Any], name: str, sources: Sources) -> Plugin:
    digest = f"{xxhash.xxh3_64_hexdigest(sources.path.read_bytes())}:{name}"
    return Plugin(function, digest, digest + sources.digest_of_modules(), sources)


def of_object(code: Any, shapes_tokens: bool) -> Plugin:
    """A function, a class or a dict of them that a program has passed.

    The whole digest may have to pickle much, so it is made only for a function that the token cache is keyed on.
    """
    digest = function_digests.of_code(code)
    whole_digest = function_digests.of_all_it_uses(code) if shapes_tokens else digest
    return Plugin(code, digest, whole_digest, Sources(function_digests.file_of(code)))


def from_file(spec: str, flag: str, may_be_a_dict: bool = False) -> Plugin:
    """Load `FILE.py:FUNCTION`, or find the object of this name. `flag` is the option that named it, for messages."""
    if objects.is_one(spec):
        plugin = objects.named(spec)
        assert isinstance(plugin, Plugin)
        return plugin
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"{flag} {spec}: name the function too, as in {spec.removesuffix('.py')}.py:my_function.")
    try:
        loaded = _load(disk.user_path(file).resolve())
    except Exception as error:
        raise UserError(f"{flag}: cannot load {file}: {type(error).__name__}: {first_line(error)}") from error
    return _plugin(_function_of(loaded.module, name, flag, file, may_be_a_dict), name, loaded.sources)


def from_module(spec: str, flag: str, may_be_a_dict: bool = False) -> Plugin:
    """Load `MODULE.FUNCTION`. As with TRL, the module is looked for in the working folder first."""
    module_name, _, name = spec.rpartition(".")
    file = Path(*module_name.split(".")).with_suffix(".py")
    _put_on_path(Path.cwd())
    if file.is_file():
        return from_file(f"{file}:{name}", flag, may_be_a_dict)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(
            f"{flag} {spec}: cannot import {module_name}: {type(error).__name__}: {first_line(error)}"
        ) from error
    function = _function_of(module, name, flag, module_name, may_be_a_dict)
    if not getattr(module, "__file__", None):
        raise UserError(f"{flag} {spec}: {module_name} is not a Python file.")
    return _plugin(function, name, Sources(Path(str(module.__file__)).resolve()))


def from_location(location: str, flag: str, may_be_a_dict: bool = False) -> Plugin:
    """Load `FILE.py:NAME` or `MODULE.NAME`."""
    if is_dotted(location):
        return from_module(location, flag, may_be_a_dict)
    if not names_a_function(location):
        raise UserError(f"{flag} {location}: name it as FILE.py:NAME or MODULE.NAME.")
    return from_file(location, flag, may_be_a_dict)


def from_entry_point(group: str, name: str) -> Plugin | None:
    """Load the entry point with this name, if an installed package has one."""
    for entry in importlib.metadata.entry_points(group=group, name=name):
        function = entry.load()
        plugin = _plugin(function, entry.value, Sources(Path(inspect.getfile(sys.modules[entry.module])).resolve()))
        # The package's other modules are not the user's files, so its version stands for them.
        version = entry.dist.version if entry.dist else ""
        return plugin._replace(whole_digest=plugin.whole_digest + version)
    return None
