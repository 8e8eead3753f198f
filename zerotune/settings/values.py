"""A value for every option, handed out section by section."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self, cast

from pydantic_core import to_jsonable_python

from zerotune import objectives
from zerotune.data.needs import ALL_KINDS, DataNeeds, DataSpec
from zerotune.errors import UserError
from zerotune.formats import Json, Lineage
from zerotune.objectives.base import Needs, Objective
from zerotune.options import deepspeed_json, sections
from zerotune.options.deepspeed_json import DeepSpeedJson
from zerotune.options.resolved import LoadingRules, ModelSpec, OptimizerSpec
from zerotune.redaction import without_secrets
from zerotune.settings import schema
from zerotune.settings.hints import hint
from zerotune.settings.recipes.reading import Recipe
from zerotune.settings.schema import S


@dataclass(frozen=True)
class Settings:
    """Only the code that wires a command together takes this. Everything else takes the section that it reads."""

    values: Mapping[str, object]
    """Every option, by name."""
    given: frozenset[str]
    """The names of the options that the user gave."""
    deepspeed: DeepSpeedJson
    ranks: int
    recipe: Recipe = field(default_factory=Recipe)
    commits: Mapping[str, str] = field(default_factory=dict)
    """See `ModelSpec.commits`."""
    loading: LoadingRules = LoadingRules()
    context_length: int | None = None
    """The model's, once its config has been read."""

    @classmethod
    def of(
        cls,
        values: Mapping[str, object],
        deepspeed: DeepSpeedJson | None = None,
        ranks: int = 1,
        origins: Mapping[str, str] | None = None,
    ) -> Self:
        """Validate each value on its own, and fill in the defaults. `conflicts` checks that they work together."""
        given = [name for name, value in values.items() if value is not None]
        known = schema.all_fields()
        problems = [f"unknown option {name}.{hint(name)}" for name in given if name not in known]
        converted: dict[str, object] = {}
        for section in schema.all_sections():
            try:
                converted |= dict(schema.validated(section, values, origins))
            except UserError as error:
                problems.append(str(error))
        if problems:
            raise UserError("\n".join(problems))
        if converted["objective"]:
            # Objectives that share a flag each have their own default and limits for it.
            kind = objectives.REGISTERED[str(converted["objective"])]
            converted |= dict(kind(schema.validated(kind.Options, values, origins)).options)
        return cls(converted, frozenset(given), deepspeed or deepspeed_json.read("zero3", ranks), ranks)

    @classmethod
    def recorded(cls, record: Lineage) -> Self:
        """Those of a checkpoint or of run.json. The run's DeepSpeed JSON is not read.

        Whoever made the run cannot decide what code runs here, so its `trust_remote_code` is not taken over.
        """
        settings = cls.of(record["options"] | {"trust_remote_code": False})
        return replace(settings, commits=record["commits"], loading=LoadingRules(**record["loading"]))

    def what_if(self, **values: object) -> Self:
        """A copy with other values, for an estimate."""
        return replace(self, values=self.of({**self.values, **values}, self.deepspeed).values)

    def as_json(self) -> Json:
        """Every option, as it would be stored. A server's address loses its password."""
        values = dict(to_jsonable_python(self.values))
        if values["sampler_url"]:
            values["sampler_url"] = without_secrets(values["sampler_url"])
        return values

    def _section(self, kind: type[S]) -> S:
        values: Json = {name: self.values[name] for name in kind.model_fields}
        return cast(S, kind.model_construct(**values))

    @cached_property
    def general(self) -> sections.General:
        return self._section(sections.General)

    @cached_property
    def model(self) -> sections.Model:
        return self._section(sections.Model)

    @cached_property
    def data(self) -> sections.Data:
        return self._section(sections.Data)

    @cached_property
    def optimizer(self) -> sections.Optimizer:
        return self._section(sections.Optimizer)

    @cached_property
    def speed(self) -> sections.Speed:
        return self._section(sections.Speed)

    @cached_property
    def adapters(self) -> sections.Adapters:
        return self._section(sections.Adapters)

    @cached_property
    def saving(self) -> sections.Saving:
        return self._section(sections.Saving)

    @cached_property
    def samples(self) -> sections.Samples:
        return self._section(sections.Samples)

    @cached_property
    def benchmarking(self) -> sections.Benchmarking:
        return self._section(sections.Benchmarking)

    @cached_property
    def logging(self) -> sections.Logging:
        return self._section(sections.Logging)

    @property
    def output(self) -> Path:
        assert self.general.output_dir is not None
        return Path(self.general.output_dir)

    @property
    def objective_name(self) -> str | None:
        """None until the data has decided, if `--objective` was not given."""
        return cast(str | None, self.values["objective"])

    def make_objective(self) -> Objective:
        """A new instance of the objective, which must be known by now."""
        kind = objectives.REGISTERED[str(self.objective_name)]
        return kind(self._section(kind.Options))

    @cached_property
    def needs(self) -> Needs | None:
        return self.make_objective().needs if self.objective_name else None

    @cached_property
    def data_spec(self) -> DataSpec:
        needs = self.needs.data if self.needs else DataNeeds(kinds=ALL_KINDS)
        model = self.model_spec if self.model.model_name else None
        return DataSpec(self.data, needs, self.general.seed, self.objective_name, model, self.context_length)

    @cached_property
    def model_spec(self) -> ModelSpec:
        """The model that trains."""
        has_score_head = bool(self.needs and self.needs.has_score_head)
        control_tokens = self.needs.data.control_tokens if self.needs else ()
        spec = ModelSpec.of(
            self.model,
            self.adapters,
            self.general.seed,
            self.data.chat_template,
            has_score_head,
            control_tokens,
            self.commits,
            self.loading,
            self.data.max_pixels,
        )
        return replace(spec, classes=self.needs.classes if self.needs else ())

    @cached_property
    def optimizer_spec(self) -> OptimizerSpec:
        """The objective must be known by now, because the default learning rate is its own."""
        assert self.needs is not None
        default = self.needs.learning_rate
        if self.adapters.uses_lora and not self.general.follow_trainer:
            default *= 10
        return OptimizerSpec.of(self.optimizer, self.deepspeed, default)

    @property
    def examples_per_micro_batch(self) -> int | None:
        """The limit that the DeepSpeed JSON sets, if any."""
        return self.deepspeed.example_cap(self.general.batch_size, self.ranks)
