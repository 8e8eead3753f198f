"""Load a run's models in turn, and serve their outputs to the objective.

A frozen model's outputs never change, so it makes one pass over the data and is freed before the next model loads.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from zerotune.data.corpus import Corpus
from zerotune.data.example import Example
from zerotune.data.order import Keys
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.stop import StopRequest
from zerotune.engine.build import LoadedModel, ModelSetup, build, frozen
from zerotune.errors import UserError
from zerotune.inference import other_models
from zerotune.inference.cache import OutputCache
from zerotune.model.outputs import Output
from zerotune.objectives.base import Objective
from zerotune.options.resolved import OptimizerSpec


class RunModels:
    """The `Models` that an objective is given. Creating it checks the other models' configs, and loads no weights."""

    def __init__(
        self,
        objective: Objective,
        setup: ModelSetup,
        corpus: Corpus,
        ranks: Ranks,
        stop: StopRequest,
        cache: Path | None,
    ) -> None:
        """`cache` is the folder that keeps the frozen models' outputs for a resume."""
        self.objective, self.setup, self.corpus = objective, setup, corpus
        self.ranks, self.stop, self.cache = ranks, stop, cache
        reference, reward = objective.needs.reference_model, objective.needs.reward_model
        self.reference_setup = other_models.reference_setup(reference, setup, corpus) if reference else None
        self.reward_setup = other_models.reward_setup(reward, setup) if reward else None
        objective.start(corpus, setup.spec.seed, (self.reference_setup or setup).longest)
        self.reference_logps: dict[int, np.ndarray] = {}
        self.rewards: dict[int, np.ndarray] = {}
        self.reference_seconds = 0.0
        """How long the reference pass took for the last group of examples."""

    def with_reference(self, example: Example) -> Example:
        """The example with its reference log-probs as the extra `reference`."""
        if (logps := self.reference_logps.get(example.digest)) is None:
            raise RuntimeError(
                f"the objective {self.objective.name} must declare a reference in its needs, and return any example of "
                "its own making from needing_reference"
            )
        return example.with_extras(reference=logps)

    def reward(self, example: Example) -> float:
        """The reward model's score of the example."""
        return float(self.rewards[example.digest][0])

    def infer(self, examples: Sequence[Example]) -> list[dict[Output, np.ndarray]]:
        """Each example's outputs from the model that trains."""
        # Without that declaration, the call would come from the prefetching thread in the middle of a step.
        if not self.objective.needs.inference_passes:
            raise RuntimeError(f"the objective {self.objective.name} must declare inference_passes in its needs")
        return self.trained.runner.infer(examples)

    def _open_cache(self, model: LoadedModel, output: Output) -> OutputCache:
        folder = self.cache and self.cache / f"{output}-{model.fingerprint}"
        cache = OutputCache(folder, output)
        if len(set(self.ranks.gather(len(cache.values)))) > 1:
            raise UserError(
                f"the ranks see different files in {folder}: --output_dir must be on storage that all nodes share."
            )
        return cache

    def _needing_reference(self, keys: Keys) -> Iterator[Example]:
        for key in keys:
            yield from self.objective.needing_reference(self.corpus.pool[key])

    def _reference_pass(self, model: LoadedModel, groups: Sequence[Keys]) -> None:
        cache = self._open_cache(model, "logps")
        for keys in groups:
            started = time.perf_counter()
            cache.fill(model.runner, functools.partial(self._needing_reference, keys), self.stop)
            self.reference_seconds = max(self.ranks.gather(time.perf_counter() - started))
        self.reference_logps = cache.values

    def load(
        self,
        groups: Sequence[Keys],
        on_loaded: Callable[[str, LoadedModel], None],
        optimizer: OptimizerSpec | None = None,
        verifies_base: bool = True,
    ) -> LoadedModel:
        """Compute the frozen outputs for these groups of examples, and return the model at its starting weights.

        `on_loaded` is called with each model's role as soon as that model has loaded.
        """
        if setup := self.reward_setup:
            with self.ranks.together():
                as_it_reads, longest = other_models.retokenized(self.corpus, setup)
            with frozen(replace(setup, longest=longest), self.ranks, ("rewards",)) as model:
                on_loaded("reward model", model)
                cache = self._open_cache(model, "rewards")
                cache.fill(model.runner, lambda: self.corpus.examples(np.concatenate(groups)), self.stop, as_it_reads)
                self.rewards = cache.values
        if self.reference_setup:
            with frozen(self.reference_setup, self.ranks, ("logps",)) as model:
                on_loaded("reference model", model)
                self._reference_pass(model, groups)
        self.trained = build(self.setup, self.ranks, self.objective.needs.outputs, optimizer, verifies_base)
        on_loaded("model", self.trained)
        if self.objective.needs.reference and not self.reference_setup:
            self._reference_pass(self.trained, groups)
        return self.trained
