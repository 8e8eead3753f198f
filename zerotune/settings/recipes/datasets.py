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
        if isinstance(entry, dict) and (found := [way for key, way in ways.items() if key in entry]):
            raise ValueError(found[0])
        return entry

    def sources(self) -> list[str]:
        if not (location := self.path or self.id):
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
        folder = Path() if location in _LOADERS else Path(location)
        return [_source(str(folder / file), split=bounds and f"train{bracket}{bounds}", **settings) for file in files]


class _Mixture(BaseModel):
    model_config = ConfigDict(extra="forbid")

    datasets: list[_Entry]
    seed: int = 0
    test_split_size: PositiveFloat | None = None


def _source(source: str, **settings: object) -> str:
    location, _, own = source.partition("::")
    stated = (f"{key}={value}" for key, value in settings.items() if value and (key, value) != ("config", "default"))
    return f"{location}::{text}" if (text := ",".join(filter(None, (*stated, own)))) else location


def _strategy(reading: RecipeReader) -> str | None:
    key = "eval_strategy" if "eval_strategy" in reading else "evaluation_strategy"
    strategy = reading.get(key, Literal["no", "steps", "epoch", False])  # YAML's own reader takes `no` for false.
    return "no" if strategy is False else strategy


def _evaluates(reading: RecipeReader) -> bool:
    if strategy := _strategy(reading):
        return strategy != "no" or reading.get("do_eval", bool, False)
    return (
        not reading.is_recipe
        or reading.get("do_eval", bool, False)
        or any(map(reading.__contains__, _OWN_EVAL_OPTIONS))
    )


def interval(reading: RecipeReader, option: str, value: object) -> Json:
    """An option that counts steps. Trainer takes a value below 1 for a fraction of all steps."""
    try:
        share = float(str(value))
    except ValueError:
        share = 0
    if 0 < share < 1:
        reading.recipe.step_shares[option] = share
    return {option: 1 if 0 < share < 1 else value}


def evaluation(reading: RecipeReader) -> Json:
    """When to evaluate. A recipe that does not ask for evaluation trains on all of its rows."""
    if not _evaluates(reading):
        reading.defaults["eval_fraction"] = 0
    if (strategy := _strategy(reading)) in ("no", "epoch"):
        reading.passes_over("eval_steps")
        return {"eval_steps": None} | ({"eval_epochs": 1} if strategy == "epoch" else {})
    steps = reading.values.get("eval_steps", reading.values.get("logging_steps", 10) if strategy else None)
    return interval(reading, "eval_steps", steps)


def _held_out(size: float | None) -> Json:
    return {} if size is None else {"eval_fraction" if size < 1 else "eval_rows": size, "eval_split": "none"}


def _check_count(count: int) -> None:
    if count > _MOST_SOURCES:
        raise UserError(f"the recipe mixes {count:,} data sets and splits, and the limit is {_MOST_SOURCES:,}.")


def _of_mixer(reading: RecipeReader) -> Json:
    weights, splits = reading.get("dataset_mixer", dict[str, PositiveFloat]), reading.get("dataset_splits", Words)
    configs = reading.get("dataset_configs", Words) or [None] * len(weights)
    if len(configs) != len(weights):
        raise UserError("dataset_configs must have one entry for each data set of dataset_mixer.")
    _check_count(len(weights) * max(1, len(splits or ())))
    pairs = [
        (name, config, split) for name, config in zip(weights, configs, strict=True) for split in splits or ["train"]
    ]
    if odd := [split for _, _, split in pairs if "train" not in split and "test" not in split]:
        raise UserError(f"dataset_splits: the name {odd[0]} has neither train nor test in it.")
    train = [
        _source(name, config=config, split=split, weight=weights[name])
        for name, config, split in pairs
        if "train" in split
    ]
    tests = [_source(name, config=config, split=split) for name, config, split in pairs if "train" not in split]
    return {"dataset_name": train} | ({"eval_dataset": tests} if tests and _evaluates(reading) else {})


def _of_one_name(reading: RecipeReader) -> Json:
    names, config = reading.get("dataset_name", Words), reading.get("dataset_config", str)
    config = config or reading.get("dataset_config_name", str)
    train, test = reading.get("dataset_train_split", str), reading.get("dataset_test_split", str, "test")
    options = {"dataset_name": [_source(name, config=config, split=train) for name in names]}
    if test != "test" and _evaluates(reading):
        options["eval_dataset"] = [_source(name.partition("::")[0], config=config, split=test) for name in names]
    return options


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
    if "dataset_name" in reading and list(reading.values).index("dataset_name") > list(reading.values).index(
        mixtures[0]
    ):
        reading.recipe.remarks.append(f"dataset_name overrides {mixtures[0]}, because it comes later")
        return _of_one_name(reading) | held_out
    reading.passes_over("dataset_name", *of_name)
    if mixtures == ["datasets"]:
        entries = reading.get("datasets", list[_Entry])
        _check_count(len(entries))
        return {"dataset_name": [source for entry in entries for source in entry.sources()]} | held_out
    reading.recipe.differences.append(
        f"the handbook samples and shuffles its {mixtures[0]} with a seed of its own, "
        "so the examples come in another order"
    )
    if mixtures == ["dataset_mixer"]:
        return _of_mixer(reading) | held_out
    mixture = reading.get("dataset_mixture", _Mixture)
    _check_count(len(mixture.datasets))
    names = [source for entry in mixture.datasets for source in entry.sources()]
    return {"dataset_name": names} | held_out | _held_out(mixture.test_split_size)
