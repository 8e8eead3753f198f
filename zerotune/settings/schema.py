"""The shared sections and the objectives' own options as one flat set of names, as flags and YAML files have them."""

import copy
import functools
import typing
from collections.abc import Mapping
from typing import Literal, TypeVar

from pydantic import ValidationError, create_model
from pydantic.fields import FieldInfo

from zerotune import objectives
from zerotune.errors import UserError
from zerotune.objectives.base import Objective
from zerotune.options import sections
from zerotune.options.fields import OnResume, Section, choices, option, rules

S = TypeVar("S", bound=Section)


def _merged(name: str, declarations: Mapping[str, FieldInfo]) -> FieldInfo:
    """The flag for an option that these objectives declare. Each of them validates the value again for itself."""
    users: dict[str | None, list[str]] = {}
    for objective, declared in declarations.items():
        users.setdefault(declared.description, []).append(objective)
    field = copy.copy(next(iter(declarations.values())))
    field.description = " ".join(f"[{', '.join(names)}] {help}" for help, names in users.items())
    if len(users) > 1:
        limits = [item for item in field.metadata if all(item in other.metadata for other in declarations.values())]
        # The objectives have their own defaults, so the flag has none.
        field.annotation = field.annotation | None  # type: ignore[operator, assignment]
        field.default = None
        field.metadata = [rules(field), *limits]
    return field


@functools.cache
def _sections(registered: tuple[type[Objective], ...]) -> tuple[type[Section], ...]:
    declarations: dict[str, dict[str, FieldInfo]] = {}
    for objective in registered:
        for name, field in objective.Options.model_fields.items():
            declarations.setdefault(name, {})[objective.name] = field
    names = Literal[tuple(objective.name for objective in registered)]  # type: ignore[valid-type]
    defaults = ", ".join(f"{one.name} for {one.default_for} rows" for one in registered if one.default_for)
    own: dict[str, tuple[object, FieldInfo]] = {
        "objective": (names | None, option(None, OnResume.FIXED, f"What to train for. Default: {defaults}."))
    }
    for name, declared in declarations.items():
        merged = _merged(name, declared)
        own[name] = (merged.annotation, merged)
    objective_section = create_model("Objective", __base__=Section, **own)  # type: ignore[call-overload]
    return (
        *(sections.General, sections.Model, sections.Data, objective_section, sections.Optimizer, sections.Speed),
        *(sections.Adapters, sections.Saving, sections.Samples, sections.Benchmarking, sections.Logging),
    )


def all_sections() -> tuple[type[Section], ...]:
    """The shared sections, and one named Objective that holds the options of all registered objectives."""
    return _sections(tuple(objectives.REGISTERED.values()))


def all_fields() -> dict[str, FieldInfo]:
    """Every option's declaration, by name."""
    return {name: field for section in all_sections() for name, field in section.model_fields.items()}


def objective_fields() -> dict[str, FieldInfo]:
    """The declarations of `--objective` and of the options that belong to objectives."""
    return next(section for section in all_sections() if "objective" in section.model_fields).model_fields


def names_with(*on_resume: OnResume) -> list[str]:
    """The options that were declared with one of these rules for resuming."""
    return [name for name, field in all_fields().items() if rules(field).on_resume in on_resume]


def is_a_default(name: str, value: object) -> bool:
    """Whether this is the option's default, or that of any objective which declares it."""
    declaring = (*all_sections(), *(objective.Options for objective in objectives.REGISTERED.values()))
    return any(section.model_fields[name].default == value for section in declaring if name in section.model_fields)


def is_path(name: str) -> bool:
    """Whether the option's value may be a file or a folder."""
    return rules(all_fields()[name]).is_path


def validated(section: type[S], values: Mapping[str, object], origins: Mapping[str, str] | None = None) -> S:
    """The section, from those of the values that belong to it. `origins` names the file that a value came from.

    None stands for the default of an option that cannot be None.
    """
    own = {}
    for name, field in section.model_fields.items():
        may_be_none = type(None) in typing.get_args(field.annotation)
        if values.get(name) is not None or (name in values and may_be_none):
            own[name] = values[name]
    try:
        return section(**own)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            name = str(detail["loc"][0])
            reason = detail["msg"].replace("Input should", "it should").removeprefix("Value error, ")
            if name == "gradient_checkpointing":
                reason = f"it should be {', '.join(choices(section.model_fields[name]))} or a number of layers"
            origin = f" (from {origins[name]})" if origins and name in origins else ""
            problems.setdefault(name, f"--{name}{origin} is {values[name]!r}, but {reason}.")
        raise UserError("\n".join(problems.values())) from None
