"""Load a run's models in turn, and serve their outputs to the objective.

A frozen model's outputs never change, so it makes one pass over the data and is freed before the next model loads.
Only a run that samples or streams needs the other models to stay.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import TrainerState

from zerotune import ownership
from zerotune.data.corpus import Corpus
from zerotune.data.example import Example
from zerotune.data.order import Cycle, DataOrder, Keys
from zerotune.data.stream.feed import Stream
from zerotune.distributed.meters import Phases
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.stop import StopRequest
from zerotune.engine.build import LoadedModel, ModelSetup, build, frozen, release
from zerotune.episodes.episode import Episode
from zerotune.errors import UserError
from zerotune.inference import other_models, shared_outputs
from zerotune.inference.cache import OutputCache, Values
from zerotune.inference.resident import REFERENCE, REWARD, TEACHER, ResidentModels
from zerotune.inference.rollouts import RolloutSampler
from zerotune.inference.teacher_cache import TeacherCache
from zerotune.model.loading.fingerprint import digest_without_lora, tower_digest
from zerotune.model.outputs import Output
from zerotune.objectives.base import Judge, Objective, Played, R, SampledTogether
from zerotune.options.resolved import OptimizerSpec


class RunModels:
    """The `Models` that an objective is given. Creating it checks the other models' configs, and loads no weights."""

    def __init__(
        self,
        objective: Objective,
        setup: ModelSetup,
        corpus: Corpus,
        order: DataOrder,
        ranks: Ranks,
        stop: StopRequest,
        cache: Path | None,
        output: Path = Path(),
        remembered: dict[str, Values] | None = None,
        stream: Stream | None = None,
    ) -> None:
        """`cache` is the folder that keeps the frozen models' outputs for a resume.

        Weights for an inference server are written below `output`. Without a cache, `remembered` keeps the outputs
        in memory for the next `RunModels` that is given it. A `stream` gives the steps and their examples.
        """
        self.objective = objective
        self.setup = setup
        self.corpus = corpus
        self.order = stream.order if stream else order
        self.training_examples = stream.examples if stream else corpus.examples
        self.ranks = ranks
        self.stop = stop
        self.cache = cache
        self.output = output
        self.remembered = remembered
        self.others = other_models.Setups.of(objective.needs, setup, corpus)
        objective.start(corpus, setup.spec.seed, (self.others.reference or setup).longest)
        self.rollouts: RolloutSampler | None = None
        if objective.needs.samples:
            self.rollouts = RolloutSampler(objective.needs, setup, self.others, corpus, ranks, order.batch_size)
        needs = objective.needs
        self.for_stream: ResidentModels | None = None
        """The models whose outputs each step of a stream computes for itself."""
        if stream and not needs.samples and (needs.reference or self.others.teacher):
            self.for_stream = ResidentModels(setup, ranks, needs.reference)
        self.step_logps: Values = {}
        self.step_top_k: Values = {}
        self.trainer_state = TrainerState()
        self.begin(0)
        self.evaluated_step = 0
        """The step whose weights an evaluation samples from."""
        self.reference_logps: dict[int, np.ndarray] = {}
        self.stored_rewards: dict[int, np.ndarray] = {}
        self.reference_seconds = 0.0
        """How long the reference or teacher pass took for the last group of examples."""

    def with_reference(self, example: Example) -> Example:
        """The example with its reference log-probs as the extra `reference`."""
        logps = (self.step_logps or self.reference_logps).get(example.digest)
        if logps is None:
            raise RuntimeError(
                f"the objective {self.objective.name} must declare a reference in its needs, and return any example of "
                "its own making from needing_reference"
            )
        return example.with_extras(reference=logps)

    def reward(self, example: Example) -> float:
        """The reward model's score of the example."""
        return float(self.stored_rewards[example.digest][0])

    def infer(self, examples: Sequence[Example]) -> list[dict[Output, np.ndarray]]:
        """Each example's outputs from the model that trains."""
        # Without that declaration, the call would come from the prefetching thread in the middle of a step.
        if not self.objective.needs.inference_passes:
            raise RuntimeError(f"the objective {self.objective.name} must declare inference_passes in its needs")
        return self.trained.runner.infer(examples)

    def with_teacher(self, example: Example) -> Example:
        """The example with the teacher's likeliest tokens as the extra `teacher`."""
        return example.with_extras(teacher=(self.step_top_k or self.teacher_cache)[example.digest])

    def begin(self, step: int, phase: Phases | None = None) -> None:
        """Say which step the next calls are for, and what times them. An evaluation is step 0."""
        self.step = step
        self.phase = phase or Phases(self.ranks.device)
        self.step_logps = {}
        self.step_top_k = {}

    def compute_for_step(self, examples: Sequence[Example]) -> None:
        """In a stream, compute the frozen outputs that a pass before training would have given for these examples."""
        if not self.for_stream:
            return
        if self.objective.needs.reference:
            needed = [made for example in examples for made in self.objective.needing_reference(example)]
            digests = [example.digest for example in needed]
            self.step_logps = dict(zip(digests, self.for_stream.reference_logps(needed), strict=True))
        if self.others.teacher:
            results = zip(examples, self.for_stream.by_role[TEACHER].runner.infer(examples), strict=True)
            self.step_top_k = {example.digest: outputs["top_k"] for example, outputs in results}

    def _prompts_of(self, cycle: Cycle) -> list[list[Example]]:
        return [self.training_examples(keys) for keys in cycle.batches]

    def sampled_together(self) -> SampledTogether:
        """The cycle of the step that is being prepared."""
        cycle = self.order.cycle(self.step)
        return SampledTogether(cycle.first, cycle.steps, functools.partial(self._prompts_of, cycle))

    def _upcoming(self) -> Iterator[tuple[int, list[Example]]]:
        cycle = self.order.cycle(self.step)
        while cycle.first + cycle.steps <= self.order.total:
            cycle = self.order.cycle(cycle.first + cycle.steps)
            yield cycle.first, sum(self._prompts_of(cycle), [])

    def sample(self, examples: Sequence[Example], count: int, judge: Judge[R]) -> Played[R]:
        """This many episodes of each prompt."""
        assert self.rollouts
        updates = self.step - 1 if self.step else self.evaluated_step
        played = self.rollouts.playground.play(examples, count, self.step, updates, self._upcoming, judge, self.phase)
        self.rollouts.watch(played.groups, is_training=self.step > 0)
        return played

    def current_logps(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """The log-probs of each example's targets, from the model that trains."""
        with self.phase("forward"):
            return [outputs["logps"] for outputs in self.trained.runner.infer(examples)]

    def reference_logps_of(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """The same from the reference model."""
        assert self.rollouts
        with self.phase("forward"):
            return self.rollouts.resident.reference_logps(examples)

    def rewards(self, groups: Sequence[Sequence[Episode]]) -> np.ndarray:
        """The reward model's score of each episode."""
        assert self.rollouts
        with self.phase("score"):
            return self.rollouts.rewards(groups)

    def outputs_key(self, model: LoadedModel) -> str:
        """Two models have the same key if their outputs are the same, up to rounding. All ranks call this."""
        fingerprint = model.fingerprint
        is_new_adapter = model.adapter is not None and model.adapter.stored is None
        if is_new_adapter:
            wrapped = model.runner.model
            fingerprint = digest_without_lora(wrapped.model, self.setup.config, self.ranks)
            if wrapped.images and not wrapped.images.is_in_model:
                fingerprint += tower_digest(wrapped.images.tower.model, self.ranks)
        # One run never changes these, so the fingerprint does without them. The runs of a sweep may differ in them.
        execution = self.setup.execution
        matmuls = "fp8" if execution.fp8 else execution.precision
        return f"{matmuls}-{fingerprint}"

    @contextlib.contextmanager
    def _cache_folder(self, model: LoadedModel, kind: str) -> Iterator[Path | None]:
        """The folder for this kind of the model's outputs. In a sweep, it has what the other runs have computed."""
        if self.cache is None:
            yield None
            return
        folder = self.cache / f"{kind}-{model.fingerprint}"
        sweep = self.output.absolute().parent
        if not self.ranks.on_first(lambda: ownership.is_ours(sweep / ownership.SWEEP)):
            yield folder
            return
        pool = sweep / ownership.REFERENCE / f"{kind}-{self.outputs_key(model)}"
        with shared_outputs.sharing(folder, pool, self.ranks, self.stop):
            yield folder

    def _open_cache(self, model: LoadedModel, output: Output, kind: str, folder: Path | None) -> OutputCache:
        cache = OutputCache(folder, output)
        if self.remembered is not None:
            cache.values = self.remembered.setdefault(f"{kind}-{self.outputs_key(model)}", {})
        # Ranks that found different examples missing would make different passes, and hang in a collective.
        counts = self.ranks.gather(len(cache.values))
        if len(set(counts)) > 1:
            raise UserError(
                f"the ranks see different files in {folder}: --output_dir must be on storage that all nodes share."
            )
        return cache

    def _needing_reference(self, keys: Keys) -> Iterator[Example]:
        for key in keys:
            yield from self.objective.needing_reference(self.corpus.pool[key])

    def _fill(self, cache: OutputCache, model: LoadedModel, groups: Sequence[Keys]) -> None:
        for keys in groups:
            started = time.perf_counter()
            cache.fill(model.runner, functools.partial(self._needing_reference, keys), self.stop)
            # The pass lasts as long as the slowest rank takes.
            self.reference_seconds = max(self.ranks.gather(time.perf_counter() - started))

    def _reference_pass(self, model: LoadedModel, groups: Sequence[Keys]) -> None:
        with self._cache_folder(model, "logps") as folder:
            cache = self._open_cache(model, "logps", "logps", folder)
            self._fill(cache, model, groups)
        self.reference_logps = cache.values

    def _teacher_pass(self, model: LoadedModel, groups: Sequence[Keys]) -> None:
        self.teacher_cache: OutputCache
        head = model.runner.model.options
        kind = f"top{head.top_k}-of-{head.student_vocabulary}"
        with self._cache_folder(model, kind) as folder:
            if folder:
                self.teacher_cache = TeacherCache(folder, self.ranks)
            else:
                self.teacher_cache = self._open_cache(model, "top_k", kind, None)
            self._fill(self.teacher_cache, model, groups)

    def _reward_pass(
        self, model: LoadedModel, groups: Sequence[Keys], retokenize: Callable[[Example], Example]
    ) -> None:
        with self._cache_folder(model, "rewards") as folder:
            cache = self._open_cache(model, "rewards", "rewards", folder)
            cache.fill(model.runner, lambda: self.corpus.examples(np.concatenate(groups)), self.stop, retokenize)
        self.stored_rewards = cache.values

    def release(self) -> None:
        """Free the models that are still loaded."""
        if self.rollouts:
            self.rollouts.release()
        if self.for_stream:
            self.for_stream.release()
        release(self.trained)

    def _load_for_stream(
        self, resident: ResidentModels, groups: Sequence[Keys], on_loaded: Callable[[str, LoadedModel], None]
    ) -> None:
        wanted = resident.reference_to_load(self.others.reference)
        if self.others.teacher:
            wanted[TEACHER] = (self.others.teacher, "top_k")
        resident.load(wanted, on_loaded)
        if self.others.teacher:
            self._teacher_pass(resident.by_role[TEACHER], groups)
        if self.others.reference:
            self._reference_pass(resident.by_role[REFERENCE], groups)

    def _run_others_in_turn(self, groups: Sequence[Keys], on_loaded: Callable[[str, LoadedModel], None]) -> None:
        if self.others.teacher:
            with frozen(self.others.teacher, self.ranks, ("top_k",)) as model:
                on_loaded(TEACHER, model)
                self._teacher_pass(model, groups)
        if self.others.reward:
            with self.ranks.together():
                retokenize, longest = other_models.retokenized(self.corpus, self.others.reward)
            with frozen(replace(self.others.reward, longest=longest), self.ranks, ("rewards",)) as model:
                on_loaded(REWARD, model)
                self._reward_pass(model, groups, retokenize)
        if self.others.reference:
            with frozen(self.others.reference, self.ranks, ("logps",)) as model:
                on_loaded(REFERENCE, model)
                self._reference_pass(model, groups)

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
        if self.rollouts:
            self.rollouts.load_others(on_loaded, trains=optimizer is not None)
            self.trained = build(self.setup, self.ranks, self.objective.needs.outputs, optimizer, verifies_base)
            on_loaded("model", self.trained)
            self.rollouts.attach(self.trained, trains=optimizer is not None, output=self.output)
            return self.trained
        if self.for_stream:
            self._load_for_stream(self.for_stream, groups, on_loaded)
        else:
            self._run_others_in_turn(groups, on_loaded)
        self.trained = build(self.setup, self.ranks, self.objective.needs.outputs, optimizer, verifies_base)
        on_loaded("model", self.trained)
        if self.for_stream:
            self.for_stream.attach(self.trained)
        # Until its first step or a resume changes it, the model that trains is its own reference.
        if self.objective.needs.reference and not self.others.reference:
            self._reference_pass(self.trained, groups)
        return self.trained
