"""Scores that do not change during a run, taken once ahead of it: reference log-probs, and PPO's rewards."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from zerotune.data.example import Example
from zerotune.data.order import Keys
from zerotune.engine.build import Built, build, frozen
from zerotune.engine.ranks import Ranks
from zerotune.engine.reference import ScoreCache
from zerotune.engine.stop import StopRequest
from zerotune.errors import UserError
from zerotune.objectives import make_objective
from zerotune.run import companions
from zerotune.run.job import Job


class Scoring:
    """The objective, with all that it needs besides the model that trains. Making one loads no weights."""

    def __init__(self, job: Job, ranks: Ranks, stop: StopRequest, kept_in: Path | None) -> None:
        self.job, self.ranks, self.stop, self.kept_in = job, ranks, stop, kept_in
        options = job.settings.options
        self.rewards = ScoreCache(None)
        self.ref_blueprint = companions.reference_blueprint(job) if options.ref_model else None
        self.reward_blueprint = companions.reward_blueprint(job, options.reward_model) if options.reward_model else None
        longest = (self.ref_blueprint or job.blueprint).longest
        self.objective = make_objective(options, job.corpus, longest, self._reward if options.reward_model else None)
        self.reference_seconds = 0.0
        """Of the last group of examples."""

    def _reward(self, example: Example) -> float:
        return float(self.rewards.values[example.digest][0])

    def _cache(self, built: Built, name: str) -> ScoreCache:
        folder = self.kept_in and self.kept_in / f"{name}-{built.fingerprint}"
        cache = ScoreCache(folder)
        if len(set(self.ranks.gather(len(cache.values)))) > 1:
            raise UserError(
                f"the ranks see different files in {folder}: --output_dir must be on storage that all nodes share."
            )
        return cache

    def _reference_pass(self, built: Built, groups: Sequence[Keys]) -> dict[int, np.ndarray]:
        cache, pool = self._cache(built, "logps"), self.job.corpus.pool
        for keys in groups:
            started = time.perf_counter()
            cache.fill(built.runner, (each for key in keys for each in self.objective.referenced(pool[key])), self.stop)
            self.reference_seconds = max(self.ranks.gather(time.perf_counter() - started))
        return cache.values

    def load(self, groups: Sequence[Keys], trains: bool, on_loaded: Callable[[str, Built], None]) -> Built:
        """The starting model, with these examples scored. Other models come first, and are gone before it loads."""
        reference = {}
        if blueprint := self.reward_blueprint:
            with self.ranks.together():
                view, longest = companions.as_the_reward_model_reads(self.job, blueprint)
            with frozen(replace(blueprint, longest=longest), self.ranks, "rewards") as judge:
                on_loaded("reward model", judge)
                self.rewards = self._cache(judge, "rewards")
                self.rewards.fill(judge.runner, self.job.corpus.examples(np.concatenate(groups)), self.stop, view)
        if self.ref_blueprint:
            with frozen(self.ref_blueprint, self.ranks, "logps") as other:
                on_loaded("reference model", other)
                reference = self._reference_pass(other, groups)
        built = build(self.job.blueprint, self.ranks, self.objective.output, trains)
        on_loaded("model", built)
        if self.job.settings.options.has_reference:
            built.runner.reference = reference or self._reference_pass(built, groups)
        return built
