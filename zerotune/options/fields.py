"""How an option is declared. Its flag, YAML key, entry in docs/options.md and rule for resuming all come from that."""

import enum
import json
import typing
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, NonNegativeInt, PositiveInt
from pydantic.fields import FieldInfo


class OnResume(enum.Enum):
    """Whether an option may differ from the value that a checkpoint recorded."""

    PER_START = "It applies only to the command that gives it."
    FREE = "It may change."
    FIXED = "It changes the result, so a change is refused."
    DELIBERATE = "It changes how the loss is minimised, so a change is refused unless --resume_from is given."
    SAME_DATA = "It may change as long as the training examples stay the same."
    SAME_WEIGHTS = "It may change as long as the model that it names has the same weights."


class Rules(NamedTuple):
    """What an option's declaration says beyond its type, default, limits and help."""

    on_resume: OnResume
    is_path: bool
    is_lenient: bool


def option(
    default: object, on_resume: OnResume, help: str, *, is_path: bool = False, is_lenient: bool = False, **limits: float
) -> Any:
    """Declare a field of a `Section`. `limits` are pydantic's, such as `ge=0`.

    A path has its leading ~ expanded. Setting an option that the run's objective does not have is an error, or only
    a notice if it `is_lenient`.
    """
    field = Field(default=default, description=help, **limits)  # type: ignore[call-overload]
    # pydantic keeps metadata that it does not know, so the rules travel with the field.
    field.metadata.append(Rules(on_resume, is_path, is_lenient))
    return field


def rules(field: FieldInfo) -> Rules:
    """The rules that `option` attached to a field."""
    return next(item for item in field.metadata if isinstance(item, Rules))


def _from_json_text(value: object) -> object:
    cause = ""
    if isinstance(value, str):  # A flag gives JSON text, and a YAML file may give the object itself.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            cause = f", with double quotes and with true and false in lower case ({error})"
    if not isinstance(value, dict):
        raise ValueError(f"""it should be a JSON object, such as '{{"enable_thinking": false}}'{cause}""")
    return value


def _word_as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _number_as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(_from_json_text)]
# An option that takes several values also accepts a single one without a list around it.
Words = Annotated[tuple[str, ...], BeforeValidator(_word_as_list)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_number_as_list)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A frozen group of options. `model_fields_set` holds the names of those that did not come from a default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        # Some versions of pydantic reserve names that begin with "model_", as `model_name` does.
        protected_namespaces=(),
    )


def default_text(field: FieldInfo) -> str:
    """A field's default as it would be typed, or nothing if the option is simply off."""
    if field.default is None or field.default is False or field.default == ():
        return ""
    if isinstance(field.default, tuple):
        return " ".join(map(str, field.default))
    return str(field.default)


def choices(field: FieldInfo) -> tuple[str, ...]:
    """The words that a field accepts, if its type lists them."""
    # The Literal is the annotation itself, or one member of a union.
    for kind in (field.annotation, *typing.get_args(field.annotation)):
        if typing.get_origin(kind) is typing.Literal:
            return typing.get_args(kind)
    return ()


def least_number(field: FieldInfo) -> int | None:
    """For a field that takes either words or a whole number, the least such number."""
    members = typing.get_args(field.annotation)
    if NonNegativeInt in members:
        return 0
    if PositiveInt in members:
        return 1
    return None
