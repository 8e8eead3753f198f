"""A training run from start to end. This file wires the parts together, in order."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from zerotune import console, ownership
from zerotune.checkpoint import folder, identity, live_state, resume, shards
from zerotune.checkpoint.carried import Carried, take_from_source
from zerotune.checkpoint.commit import check_storage
from zerotune.checkpoint.examples import ExampleList, continue_on_changed_data
from zerotune.checkpoint.rescue import Rescue
from zerotune.checkpoint.retention import Retention
from zerotune.checkpoint.saver import Position, Saver
from zerotune.checkpoint.stored import DESCRIPTION, EXAMPLES, Checkpoint, checkpoints_in
from zerotune.data.order import Keys
from zerotune.data.prompts import load_prompts
from zerotune.data.read.sources import DataSource
from zerotune.distributed import patches
from zerotune.distributed.heartbeat import Heartbeat
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.startup import join
from zerotune.distributed.stop import StopRequest
from zerotune.engine.build import LoadedModel, frozen
from zerotune.engine.optimizer import lr_schedule
from zerotune.errors import UserError
from zerotune.formats import KernelChoice, Lineage
from zerotune.hooks.base import Hook, Hooks
from zerotune.inference.frozen import RunModels
from zerotune.model.description import description_files
from zerotune.model.loading.fingerprint import config_digest
from zerotune.model.loading.load import DTYPES
from zerotune.plan import advice, room
from zerotune.plan.fitting import what_would_fit
from zerotune.plan.job import prepare_on_ranks
from zerotune.report.page import write_report
from zerotune.settings import Settings
from zerotune.training import continuation, finishing, observers
from zerotune.training.loop import Loop
from zerotune.training.record import open_records
from zerotune.training.step import Trainer


class Run:
    """One start of a run, on one rank. All ranks make the same calls."""

    def __init__(self, settings: Settings, ranks: Ranks, stop: StopRequest) -> None:
        """Do everything that needs no weights, so that a mistake is found before they load."""
        self.ranks, self.stop, self.output = ranks, stop, settings.output
        self.is_benchmark = settings.benchmarking.is_on
        self.start = start = None if self.is_benchmark else resume.find(settings, ranks)
        self.state = state = start.state() if start else None
        self.position = Position(state["step"], state["epoch"], state["observed"]) if state else Position(0, 0.0, False)
        self.kernel_choices: dict[str, KernelChoice] = {}
        self.history = start.metrics() if start else b""
        self.carried = Carried()

        settings = replace(settings, commits=ranks.on_first(lambda: continuation.hub_commits(settings, start)))
        settings = settings.with_options(**ranks.on_first(lambda: continuation.recorded_choices(settings, start)))
        self.pinned = ranks.on_first(lambda: continuation.pinned_eval_rows(settings, start)) if start else None
        job = prepare_on_ranks(settings, ranks, self.pinned)
        self.job = job = continuation.with_recorded_setup(job, start) if start else job
        prompts = settings.samples.sample_prompts
        with ranks.together():
            inputs = [*(part.store.name for part in job.corpus.pool.parts), settings.deepspeed.file]
            inputs += [
                DataSource.parse(name).location for name in (*settings.data.dataset_name, *settings.data.eval_dataset)
            ]
            folder.refuse_to_overwrite(
                [*inputs, prompts and DataSource.parse(prompts).location], self.output, self.is_benchmark
            )
            job.corpus.announce(job.objective.name)
            advice.before_loading(job)
            advice.about_device_memory(job, what_would_fit(job))
            self.prompts = load_prompts(prompts, job.corpus) if prompts else []
            self.lr_schedule = lr_schedule(
                job.settings.optimizer_spec, job.order.total, settings.general.follow_trainer
            )
            cache = None if self.is_benchmark else self.output / ownership.REFERENCE
            self.models = RunModels(job.objective, job.setup, job.corpus, ranks, stop, cache)

        self.identity = identity.run_identity(job.recorded_options, settings.deepspeed, job.objective, job.corpus)
        self._check_identity("model config", config_digest(job.setup.config))
        if start and state:
            identity.mention_changed_code(state, self.identity)
            before = ExampleList.read(start)
            if state["identity"][identity.TRAINING_DATA] != self.identity[identity.TRAINING_DATA]:
                with ranks.together():
                    continue_on_changed_data(before, state, job.corpus, job.order)
            elif before:
                job.order.rearranged = before.rearranged

    def _check_identity(self, what: str, fingerprint: str) -> None:
        """Add a fingerprint to the run's identity, and compare the identity with the checkpoint's."""
        self.identity[what] = fingerprint
        if self.start and self.state:
            identity.check_same_run(self.state, self.identity, self.job.recorded_options, self.start.path)

    def is_finished(self) -> bool:
        """Whether the run in the folder already has all its steps.

        If it was killed before its export, that is done now.
        """
        job, start, done, advice = self.job, self.start, self.position.step, "raise --max_steps or --num_train_epochs"
        if start is None or self.state is None:
            if is_finished := finishing.is_finished_without_checkpoints(job, self.identity):
                finishing.upload_result(job, self.ranks, self.stop)
            return is_finished
        retention = Retention.of(self.state).on_eval_set(identity.eval_identity(job.corpus, self.identity))
        has_stopped = start.is_in(self.output) and retention.has_run_out_of(
            job.settings.general.early_stopping_patience
        )
        if done < job.order.total and not has_stopped:
            return False
        advice = "raise --early_stopping_patience" if done < job.order.total else advice
        is_rewound = (
            job.settings.saving.resume_from and start.is_in(self.output) and checkpoints_in(self.output)[-1].step > done
        )
        if is_rewound or not start.is_in(self.output):
            raise UserError(f"{start.path} already has all {job.order.total} steps. To train further, {advice}.")
        if done == job.order.total and not self.position.is_evaluated:
            return False  # It was interrupted in its last evaluation or sampling.
        if finishing.names_another_model(self.state, job):  # It may be the same model in another place.
            with frozen(job.setup, self.ranks, job.objective.needs.outputs) as loaded:
                self._check_identity("model", loaded.fingerprint)
        console.say(f"This run is already finished: {start.path} is step {done}. To train further, {advice}.")
        self.ranks.on_first(lambda: finishing.finish(start, job))
        finishing.upload_result(job, self.ranks, self.stop)
        return True

    def _examples_to_visit(self) -> list[Keys]:
        """In a benchmark, the examples of the timed steps are a group of their own, which comes last."""
        order, skipped = self.job.order, self.job.settings.benchmarking.bench_start
        if skipped >= 0:
            timed = order.visited(skipped)
            return [np.setdiff1d(order.visited(), timed), timed]
        visited = order.visited(self.position.step)
        return [visited if self.is_benchmark else np.concatenate([visited, self.job.corpus.eval])]

    def _on_loaded(self, role: str, loaded: LoadedModel) -> None:
        spec = self.job.setup.spec
        # Random weights depend on the device, which matters only if the checkpoint does not replace all of them.
        if role != "model" or not spec.random_init or spec.uses_lora or self.job.objective.needs.reference:
            self._check_identity(role, loaded.fingerprint)
        self.stop.deferred = True
        self.kernel_choices |= loaded.kernel_choices
        if role == "model":
            advice.announce(self.job, loaded)

    def load(self) -> LoadedModel:
        """Load the starting weights, which are the reference, and then the checkpoint over them."""
        optimizer = self.job.settings.optimizer_spec
        loaded = self.models.load(self._examples_to_visit(), self._on_loaded, optimizer, not self.is_benchmark)
        if not self.is_benchmark:
            self.carried = take_from_source(self.job.setup, loaded, self.ranks)
        if self.start and self.state:
            with shards.Reader(self.start.path) as reader:
                live_state.restore(loaded.runner, reader, self.state["optimizer"])
            before = self.state["ranks"]
            moved = "" if before == self.ranks.count else f", saved on a rank count of {before}"
            console.say(f"Resuming from {self.start.path}{moved}")
            if self.state["options"].get("save_only_model"):
                console.notice(f"{self.start.path} was saved with --save_only_model: {advice.WITHOUT_OPTIMIZER_STATE}")
        return loaded

    def _make_saver(self, loaded: LoadedModel, lineage: Lineage, ranks: Ranks, heartbeat: Heartbeat) -> Saver:
        job, saving, files = self.job, self.job.settings.saving, {}
        spec, dtype = job.setup.spec, DTYPES[job.setup.execution.precision]
        carried = self.carried
        with ranks.together():
            if ranks.is_first:
                model, tokenizer = loaded.runner.model.model, job.setup.tokenizer
                adapter = loaded.adapter.config if loaded.adapter else None
                description = description_files(model, spec, adapter, tokenizer, job.corpus, job.setup.teacher_stops)
                files = {f"{DESCRIPTION}/{name}": content for name, content in description.items()} | carried.files
                files[EXAMPLES] = ExampleList.of(job.corpus, job.order, self.pinned).as_file()
        own_state = self.state if self.start and self.start.is_in(self.output) else None
        eval_set = identity.eval_identity(job.corpus, self.identity)
        retention = ranks.on_first(
            lambda: (
                Retention.resumed(own_state, self.output, job.recorded_options, eval_set) if own_state else Retention()
            )
        )
        return Saver(
            folder=self.output,
            options=saving,
            dtype=dtype,
            live=live_state.LiveState(loaded.runner, not spec.uses_lora, not saving.save_only_model, carried),
            ranks=ranks,
            lineage=lineage,
            base_digest=loaded.base_digest,
            files=files,
            eval_set=eval_set,
            position=self.position,
            saved_step=own_state["step"] if own_state else 0,
            history=bytearray(self.history),
            retention=retention,
            on_progress=heartbeat.note_write,
        )

    def _run_loop(
        self, loaded: LoadedModel, log_folder: Path, lineage: Lineage, own_hooks: Sequence[Hook], heartbeat: Heartbeat
    ) -> int:
        job, general, runner, ranks = self.job, self.job.settings.general, loaded.runner, self.ranks
        benchmarking = observers.benchmarking_hooks(job, ranks, self.models.reference_seconds, loaded.kernels)
        logging = []
        if ranks.is_first:
            logging = [*observers.logging_hooks(job, log_folder, self.position.step, lineage), *own_hooks]
        ranks.barrier()  # Starting W&B takes the first rank a while, which must not count towards the first step.
        with contextlib.ExitStack() as stack:
            hooks, saver = stack.enter_context(contextlib.closing(Hooks([*logging, *benchmarking]))), None
            if not self.is_benchmark:
                writers, watchers = (stack.enter_context(ranks.for_a_thread()) for _ in range(2))
                saver = stack.enter_context(contextlib.closing(self._make_saver(loaded, lineage, writers, heartbeat)))
                stack.enter_context(Rescue(saver, watchers, self.stop, heartbeat, hooks, job.order.total))
            stack.enter_context(heartbeat.expecting_progress())
            sampler = observers.sampler(job, runner, self.prompts, hooks) if self.prompts and saver else None
            trainer = Trainer(runner, job.objective, self.models, general.seed)
            loop = Loop(trainer, job.corpus, job.order, self.lr_schedule, general, hooks, self.stop, saver, sampler)
            return loop.run(self.position.step, self.position.is_evaluated)

    def train(self, loaded: LoadedModel, own_hooks: Sequence[Hook], heartbeat: Heartbeat) -> None:
        """Run the remaining steps, and then write the export and the report."""
        job, ranks = self.job, self.ranks
        log_folder, lineage = ranks.on_first(
            lambda: open_records(job, loaded, self.start, self.identity, self.kernel_choices)
        )
        last_step = self._run_loop(loaded, log_folder, lineage, own_hooks, heartbeat)
        self.models.release()
        if self.is_benchmark:
            ranks.on_first(lambda: write_report([log_folder], log_folder / ownership.REPORT))
        else:
            ranks.on_first(lambda: finishing.finish(Checkpoint(self.output / f"step_{last_step}"), job))
            finishing.upload_result(job, ranks, self.stop)


def train(settings: Settings, stop: StopRequest, hooks: Sequence[Hook] = ()) -> None:
    """Start, resume or recognise as finished the run that the settings describe. Every rank calls this."""
    with patches.undone_on_exit(), (ranks := join()).explaining_failures(), contextlib.ExitStack() as stack:
        if settings.benchmarking.is_on:
            ranks.on_first(lambda: folder.ensure_writable(settings.output))
        else:
            ranks.on_first(lambda: stack.enter_context(folder.locked(settings.output)))
        heartbeat = stack.enter_context(Heartbeat(ranks, settings.saving.hang_minutes).beating())
        run = Run(settings, ranks, stop)
        if not run.is_finished():
            if not run.is_benchmark:
                check_storage(settings.output, ranks)
            ranks.on_first(lambda: room.check_disk(run.job, run.position.step))
            with advice.on_out_of_memory(run.job):
                run.train(run.load(), hooks, heartbeat)
