"""Apply the table to the values that the user gave."""

from collections.abc import Mapping
from typing import NamedTuple

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.settings.recipes.conversions import samples
from zerotune.settings.recipes.reading import Recipe, RecipeReader
from zerotune.settings.recipes.table import DEFAULTS, KEYS, RULES, Outcome, Rule
from zerotune.settings.schema import all_fields

_NO_LIMIT = 1 << 20
_ALWAYS_HARMLESS = ("none", "[]", "{}")
# A rule that sets one of these has already taken the user's value into account, so the two do not compete.
_EXTENDED_OPTIONS = ("dataset_name", "columns", "reward_weights", "beta")


class Translation(NamedTuple):
    """The values under zerotune's names alone."""

    options: Json
    defaults: Json
    origins: dict[str, str]
    """The key that each translated option came from."""
    recipe: Recipe


def _as_text(value: object) -> str:
    """A form in which True equals "true" and 1.0 equals 1, because a flag and a YAML file spell values differently."""
    return str(value).lower().removesuffix(".0")


def _applied(rule: Rule, keys: list[str], reading: RecipeReader) -> Json:
    """The options that the rule sets. `keys` are those of its keys that the user gave."""
    if rule.convert:
        return rule.convert(reading)
    if rule.outcome == Outcome.NO_EFFECT:
        reading.passes_over(*keys)
        return {}
    harmless = (*rule.harmless, *_ALWAYS_HARMLESS)
    unsupported = [key for key in keys if _as_text(reading.values[key]) not in harmless]
    if rule.outcome == Outcome.REFUSED and unsupported:
        raise UserError("\n".join(f"{key} is not supported. {rule.meaning}" for key in unsupported))
    reason = rule.meaning[0].lower() + rule.meaning[1:].removesuffix(".")
    for key in unsupported:
        reading.recipe.differences.append(f"{key} is not followed: {reason}")
    return {}


def _recipe_defaults(reading: RecipeReader) -> Json:
    defaults = dict(DEFAULTS)
    # In TRL, `max_length: null` turns truncation off, and prompts to sample from have no limit.
    if "max_length" in reading.nulls or samples(reading):
        defaults["max_length"] = _NO_LIMIT
    if samples(reading):
        defaults["drop_last"] = True
    return defaults | reading.defaults


def translate(values: Mapping[str, object], ranks: int) -> Translation:
    """Where an option and a recipe's key set the same thing, the later one wins. All refusals are raised at once."""
    reading = RecipeReader(values, ranks)
    fields = all_fields()
    position = {key: index for index, key in enumerate(reading.values)}
    # A key that is neither an option nor a recipe's stays in, so that it is reported as unknown later.
    options = {key: value for key, value in reading.values.items() if key in fields or key not in KEYS}
    origins: dict[str, str] = {}
    problems = []
    for rule in RULES:
        keys = [key for key in reading.values if key in rule.keys]
        if not keys and not (rule.sets_defaults and reading.is_recipe):
            continue
        try:
            found = _applied(rule, keys, reading)
        except UserError as error:
            problems.append(str(error))
            continue
        for name, value in found.items():
            is_also_given = name in reading and name not in (*rule.keys, *_EXTENDED_OPTIONS)
            if is_also_given:
                earlier, later = sorted((name, keys[-1]), key=lambda key: position[key])
                if _as_text(value) != _as_text(options[name]):
                    reading.recipe.remarks.append(f"{later} overrides {earlier}, because it comes later")
                if later == name:
                    reading.recipe.step_shares.pop(name, None)
                    continue
            options[name] = value
            if keys and name not in rule.keys:
                origins[name] = " and ".join(keys)
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    if reading.is_recipe:
        reading.defaults = _recipe_defaults(reading)
    reading.recipe.batch_follows_ranks = "batch_size" in origins or "batch_size" in reading.defaults
    # A rule unsets an option by giving it None.
    options = {name: value for name, value in options.items() if value is not None}
    return Translation(options, reading.defaults, origins, reading.recipe)
