"""A training run from start to end: the parts, wired together in order."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zerotune import console, disk, ownership, plugins
from zerotune.checkpoint import folder, resume, shards, zero_state
from zerotune.checkpoint.examples import Examples, continue_on_changed_data
from zerotune.checkpoint.export import export, is_export_of
from zerotune.checkpoint.rescue import Rescue
from zerotune.checkpoint.retention import Retention
from zerotune.checkpoint.saver import Position, Saver
from zerotune.checkpoint.stored import DESCRIPTION, EXAMPLES, Checkpoint, checkpoints_in
from zerotune.data.order import Keys
from zerotune.data.prompts import load_prompts
from zerotune.data.sources import Source
from zerotune.engine.build import Built, frozen, release
from zerotune.engine.loop import Loop
from zerotune.engine.optimizer import learning_rate
from zerotune.engine.ranks import Ranks, join
from zerotune.engine.stop import StopRequest
from zerotune.errors import UserError
from zerotune.hooks.base import Hook, Hooks
from zerotune.model.description import description_files
from zerotune.model.load import config_digest
from zerotune.options import Settings
from zerotune.report.page import write_report
from zerotune.run import advice, continuation, observers, room
from zerotune.run.fitting import what_would_fit
from zerotune.run.job import prepare_on_ranks
from zerotune.run.record import open_records
from zerotune.run.scoring import Scoring


class Run:
    def __init__(self, settings: Settings, ranks: Ranks, stop: StopRequest) -> None:
        """Everything that needs no weights, so that a mistake is found before they load."""
        self.ranks, self.stop = ranks, stop
        self.start = start = None if settings.options.measuring else resume.find(settings, ranks)
        self.state = start.state() if start else {}
        self.done: int = self.state.get("step", 0)
        self.history = start.metrics() if start else b""
        settings = settings.with_options(**ranks.on_first(lambda: continuation.recorded_choices(settings, start)))
        self.pinned = ranks.on_first(lambda: continuation.pinned_eval_rows(settings.options, start)) if start else None
        self.job = job = prepare_on_ranks(settings, ranks, self.pinned)
        self.options, self.output = options, output = job.settings.options, job.settings.output
        with ranks.together():
            prompts = options.sample_prompts and Source.parse(options.sample_prompts).location
            inputs = [*(piece.store.name for piece in job.corpus.pool.pieces), prompts, options.deepspeed_config]
            folder.refuse_to_overwrite(inputs, output, options.measuring)
            job.corpus.announce()
            advice.before_loading(job)
            advice.about_device_memory(job, what_would_fit(job))
            self.questions = load_prompts(options, job.corpus) if options.sample_prompts else []
            self.rate = learning_rate(job.settings, job.schedule.total)
            self.scoring = Scoring(job, ranks, stop, None if options.measuring else output / ownership.REFERENCE)

        loss = plugins.from_file(options.loss, "--loss").digest if plugins.names_a_file(options.loss) else None
        self.identity = resume.identity(job.settings, job.corpus, loss)
        self._recognise("model config", config_digest(job.blueprint.config))
        if start:
            before = Examples.read(start)
            if self.state["identity"][resume.TRAINING_DATA] != self.identity[resume.TRAINING_DATA]:
                continue_on_changed_data(before, self.state, job.corpus, job.schedule, options)
            elif before:
                job.schedule.rearranged = before.rearranged

    def _recognise(self, what: str, fingerprint: str) -> None:
        self.identity[what] = fingerprint
        if self.start:
            resume.check_same_run(self.state, self.identity, self.job.settings, self.start.path)

    def is_finished(self) -> bool:
        """Whether the folder's own run has all its steps. Its `final/` is made whole if a kill came in between."""
        job, longer = self.job, "raise --max_steps or --num_train_epochs"
        if self.start is None:
            return resume.is_finished_without_checkpoints(job.settings, self.identity, job.schedule.total)
        if self.done < job.schedule.total:
            return False
        if not self.start.is_in(self.output) or (
            self.options.resume_from and checkpoints_in(self.output)[-1].step > self.done
        ):
            raise UserError(
                f"{self.start.path} already has all {job.schedule.total} steps. To go on from it, {longer}."
            )
        if self.done == job.schedule.total and not self.state["observed"]:
            return False  # It was interrupted in its last evaluation or sampling.
        if any(self.state["options"][name] != getattr(self.options, name) for name in resume.NAMES_THE_MODEL):
            with frozen(job.blueprint, self.ranks, self.scoring.objective.output) as built:  # it may be the same, moved
                self._recognise("model", built.fingerprint)
        console.say(f"This run is already finished: {self.start.path} is step {self.done}. To go on, {longer}.")
        self.ranks.on_first(functools.partial(self._finish, self.start))
        return True

    def _to_be_visited(self) -> list[Keys]:
        """In a benchmark, the examples of the timed steps are a group of their own, and the last."""
        schedule, options = self.job.schedule, self.options
        if options.bench_start >= 0:
            timed = schedule.visited(options.bench_start)
            return [np.setdiff1d(schedule.visited(), timed), timed]
        visited = schedule.visited(self.done)
        return [visited if options.measuring else np.concatenate([visited, self.job.corpus.held_out])]

    def load(self) -> Built:
        """The starting weights first, which are the reference, and then the checkpoint over them."""

        def on_loaded(what: str, built: Built) -> None:
            # Random weights differ with the device, which matters only where the checkpoint does not replace them.
            options = self.options
            if what != "model" or not options.random_init or options.adapted or options.has_reference:
                self._recognise(what, built.fingerprint)
            self.stop.deferred = True
            if what == "model":
                advice.announce(self.job, built.runner)

        built = self.scoring.load(self._to_be_visited(), trains=True, on_loaded=on_loaded)
        if self.start:
            with shards.Reader(self.start.path) as reader:
                zero_state.restore(built.runner, reader, self.state["optimizer"])
            before = self.state["ranks"]
            moved = "" if before == self.ranks.count else f", saved on a rank count of {before}"
            console.say(f"Resuming from {self.start.path}{moved}")
            if self.state["options"].get("save_only_model"):
                console.notice(f"{self.start.path} was saved with --save_only_model: {advice.WITHOUT_OPTIMIZER_STATE}")
        return built

    def _saver(self, built: Built, lineage: dict[str, Any], ranks: Ranks) -> Saver:
        job, options, model = self.job, self.options, built.runner.scorer.model
        files = {}
        with ranks.together():
            if ranks.is_first:
                description = description_files(model, built.adapter, job.blueprint.tokenizer, job.stop_token)
                files = {f"{DESCRIPTION}/{name}": content for name, content in description.items()}
                files[EXAMPLES] = Examples.of(job.corpus, job.schedule, self.pinned).as_file()
        is_in_folder, eval_set = (
            bool(self.start and self.start.is_in(self.output)),
            job.corpus.digest(job.corpus.held_out),
        )
        retention = ranks.on_first(
            lambda: Retention.resumed(self.state, self.output, options, eval_set) if is_in_folder else Retention()
        )
        return Saver(
            folder=self.output,
            options=options,
            live=zero_state.LiveState(built.runner, not options.adapted, not options.save_only_model),
            ranks=ranks,
            run=lineage | {"base_digest": built.base_digest},
            files=files,
            eval_set=eval_set,
            position=Position(self.done, self.state.get("epoch", 0.0), self.state.get("observed", False)),
            saved_step=self.done if is_in_folder else 0,
            history=bytearray(self.history),
            retention=retention,
        )

    def _loop(self, built: Built, home: Path, lineage: dict[str, Any], own_hooks: Sequence[Hook]) -> None:
        job, options, runner, ranks = self.job, self.options, built.runner, self.ranks
        measuring = observers.measuring_hooks(job, ranks, self.scoring.reference_seconds)
        logging = (
            [*observers.logging_hooks(job, home, self.done, lineage["run_id"]), *own_hooks] if ranks.is_first else []
        )
        ranks.gather(None)  # starting W&B takes the first rank a while, which is no part of the first step's time
        with contextlib.ExitStack() as stack:
            hooks, saver = stack.enter_context(contextlib.closing(Hooks([*logging, *measuring]))), None
            if not options.measuring:
                writers, watchers = (stack.enter_context(ranks.for_a_thread()) for _ in range(2))
                saver = stack.enter_context(contextlib.closing(self._saver(built, lineage, writers)))
                stack.enter_context(Rescue(saver, watchers, self.stop, hooks, job.schedule.total))
            sample = observers.sampler(job, runner, self.questions, hooks) if self.questions and saver else None
            objective = self.scoring.objective
            loop = Loop(
                options, runner, objective, job.corpus, job.schedule, self.rate, hooks, self.stop, saver, sample
            )
            loop.run(after=self.done, observed=self.state.get("observed", False))

    def train(self, built: Built, own_hooks: Sequence[Hook]) -> None:
        job, options, ranks = self.job, self.options, self.ranks
        home, lineage = ranks.on_first(lambda: open_records(job, built.runner, self.start, self.identity))
        self._loop(built, home, lineage, own_hooks)
        release(built)
        if options.measuring:
            ranks.on_first(lambda: write_report([home], home / ownership.REPORT))
        else:
            ranks.on_first(lambda: self._finish(Checkpoint(self.output / f"step_{job.schedule.total}")))

    def _finish(self, last: Checkpoint) -> None:
        final, report, state = self.output / ownership.FINAL, self.output / ownership.REPORT, last.state()
        with disk.writing(self.output):
            Retention.of(state).prune(self.output, state["options"]["keep_checkpoints"])
        if disk.is_occupied(final) and not ownership.read_origin(final) and not final.is_mount():
            ownership.move_aside(final)  # A mount point cannot be renamed, so the export moves its files out.
        if is_new := not is_export_of(final, last):
            export(last, final)
        if folder.read_run(self.output) and (is_new or not report.exists()):
            write_report([self.output], report)
        losses = [line["eval_loss"] for line in folder.read_metrics(self.output) if line.get("eval_loss") is not None]
        if len(losses) > 1:
            console.say(f"Held-out loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
        if self.options.keep_best and (best := state["best"]):
            console.say(
                f"The best checkpoint is {self.output}/step_{best['step']}, with held-out loss {best['eval_loss']:.4f}"
            )
        console.say(f"The {'adapter' if self.options.adapted else 'model'} is in {final}, and a report in {report}")


def train(settings: Settings, stop: StopRequest, hooks: Sequence[Hook] = ()) -> None:
    ranks = join()
    with ranks.explaining_failures(), contextlib.ExitStack() as stack:
        if settings.options.measuring:
            ranks.on_first(lambda: folder.ensure_writable(settings.output))
        else:
            ranks.on_first(lambda: stack.enter_context(folder.locked(settings.output)))
        run = Run(settings, ranks, stop)
        if not run.is_finished():
            ranks.on_first(lambda: room.check_disk(run.job, run.done))
            with advice.on_out_of_memory(run.job):
                run.train(run.load(), hooks)
