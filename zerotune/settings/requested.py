"""What one command asks for, with each value kept apart by where it came from."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Self

from zerotune import objectives
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.objectives.base import Objective
from zerotune.options import deepspeed_json
from zerotune.options.deepspeed_json import DeepSpeedJson
from zerotune.options.fields import rules
from zerotune.settings import conflicts, schema
from zerotune.settings.flags import with_words_split
from zerotune.settings.recipes.reading import Recipe
from zerotune.settings.recipes.translation import translate
from zerotune.settings.values import Settings


@dataclass(frozen=True)
class Requested:
    """The options that do not come from a default. `training.resolve` fills in the others."""

    given: Json
    """From the flags, the YAML file and the DeepSpeed JSON."""
    suggested: Json
    """The defaults of the demo or of a recipe, and a batch size that follows from the number of ranks."""
    deepspeed: DeepSpeedJson
    ranks: int
    recipe: Recipe
    origins: Mapping[str, str]
    """For messages, the file or the recipe's key that a value came from."""
    inherited: Json = field(default_factory=dict)
    """From the record of the run that the command continues."""

    @property
    def values(self) -> Json:
        """All of them, by their precedence."""
        return self.suggested | self.inherited | self.given

    @property
    def names_no_inputs(self) -> bool:
        """Whether it names neither a model nor data, and so runs the demo unless it continues a run."""
        return "model_name" not in self.given and "dataset_name" not in self.given

    def settings(self, derived: Mapping[str, object] | None = None) -> Settings:
        """Every option, each validated on its own. `derived` values take the place of the requested ones."""
        settings = Settings.of({**self.values, **(derived or {})}, self.deepspeed, self.ranks, self.origins)
        return replace(settings, given=frozenset(self.given), recipe=self.recipe)

    def checked(self) -> Settings:
        """`settings`, if no two options conflict."""
        settings = self.settings()
        conflicts.check(settings)
        return settings

    def changed(self, **values: object) -> Self:
        """The request that would also have given these values. None takes one back."""
        given = {name: value for name, value in (self.given | values).items() if value is not None}
        return replace(self, given=given)


def _demo_objective(given: Json) -> type[Objective]:
    """Without --objective, a --loss picks the objective that has one."""
    if named := objectives.REGISTERED.get(str(given.get("objective"))):
        return named
    if "loss" in given:
        return next(kind for kind in objectives.REGISTERED.values() if "loss" in kind.Options.model_fields)
    return objectives.default_for("single")


def _demo(given: Json) -> Json:
    """The defaults of a run with no model and no data."""
    kind = _demo_objective(given)
    supervised = objectives.default_for("single")
    file = "instructions.jsonl" if kind is supervised else "pairs.jsonl"
    return {
        "model_name": conflicts.DEMO_MODEL,
        "dataset_name": str(resources.files("zerotune.demo") / file),
        "output_dir": f"runs/demo-{kind.name}",
        "apply_chat_template": True,
        "num_train_epochs": 2,
        "eval_fraction": 0.15,
        "learning_rate": 1e-4 if issubclass(kind, supervised) else 1e-5,
    } | kind.demo()


def _default_folder(settings: Settings) -> str:
    model = Path(settings.model_spec.name).name
    data = Path(settings.data.dataset_name[0].partition("::")[0]).stem
    return "runs/" + re.sub(r"[^\w.-]+", "_", f"{model}-{data}")


def _plain(value: object, is_path: bool) -> object:
    """A value from Python may be a Path, and no shell has expanded the ~ of a path in a YAML file."""
    if isinstance(value, list | tuple):
        return [_plain(item, is_path) for item in value]
    if isinstance(value, os.PathLike) or (is_path and isinstance(value, str)):
        return os.path.expanduser(value)
    return value


def _read_json(given: Json, ranks: int) -> DeepSpeedJson:
    """The DeepSpeed JSON, without an optimizer or a scheduler that a flag replaces."""
    json = deepspeed_json.read(str(given.get("deepspeed_config", "zero3")), ranks)
    if "optimizer" in given and json.optimizer:
        json = replace(json, optimizer=None, replaced=("optimizer",))
    if "lr_scheduler" in given and json.scheduler:
        json = replace(json, scheduler=None, replaced=(*json.replaced, "lr_scheduler"))
    return json


def request(values: Mapping[str, object], ranks: int | None = None) -> Requested:
    """`values` come from flags and the YAML file. They override the DeepSpeed JSON. None counts as not given."""
    ranks = ranks or int(os.environ.get("WORLD_SIZE", "1"))
    translated = translate({name: _plain(value, is_path=False) for name, value in values.items()}, ranks)
    from_recipe = with_words_split({name: translated.options.get(name) for name in translated.origins})
    paths = {name for name, declared in schema.all_fields().items() if rules(declared).is_path}
    given = {}
    for name, value in (translated.options | from_recipe).items():
        if value is not None:
            given[name] = _plain(value, name in paths)
    for kind in objectives.REGISTERED.values():
        if any(map(given.get, kind.implied_by)):
            given.setdefault("objective", kind.name)

    json = _read_json(given, ranks)
    origins = {name: json.file for name in json.options if name not in given} | translated.origins
    # A batch size per device depends on the number of ranks, so a stored run's own batch size overrides it.
    follows_ranks = translated.recipe.batch_follows_ranks if "batch_size" in given else json.batch_follows_ranks
    given = json.options | given
    suggested = dict(translated.defaults)
    if follows_ranks:
        suggested["batch_size"] = given.pop("batch_size")

    requested = Requested(given, suggested, json, ranks, translated.recipe, origins)
    if requested.names_no_inputs:
        requested = replace(requested, suggested=_demo(given) | suggested)
    folder = requested.settings().general.output_dir
    if folder is None:
        return replace(requested, suggested=suggested | {"output_dir": _default_folder(requested.checked())})
    if re.match(r"\w+://", folder):
        raise UserError(f"--output_dir {folder} is a URL. Give a folder on a local or mounted disk.")
    return requested
