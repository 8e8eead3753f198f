"""A recipe's data sets and evaluation, as sources with settings."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, model_validator

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.options.fields import Words
from zerotune.settings.recipes.reading import RecipeReader

_MOST_SOURCES = 1000
_LOADERS = ("json", "csv", "parquet", "arrow", "text")
_OWN_EVAL_OPTIONS = ("eval_steps", "eval_epochs", "eval_dataset", "eval_rows", "eval_split")
_LOGGING_STEPS = 10  # This is TRL's default.


class _Entry(BaseModel):
    """One of TRL's `datasets`, or of the handbook's, which has `id` and `config` for `path` and `name`."""

    model_config = ConfigDict(extra="forbid")

    path: str | None = None
    id: str | None = None
    name: str | None = None
    config: str | None = None
    data_files: Words | dict[str, Words] = ()
    split: str = "train"
    columns: Words = ()
    weight: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_a_counterpart(cls, entry: Any) -> Any:
        ways = {
            "type": "Axolotl's type is not needed, because the format is detected; SOURCE::format=NAME names it",
            "fraction": "fraction sets a data set's share of the mixture; here, weight multiplies its rows",
            "data_dir": "in place of data_dir, give the folder as the path, or the config as the name",
        }
        if isinstance(entry, dict):
            for key, way in ways.items():
                if key in entry:
                    raise ValueError(way)
        return entry

    def sources(self) -> list[str]:
        location = self.path or self.id
        if not location:
            raise UserError("every data set of a mixture needs a path or an id.")
        settings = {"weight": self.weight, "only": "+".join(self.columns)}
        if not self.data_files:
            return [_source(location, config=self.name or self.config, split=self.split, **settings)]
        if location not in _LOADERS and not Path(location).is_dir():
            raise UserError(f"data_files cannot choose among the files of {location} on the hub. Download them first.")
        name, bracket, bounds = self.split.partition("[")
        files = self.data_files.get(name, ()) if isinstance(self.data_files, dict) else self.data_files
        if not files or (bounds and len(files) > 1):
            raise UserError(f"the split {self.split} must name some of data_files, and only one file if it is a slice.")
        # The path is a folder that holds the files, or only the name of a loader, such as "json".
        folder = Path() if location in _LOADERS else Path(location)
        # A single file has only the split "train", so the slice moves to that name.
        split = f"train{bracket}{bounds}" if bounds else ""
        return [_source(str(folder / file), split=split, **settings) for file in files]


class _Mixture(BaseModel):
    model_config = ConfigDict(extra="forbid")

    datasets: list[_Entry]
    seed: int = 0
    test_split_size: PositiveFloat | None = None


def _source(source: str, **settings: object) -> str:
    """The source with these settings added. Those that it already has come last, and so they win."""
    location, _, existing = source.partition("::")
    items = []
    for key, value in settings.items():
        if value and (key, value) != ("config", "default"):
            items.append(f"{key}={value}")
    if existing:
        items.append(existing)
    if not items:
        return location
    return f"{location}::{','.join(items)}"


def _strategy(reading: RecipeReader) -> str | None:
    key = "eval_strategy"
    if key not in reading:
        key = "evaluation_strategy"  # This is the name in older versions of transformers.
    strategy = reading.get(key, Literal["no", "steps", "epoch", False])  # YAML's own reader takes `no` for false.
    return "no" if strategy is False else strategy


def _evaluates(reading: RecipeReader) -> bool:
    strategy = _strategy(reading)
    if strategy:
        return strategy != "no" or reading.get("do_eval", bool, False)
    if not reading.is_recipe:  # Unlike Trainer, zerotune evaluates by default.
        return True
    return reading.get("do_eval", bool, False) or any(name in reading for name in _OWN_EVAL_OPTIONS)


def interval(reading: RecipeReader, option: str, value: object) -> Json:
    """An option that counts steps. Trainer takes a value below 1 for a fraction of all steps."""
    try:
        share = float(str(value))
    except ValueError:
        share = 0
    if 0 < share < 1:
        reading.recipe.step_shares[option] = share
        # The number of steps is not known yet, so 1 stands in until the share can be applied.
        return {option: 1}
    return {option: value}


def evaluation(reading: RecipeReader) -> Json:
    """When to evaluate. A recipe that does not ask for evaluation trains on all of its rows."""
    if not _evaluates(reading):
        reading.defaults["eval_fraction"] = 0
    strategy = _strategy(reading)
    if strategy == "no":
        reading.passes_over("eval_steps")
        return {"eval_steps": None}
    if strategy == "epoch":
        reading.passes_over("eval_steps")
        return {"eval_steps": None, "eval_epochs": 1}
    steps = reading.values.get("eval_steps")
    if steps is None and strategy == "steps":
        # Without eval_steps, Trainer evaluates whenever it logs.
        steps = reading.values.get("logging_steps", _LOGGING_STEPS)
    return interval(reading, "eval_steps", steps)


def _held_out(size: float | None) -> Json:
    if size is None:
        return {}
    option = "eval_fraction" if size < 1 else "eval_rows"
    return {option: size, "eval_split": "none"}


def _check_count(count: int) -> None:
    if count > _MOST_SOURCES:
        raise UserError(f"the recipe mixes {count:,} data sets and splits, and the limit is {_MOST_SOURCES:,}.")


def _of_mixer(reading: RecipeReader) -> Json:
    weights = reading.get("dataset_mixer", dict[str, PositiveFloat])
    splits = reading.get("dataset_splits", Words) or ["train"]
    configs = reading.get("dataset_configs", Words) or [None] * len(weights)
    if len(configs) != len(weights):
        raise UserError("dataset_configs must have one entry for each data set of dataset_mixer.")
    _check_count(len(weights) * len(splits))
    train = []
    tests = []
    for name, config in zip(weights, configs, strict=True):
        for split in splits:
            # As in the handbook, a split's name decides its role, and only training data is weighted.
            if "train" in split:
                train.append(_source(name, config=config, split=split, weight=weights[name]))
            elif "test" in split:
                tests.append(_source(name, config=config, split=split))
            else:
                raise UserError(f"dataset_splits: the name {split} has neither train nor test in it.")
    options = {"dataset_name": train}
    if tests and _evaluates(reading):
        options["eval_dataset"] = tests
    return options


def _of_one_name(reading: RecipeReader) -> Json:
    names = reading.get("dataset_name", Words)
    config = reading.get("dataset_config", str) or reading.get("dataset_config_name", str)
    train = reading.get("dataset_train_split", str)
    test = reading.get("dataset_test_split", str, "test")
    options = {"dataset_name": [_source(name, config=config, split=train) for name in names]}
    # A split named "test" needs no option, because a recipe's default for --eval_split finds it.
    if test != "test" and _evaluates(reading):
        options["eval_dataset"] = [_source(name.partition("::")[0], config=config, split=test) for name in names]
    return options


def _of_entries(entries: list[_Entry]) -> Json:
    _check_count(len(entries))
    names = []
    for entry in entries:
        names += entry.sources()
    return {"dataset_name": names}


def sources(reading: RecipeReader) -> Json:
    """The sources that the recipe's data keys describe."""
    of_name = ("dataset_config", "dataset_config_name", "dataset_train_split", "dataset_test_split")
    held_out = _held_out(reading.get("test_split_size", PositiveFloat))
    mixtures = [key for key in ("datasets", "dataset_mixture", "dataset_mixer") if reading.values.get(key)]
    if len(mixtures) > 1:
        raise UserError(f"{' and '.join(mixtures)} each list the data. Keep one.")
    if mixtures != ["dataset_mixer"]:
        reading.passes_over("dataset_splits", "dataset_configs")
    if not mixtures:
        if "dataset_name" not in reading:
            raise UserError("the recipe does not name its data. Add dataset_name: a hub id, a file or a folder.")
        return _of_one_name(reading) | held_out
    keys_in_order = list(reading.values)
    if "dataset_name" in reading and keys_in_order.index("dataset_name") > keys_in_order.index(mixtures[0]):
        reading.recipe.remarks.append(f"dataset_name overrides {mixtures[0]}, because it comes later")
        return _of_one_name(reading) | held_out
    reading.passes_over("dataset_name", *of_name)
    if mixtures == ["datasets"]:
        return _of_entries(reading.get("datasets", list[_Entry])) | held_out
    reading.recipe.differences.append(
        f"the handbook samples and shuffles its {mixtures[0]} with a seed of its own, "
        "so the examples come in another order"
    )
    if mixtures == ["dataset_mixer"]:
        return _of_mixer(reading) | held_out
    mixture = reading.get("dataset_mixture", _Mixture)
    return _of_entries(mixture.datasets) | held_out | _held_out(mixture.test_split_size)
