"""A training run from start to end: the parts, wired together in order."""

import contextlib
import functools
import importlib.metadata
import platform
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import zerotune
from zerotune import advice, companions, console, plugins
from zerotune.checkpoint import disk, folder, resume, shards, zero_state
from zerotune.checkpoint.export import export, exported_from
from zerotune.checkpoint.saver import Saver, prune
from zerotune.checkpoint.stored import Checkpoint, checkpoints_in
from zerotune.data.example import Example
from zerotune.data.order import Keys
from zerotune.data.prompts import load_prompts
from zerotune.engine import config as configs
from zerotune.engine import device as devices
from zerotune.engine.build import Built, build, frozen, release
from zerotune.engine.generation import generate
from zerotune.engine.loop import Loop
from zerotune.engine.optimizer import learning_rate, make_optimizer
from zerotune.engine.ranks import Ranks, join
from zerotune.engine.reference import ScoreCache
from zerotune.engine.stop import StopRequest
from zerotune.errors import UserError
from zerotune.hooks import wandb
from zerotune.hooks.base import Hook, Hooks
from zerotune.hooks.bench import StepTimer
from zerotune.hooks.files import MetricsFile, SampleFiles
from zerotune.hooks.profiler import Profiler
from zerotune.hooks.progress import Progress
from zerotune.job import prepare
from zerotune.model.description import save_description, stop_ids
from zerotune.model.load import DTYPES, config_digest
from zerotune.objectives import make_objective
from zerotune.options import Settings
from zerotune.report import write_report

_LIBRARIES = ("torch", "deepspeed", "transformers", "tokenizers", "datasets", "peft")


def _window(start: int, steps: int) -> range:
    return range(start + 1, start + 1 + steps) if start >= 0 else range(0)


