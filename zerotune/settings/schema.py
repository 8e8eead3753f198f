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
from zerotune.options.fields import OnResume, Section, choices, least_number, option, rules

S = TypeVar("S", bound=Section)


def _merged(name: str, declarations: Mapping[str, FieldInfo]) -> FieldInfo:
    """The flag for an option that these objectives declare. Each of them validates the value again for itself."""
    users: dict[str | None, list[str]] = {}
    for objective, declared in declarations.items():
        users.setdefault(declared.description, []).append(objective)
    first = next(iter(declarations.values()))
    field = copy.copy(first)
    field.description = " ".join(f"[{', '.join(names)}] {help}" for help, names in users.items())
    if len(users) > 1:
        # The flag keeps only the limits that every objective has, so that it refuses no value that one accepts.
        limits = []
        for item in field.metadata:
            if all(item in other.metadata for other in declarations.values()):
                limits.append(item)
        # The objectives have their own defaults, so the flag has none.
        field.annotation = field.annotation | None  # type: ignore[operator, assignment]
        field.default = None
        field.metadata = [rules(field), *limits]
    return field


def _objective_section(registered: tuple[type[Objective], ...]) -> type[Section]:
    declarations: dict[str, dict[str, FieldInfo]] = {}
    defaults = []
    for objective in registered:
        for name, field in objective.Options.model_fields.items():
            declarations.setdefault(name, {})[objective.name] = field
        if objective.default_for:
            defaults.append(f"{objective.name} for {objective.default_for} rows")
    names = Literal[tuple(objective.name for objective in registered)]  # type: ignore[valid-type]
    choice = option(None, OnResume.FIXED, f"What to train for. Default: {', '.join(defaults)}.")
    fields: dict[str, tuple[object, FieldInfo]] = {"objective": (names | None, choice)}
    for name, declared in declarations.items():
        merged = _merged(name, declared)
        fields[name] = (merged.annotation, merged)
    return create_model("Objective", __base__=Section, **fields)  # type: ignore[call-overload]


# The objectives are the cache's key, so that one which is registered later gets its options too.
@functools.cache
def _sections(registered: tuple[type[Objective], ...]) -> tuple[type[Section], ...]:
    return (
        sections.General,
        sections.Model,
        sections.Data,
        _objective_section(registered),
        sections.Optimizer,
        sections.Speed,
        sections.Adapters,
        sections.Saving,
        sections.Samples,
        sections.Benchmarking,
        sections.Logging,
    )


def all_sections() -> tuple[type[Section], ...]:
    """The shared sections, and one named Objective that holds the options of all registered objectives."""
    return _sections(tuple(objectives.REGISTERED.values()))


def all_fields() -> dict[str, FieldInfo]:
    """Every option's declaration, by name."""
    fields: dict[str, FieldInfo] = {}
    for section in all_sections():
        fields.update(section.model_fields)
    return fields


def objective_fields() -> dict[str, FieldInfo]:
    """The declarations of `--objective` and of the options that belong to objectives."""
    return next(section for section in all_sections() if "objective" in section.model_fields).model_fields


def names_with(*on_resume: OnResume) -> list[str]:
    """The options that were declared with one of these rules for resuming."""
    return [name for name, field in all_fields().items() if rules(field).on_resume in on_resume]


def is_a_default(name: str, value: object) -> bool:
    """Whether this is the option's default, or that of any objective which declares it."""
    objective_options = [objective.Options for objective in objectives.REGISTERED.values()]
    for section in (*all_sections(), *objective_options):
        field = section.model_fields.get(name)
        if field is not None and field.default == value:
            return True
    return False


def is_path(name: str) -> bool:
    """Whether the option's value may be a file or a folder."""
    return rules(all_fields()[name]).is_path


def validated(section: type[S], values: Mapping[str, object], origins: Mapping[str, str] | None = None) -> S:
    """The section, from those of the values that belong to it. `origins` names the file that a value came from.

    None stands for the default of an option that cannot be None.
    """
    given = {}
    for name, field in section.model_fields.items():
        may_be_none = type(None) in typing.get_args(field.annotation)
        if values.get(name) is not None or (name in values and may_be_none):
            given[name] = values[name]
    try:
        return section(**given)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            name = str(detail["loc"][0])
            reason = detail["msg"].replace("Input should", "it should").removeprefix("Value error, ")
            field = section.model_fields[name]
            if least_number(field) is not None:  # pydantic's first error would name only the words.
                reason = f"it should be {', '.join(choices(field))} or a whole number from {least_number(field)} on"
            flag = f"--{name}"
            if origins and name in origins:
                flag += f" (from {origins[name]})"
            # A union gives an error for each of its members, and one message per option is enough.
            problems.setdefault(name, f"{flag} is {values[name]!r}, but {reason}.")
        raise UserError("\n".join(problems.values())) from None
