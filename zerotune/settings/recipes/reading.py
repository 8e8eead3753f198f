"""A recipe while it is being read, and what the run still needs to know about it afterwards."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from zerotune.errors import UserError
from zerotune.formats import Json

MARKS = ("model_name_or_path", "per_device_train_batch_size")
"""With either key, the options that are left out take TRL's defaults."""
NULLS = ("", "null", "~")


@dataclass
class Recipe:
    """What a recipe says beyond its options. It is empty for a run that uses only zerotune's own names."""

    unused: list[str] = field(default_factory=list)
    """The keys that have no effect here."""
    differences: list[str] = field(default_factory=list)
    """The ways in which the keys make TRL compute something else."""
    remarks: list[str] = field(default_factory=list)
    step_shares: dict[str, float] = field(default_factory=dict)
    """The intervals that are given as a fraction of all steps, by option."""
    batch_follows_ranks: bool = False
    packs: bool = False
    masks_user_turns: bool = False
    eos_token: str | None = None
    quantizes_twice: bool = False
    disables_dropout: bool = False


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None and item not in NULLS}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _explain(key: str, error: ValidationError) -> str:
    detail = error.errors()[0]
    # pydantic's location also names the member of a union, such as tuple[str, ...], which is no key of the user's.
    inner_keys = [str(part) for part in detail["loc"] if "[" not in str(part)]
    reason = detail["msg"].removeprefix("Value error, ")
    reason = reason.replace("Input should", "it should").replace("Extra inputs are not permitted", "unknown key")
    return f"{'.'.join([key, *inner_keys])}: {reason}."


class RecipeReader:
    """The rules read typed values from this, and leave their findings on it."""

    def __init__(self, values: Mapping[str, object], ranks: int) -> None:
        self.values: Json = {key: value for key, value in values.items() if value is not None}
        self.nulls = set(values) - set(self.values)
        self.ranks = ranks
        self.recipe = Recipe()
        self.defaults: Json = {}
        """Options that any other source overrides, including the DeepSpeed JSON."""

    def __contains__(self, key: str) -> bool:
        return key in self.values

    @property
    def is_recipe(self) -> bool:
        return any(key in self for key in MARKS)

    def get(self, key: str, kind: Any, default: object = None) -> Any:
        """The key's value as this type. A flag gives a nested value as JSON."""
        value = self.values.get(key)
        if value is None:
            return default
        try:
            if kind is not str and isinstance(value, str) and value.startswith(("{", "[")):
                value = json.loads(value)
            return TypeAdapter(kind).validate_python(_without_nulls(value))
        except ValidationError as error:
            raise UserError(_explain(key, error)) from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{key} is not valid JSON: {error}.") from None

    def refuse(self, key: str, reason: str) -> NoReturn:
        """Raise the error for a value that has no counterpart."""
        raise UserError(f"{key}: {str(self.values[key])[:80]} is not supported. {reason}")

    def passes_over(self, *keys: str) -> None:
        """Record that these keys, where they are given, have no effect."""
        self.recipe.unused += [key for key in keys if key in self]