class Run:
    def __init__(self, settings: Settings, ranks: Ranks, stop: StopRequest) -> None:
        """Everything that needs no weights, so that a mistake is found before they load."""
        self.ranks, self.stop = ranks, stop
        with ranks.together():
            self.job = job = prepare(settings, devices.describe(ranks.device))
            self.settings, self.options, self.output = job.settings, job.settings.options, job.settings.output
            job.corpus.announce()
            self._check_engine()
            self.questions = load_prompts(self.options, job.corpus) if self.options.sample_prompts else []
            self.rewards = ScoreCache(None)
            self.objective = make_objective(
                self.options, job.corpus, self._reward if self.options.reward_model else None
            )
            self.rate = learning_rate(self.settings, job.schedule.total)
            self.ref_blueprint = companions.reference_blueprint(job) if self.options.ref_model else None
            self.reward_blueprint = (
                companions.reward_blueprint(job, self.options.reward_model) if self.options.reward_model else None
            )
        # Devices may differ in memory, and ranks must agree on how a step is packed.
        agreed = ranks.gather((self.options.micro_batch_tokens, self.options.gradient_checkpointing))
        self.settings = self.settings.with_options(
            micro_batch_tokens=min(agreed)[0], gradient_checkpointing=min(agreed)[1]
        )
        self.job = replace(job, blueprint=replace(job.blueprint, settings=self.settings))
        self.options = self.settings.options

        loss = (
            plugins.from_file(self.options.loss, "--loss").digest if plugins.names_a_file(self.options.loss) else None
        )
        self.identity = resume.identity(self.settings, job.corpus, loss)
        self.start = None if self.options.measuring else resume.find(self.settings, ranks)
        self.state = self.start.state() if self.start else {}
        self.done: int = self.state.get("step", 0)
        self._recognise("model config", config_digest(job.blueprint.config))
        self.reference_seconds = 0.0

    def _check_engine(self) -> None:
        devices.check_precision(self.options.precision, self.ranks.device)
        configs.check(
            configs.deepspeed_config(self.settings, self.job.blueprint.shape, self.job.device.is_gpu),
            self.settings.deepspeed.file,
        )
        make_optimizer([torch.zeros(1, requires_grad=True)], self.settings)
        advice.before_loading(self.job)

    def _reward(self, example: Example) -> float:
        return float(self.rewards.values[example.digest][0])

    def _recognise(self, what: str, fingerprint: str) -> None:
        self.identity[what] = fingerprint
        if self.start:
            resume.check_same_run(self.state, self.identity, self.settings, self.start.path)

    # ---- before training

    def is_finished(self) -> bool:
        """Whether the folder's own run has all its steps. Its `final/` is made whole if a kill came in between."""
        if self.start is None:
            return self._is_finished_without_checkpoints()
        if self.done < self.job.schedule.total:
            return False
        if (
            self.start.path.resolve().parent != self.output.resolve()
            or checkpoints_in(self.output)[-1].step != self.done
        ):
            raise UserError(
                f"{self.start.path} already has all {self.job.schedule.total} steps. Raise --max_steps or --num_train_epochs."
            )
        if (name := self.state["options"]["model_name"]) != self.options.model_name:  # it may be the same model, moved
            with frozen(self.job.blueprint, self.ranks, self.objective.output) as built:
                self._recognise("model", built.fingerprint)
            console.notice(f"{self.options.model_name} has the same weights as {name}")
        console.say(
            f"This run is already finished: {self.start.path} is step {self.done}. To go on, raise --max_steps or --num_train_epochs."
        )
        self.ranks.on_first(lambda: self._finish(Checkpoint(self.output / f"step_{self.done}")))
        return True

    def _is_finished_without_checkpoints(self) -> bool:
        if self.options.measuring or self.options.override_checkpoints or not (self.output / folder.FINAL).exists():
            return False
        record = folder.read_run(self.output)
        if record.get("steps") != self.job.schedule.total or record["options"]["model_name"] != self.options.model_name:
            raise UserError(
                f"{self.output / folder.FINAL} exists, with no checkpoint to go on from. Choose another --output_dir, "
                "or pass --override_checkpoints, which moves it aside."
            )
        resume.check_same_run(record, self.identity, self.settings, self.output)
        console.say(f"This run is already finished. The model is in {self.output / folder.FINAL}")
        return True

    def _needed(self) -> list[Keys]:
        """The examples that the steps to come will visit. In a benchmark, those of the timed steps come last."""
        schedule, options = self.job.schedule, self.options
        if options.bench_start >= 0:
            timed = schedule.visited(options.bench_start)
            return [np.setdiff1d(schedule.visited(), timed), timed]
        return [
            np.concatenate([schedule.visited(self.done), self.job.corpus.held_out[: 0 if options.measuring else None]])
        ]

    def _cache(self, built: Built, name: str) -> ScoreCache:
        kept = None if self.options.measuring else self.output / folder.REFERENCE / f"{name}-{built.fingerprint}"
        cache = ScoreCache(kept)
        if len(set(self.ranks.gather(len(cache.values)))) > 1:
            raise UserError(
                f"the ranks see different files in {kept}: --output_dir must be on storage that all nodes share."
            )
        return cache

    def _reference_pass(self, built: Built) -> dict[int, np.ndarray]:
        cache = self._cache(built, "logps")
        for keys in self._needed():
            started = time.perf_counter()
            cache.fill(built.runner, companions.referenced(self.job, self.objective, keys), self.stop)
            self.reference_seconds = max(self.ranks.gather(time.perf_counter() - started))
        return cache.values

    def _reward_pass(self) -> None:
        assert self.reward_blueprint is not None
        with self.ranks.together():
            view, longest = companions.as_the_reward_model_reads(self.job, self.reward_blueprint)
        with frozen(replace(self.reward_blueprint, longest=longest), self.ranks, "rewards") as built:
            self._recognise("reward model", built.fingerprint)
            self.rewards = self._cache(built, "rewards")
            self.rewards.fill(built.runner, self.job.corpus.examples(np.concatenate(self._needed())), self.stop, view)

    def load(self) -> Built:
        """The model as training takes it up: with its reference scored from the starting weights, then the checkpoint."""
        reference = {}
        if self.reward_blueprint:
            self._reward_pass()
        if self.ref_blueprint:
            with frozen(self.ref_blueprint, self.ranks, "logps") as other:
                self._recognise("reference model", other.fingerprint)
                reference = self._reference_pass(other)
        built = build(self.job.blueprint, self.ranks, self.objective.output, trains=True)
        self._recognise("model", built.fingerprint)
        advice.announce(self.job, built.runner)
        self.stop.deferred = True
        if self.objective.has_reference:
            built.runner.reference = reference or self._reference_pass(built)
        if self.start:
            with shards.Reader(self.start.path) as reader:
                zero_state.restore(built.runner, reader, self.state["optimizer"])
            console.say(
                f"Resuming from {self.start.path}"
                + f", saved by {self.state['ranks']} ranks" * (self.state["ranks"] != self.ranks.count)
            )
        return built

    # ---- training

    def _record(self, built: Built) -> tuple[Path, dict[str, Any]]:
        """Write run.json. Beside a training run, a benchmark keeps its own records in a folder apart."""
        home, before = self.output, folder.read_run(self.output)
        if self.options.measuring:
            home = self.output / "bench" if folder.holds_training(self.output) else self.output
            with disk.replacing(home / folder.METRICS):
                pass
        else:
            resume.clear_the_way(self.settings, self.start)
        restarted = (
            before.get("identity") == self.identity
            and before["mode"] == "train"
            and not self.options.override_checkpoints
        )
        kept = (
            self.state
            if self.start and self.start.path.resolve().parent == home.resolve()
            else before
            if restarted
            else {}
        )
        shared = {
            "run_id": uuid.uuid4().hex[:12] if self.options.measuring else kept.get("run_id") or uuid.uuid4().hex[:12],
            "origin": resume.origin(self.settings) or self.state.get("origin"),
            "identity": self.identity,
            "options": self.options.model_dump(mode="json"),
        }
        record = {
            "format_version": folder.FORMAT_VERSION,
            "mode": "measure" if self.options.measuring else "train",
            **shared,
            "steps": self.job.schedule.total,
            "deepspeed": configs.deepspeed_config(self.settings, self.job.blueprint.shape, self.job.device.is_gpu),
            "model": {
                "parameters": self.job.blueprint.shape.parameters,
                "trainable": advice.trainable(built.runner),
                "path": str(built.runner.scorer.path),
            },
            "versions": {"zerotune": zerotune.__version__, "python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _LIBRARIES},
            "hardware": {
                "device": self.job.device.name,
                "memory_bytes": self.job.device.memory,
                "ranks": self.ranks.count,
            },
            "data": self.job.corpus.summary(),
        }
        disk.write_json(home / folder.RUN, record)
        return home, shared

    def _hooks(self, home: Path, run_id: str, extra: Sequence[Hook]) -> Hooks:
        options, ranks = self.options, self.ranks
        hooks: list[Hook] = []
        if ranks.is_first:
            hooks += [
                Progress(self.done, self.job.schedule.total),
                MetricsFile(home / folder.METRICS),
                SampleFiles(home / folder.SAMPLES),
                *extra,
            ]
            hooks += [wandb.WandB(options, home, run_id)] if wandb.is_wanted(options) else []
        if options.bench_start >= 0:
            rated = self.job.device.flops if options.precision != "fp32" else None
            ranks.gather(None)
            peak = rated or float(np.mean(ranks.gather(devices.matrix_rate(ranks.device, DTYPES[options.precision]))))
            window = _window(options.bench_start, options.bench_steps)
            hooks += [
                StepTimer(self.output / "bench.json", window, ranks.count, peak, bool(rated), self.reference_seconds)
            ] * ranks.is_first
        if options.profile_start >= 0:
            hooks.append(
                Profiler(self.output, _window(options.profile_start, options.profile_steps), ranks.index, ranks.device)
            )
        return Hooks(hooks)

    def _sampler(self, built: Built, hooks: Hooks) -> Callable[[int, int], None]:
        tokenizer, base = self.job.blueprint.tokenizer, self.output / folder.SAMPLES / "samples_epoch_0.csv"
        stops = stop_ids(built.runner.scorer.model, tokenizer, self.job.stop_token)

        def sample(step: int, epoch: int) -> None:
            if epoch == 0 and not self.options.override_base and self.ranks.on_first(base.exists):
                console.notice(f"{base} is kept as it is (--override_base generates it again)")
                return
            answers = generate(
                built.runner,
                tokenizer,
                [each.ids for each in self.questions],
                self.options.sample_max_new_tokens,
                stops,
            )
            hooks.after_samples(
                step, epoch, [(each.shown, answer) for each, answer in zip(self.questions, answers, strict=True)]
            )

        return sample

    def train(self, built: Built, extra_hooks: Sequence[Hook]) -> None:
        job, options, runner = self.job, self.options, built.runner
        home, shared = self.ranks.on_first(lambda: self._record(built))
        describe = functools.partial(
            save_description,
            model=runner.scorer.model,
            adapter=built.adapter,
            tokenizer=job.blueprint.tokenizer,
            stop_token=job.stop_token,
        )
        best = self.state.get("best") if options.keep_best else None
        saver = None if options.measuring else Saver(self.output, options, runner, describe, shared, best)
        with contextlib.closing(self._hooks(home, shared["run_id"], extra_hooks)) as hooks:
            sampler = self._sampler(built, hooks) if self.questions and not options.measuring else None
            Loop(
                options, runner, self.objective, job.corpus, job.schedule, self.rate, hooks, self.stop, saver, sampler
            ).run(self.done)
        release(built)
        if options.measuring:
            self.ranks.on_first(lambda: write_report([home], home / folder.REPORT))
        else:
            self.ranks.on_first(lambda: self._finish(Checkpoint(self.output / f"step_{job.schedule.total}")))

    def _finish(self, last: Checkpoint) -> None:
        final, state = self.output / folder.FINAL, last.state()
        with disk.writing(self.output):
            prune(self.output, state["options"]["keep_checkpoints"], state["best"])
        if exported_from(final) != state["id"]:
            if final.exists() and exported_from(final) is None:
                console.notice(
                    f"{final} was not written by zerotune, and is now {final.rename(disk.unused_name(self.output / 'other_final'))}"
                )
            export(last, final)
        if self.done < state["step"] or not (self.output / folder.REPORT).exists():
            write_report([self.output], self.output / folder.REPORT)
        losses = [line["eval_loss"] for line in folder.read_metrics(self.output) if line.get("eval_loss") is not None]
        if len(losses) > 1:
            console.say(f"Held-out loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
        if state["best"]:
            console.say(
                f"The best checkpoint is {self.output}/step_{state['best']['step']}, with held-out loss {state['best']['eval_loss']:.4f}"
            )
        console.say(
            f"The {'adapter' if self.options.adapted else 'model'} is in {final}, and a report in {self.output / folder.REPORT}"
        )


def train(settings: Settings, stop: StopRequest, hooks: Sequence[Hook] = ()) -> None:
    ranks = join()
    with ranks.explaining_failures(), contextlib.ExitStack() as stack:
        claim = (
            folder.ensure_writable
            if settings.options.measuring
            else lambda path: stack.enter_context(folder.locked(path))
        )
        ranks.on_first(lambda: claim(settings.output))
        run = Run(settings, ranks, stop)
        if not run.is_finished():
            with advice.on_out_of_memory(run.job):
                run.train(run.load(), hooks)
