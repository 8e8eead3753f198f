"""Load the user's tools and environments, and describe them to a chat template. The interfaces are TRL's."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zerotune import plugins
from zerotune.errors import UserError, first_line
from zerotune.formats import Json

RESET = "reset"
RESPOND = "respond"
GET_REWARD = "get_reward"
COLUMN = "environment"
"""If --environment names a dict of factories, this column chooses among them."""
_FLAG = "--environment"


class AgentCode(NamedTuple):
    """Where the user's code is. Nothing is loaded until `load` is called."""

    tools: tuple[str, ...] = ()
    environment: str | None = None

    def __bool__(self) -> bool:
        return bool(self.tools or self.environment)


def _schema(function: Callable[..., Any], where: str) -> Json:
    from transformers.utils import get_json_schema

    try:
        schema: Json = get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"{where} cannot be a tool: {first_line(error).rstrip('.!')}. A tool needs a type hint for each argument, "
            "and a docstring with a description and an 'Args:' section."
        ) from None
    return schema


@dataclass(frozen=True)
class EnvironmentKind:
    """One factory, and the class of what it makes."""

    factory: Callable[[], object]
    kind: type

    @classmethod
    def of(cls, factory: object, location: str) -> "EnvironmentKind":
        """Only an instance shows what a function makes, so one is made and dropped. A class needs none."""
        if not callable(factory):
            raise UserError(f"{_FLAG} {location} holds {factory!r:.60}, which is neither a class nor a function.")
        try:
            kind = factory if inspect.isclass(factory) else type(factory())
        except Exception as error:
            raise UserError(f"{_FLAG} {location} raised {type(error).__name__}: {first_line(error)}") from None
        if not callable(getattr(kind, RESET, None)):
            raise UserError(f"{_FLAG} {location}: {kind.__name__} has no method {RESET}(self, **row).")
        return cls(factory, kind)

    def has(self, method: str) -> bool:
        """Whether its instances have this method."""
        return callable(getattr(self.kind, method, None))

    @functools.cached_property
    def tools(self) -> dict[str, Json]:
        """The schema of each public method, apart from the three that zerotune calls itself."""
        schemas = {}
        for name, method in inspect.getmembers(self.kind, inspect.isfunction):
            if not name.startswith("_") and name not in (RESET, RESPOND, GET_REWARD):
                where = f"{_FLAG}: {self.kind.__name__}.{name} is public and so is offered to the model, but it"
                schemas[name] = _schema(method, where)
        return schemas


@dataclass(frozen=True)
class Toolbox:
    """The user's code, loaded."""

    functions: Mapping[str, Callable[..., Any]]
    """The tools that belong to no environment, by the names under which the model calls them."""
    function_schemas: Sequence[Json]
    environments: Mapping[str | None, EnvironmentKind]
    """By the value of the column that chooses one. A single environment has the key None."""
    digests: Sequence[str]
    files: Sequence[str]

    def environment_of(self, columns: Json) -> EnvironmentKind | None:
        """The environment of a row. Raises KeyError with a message if the row names none of them."""
        if not self.environments or None in self.environments:
            return self.environments.get(None)
        name = columns.get(COLUMN)
        if not isinstance(name, str) or name not in self.environments:
            known = ", ".join(map(str, self.environments))
            raise KeyError(f"field '{COLUMN}' is {name!r:.40}, and {_FLAG} has only {known}")
        return self.environments[name]

    def schemas(self, environment: EnvironmentKind | None) -> list[Json]:
        """All the tools that an episode in this environment can call."""
        if environment is None:
            return list(self.function_schemas)
        return [*self.function_schemas, *environment.tools.values()]

    def all_schemas(self) -> list[list[Json]]:
        """The tools of each environment. They are part of the prompts, and so of the token cache's key."""
        return list(map(self.schemas, self.environments.values())) or [self.schemas(None)]


def _environments(found: object, location: str) -> dict[str | None, EnvironmentKind]:
    if not isinstance(found, dict):
        return {None: EnvironmentKind.of(found, location)}
    if not found:
        raise UserError(f"{_FLAG} {location} is an empty dict.")
    return {str(name): EnvironmentKind.of(factory, location) for name, factory in found.items()}


def _check_names(toolbox: Toolbox) -> None:
    for schemas in toolbox.all_schemas():
        names = [schema["function"]["name"] for schema in schemas]
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"two tools are named {name}, so a call could mean either. Rename one.")


_LOADED: dict[tuple[AgentCode, tuple[tuple[int, str], ...]], Toolbox] = {}
"""Only the latest is kept, because it holds on to all that the user's functions refer to."""


def load(code: AgentCode) -> Toolbox:
    """Run the user's files. While they stay the same, every call gives the same toolbox."""
    tools = [plugins.from_location(location, "--tools") for location in code.tools]
    loaded = list(tools)
    if code.environment:
        loaded.append(plugins.from_location(code.environment, _FLAG, may_be_a_dict=True))
    key = (code, tuple((id(plugin.function), plugin.digest) for plugin in loaded))
    if key in _LOADED:
        return _LOADED[key]

    functions = {}
    schemas = []
    for location, plugin in zip(code.tools, tools, strict=True):
        if inspect.isclass(plugin.function):
            raise UserError(f"--tools {location} is a class. For an object whose methods are tools, use {_FLAG}.")
        schema = _schema(plugin.function, f"--tools {location}")
        functions[schema["function"]["name"]] = plugin.function
        schemas.append(schema)
    environments = {}
    if code.environment:
        environments = _environments(loaded[-1].function, code.environment)
    digests = [plugin.digest for plugin in loaded]
    files = [str(plugin.sources.path) for plugin in loaded]
    toolbox = Toolbox(functions, schemas, environments, digests, files)
    _check_names(toolbox)
    _LOADED.clear()
    _LOADED[key] = toolbox
    return toolbox
