"""Apply the table to the values that the user gave."""

from collections.abc import Mapping
from typing import NamedTuple

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.settings.recipes.reading import Recipe, RecipeReader
from zerotune.settings.recipes.table import DEFAULTS, KEYS, RULES, Outcome, Rule
from zerotune.settings.schema import all_fields

_NO_LIMIT = 1 << 20


class Translation(NamedTuple):
    """The values under zerotune's names alone."""

    options: Json
    defaults: Json
    origins: dict[str, str]
    """The key that each translated option came from."""
    recipe: Recipe


def _as_text(value: object) -> str:
    return str(value).lower().removesuffix(".0")


def _applied(rule: Rule, keys: list[str], reading: RecipeReader) -> Json:
    if rule.convert:
        return rule.convert(reading)
    harmless = (*rule.harmless, "none", "[]", "{}")
    asking = [
        key for key in keys if rule.outcome != Outcome.NO_EFFECT and _as_text(reading.values[key]) not in harmless
    ]
    if rule.outcome == Outcome.REFUSED and asking:
        raise UserError("\n".join(f"{key} is not supported. {rule.meaning}" for key in asking))
    reason = rule.meaning[0].lower() + rule.meaning[1:].removesuffix(".")
    reading.recipe.differences += [f"{key} is not followed: {reason}" for key in asking]
    if rule.outcome == Outcome.NO_EFFECT:
        reading.passes_over(*keys)
    return {}


def translate(values: Mapping[str, object], ranks: int) -> Translation:
    """Where an option and a recipe's key set the same thing, the later one wins. All refusals are raised at once."""
    reading, own = RecipeReader(values, ranks), all_fields()
    place = {key: index for index, key in enumerate(reading.values)}
    options = {key: value for key, value in reading.values.items() if key in own or key not in KEYS}
    origins: dict[str, str] = {}
    problems = []
    for rule in RULES:
        keys = sorted((key for key in rule.keys if key in reading), key=place.__getitem__)
        try:
            found = _applied(rule, keys, reading) if keys or (rule.sets_defaults and reading.is_recipe) else {}
        except UserError as error:
            problems.append(str(error))
            continue
        for name, value in found.items():
            if name in reading and name not in (*rule.keys, "dataset_name", "columns"):
                earlier, later = sorted((name, keys[-1]), key=place.__getitem__)
                if _as_text(value) != _as_text(options[name]):
                    reading.recipe.remarks.append(f"{later} overrides {earlier}, because it comes later")
                if later == name:
                    reading.recipe.step_shares.pop(name, None)
                    continue
            options[name] = value
            origins |= {} if name in rule.keys or not keys else {name: " and ".join(keys)}
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    if reading.is_recipe:
        reading.defaults = (
            DEFAULTS | ({"max_length": _NO_LIMIT} if "max_length" in reading.nulls else {}) | reading.defaults
        )
    reading.recipe.batch_follows_ranks = "batch_size" in origins or "batch_size" in reading.defaults
    options = {name: value for name, value in options.items() if value is not None}
    return Translation(options, reading.defaults, origins, reading.recipe)
