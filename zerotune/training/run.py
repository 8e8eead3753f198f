"""A training run from start to end. This file wires the parts together, in order."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from zerotune import console, ownership
from zerotune.checkpoint import folder, identity, live_state, token_rows
from zerotune.checkpoint.carried import Carried, take_from_source
from zerotune.checkpoint.commit import check_storage
from zerotune.checkpoint.examples import ExampleList, continue_on_changed_data, mention_changed_eval_set
from zerotune.checkpoint.rescue import Rescue
from zerotune.checkpoint.retention import Retention
from zerotune.checkpoint.saver import Position, Saver
from zerotune.checkpoint.stored import CARRIED_OVER, DESCRIPTION, EXAMPLES, STREAM, Checkpoint, checkpoints_in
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
from zerotune.hooks.control import Control, HookDesk
from zerotune.hooks.trainer_state import StateKeeper, state_at
from zerotune.inference.frozen import RunModels
from zerotune.model.description import description_files
from zerotune.model.loading.fingerprint import config_digest
from zerotune.model.loading.load import DTYPES
from zerotune.planning import advice, room
from zerotune.planning.fitting import what_would_fit
from zerotune.planning.job import Job
from zerotune.report.page import write_report
from zerotune.settings import Requested, conflicts
from zerotune.training import finishing, observers, streaming
from zerotune.training.late_tokens import LateTokens, NeedsMoreRows, OwnHooks
from zerotune.training.loop import Loop
from zerotune.training.record import open_records, record_intent
from zerotune.training.resolve import resolve_on_ranks
from zerotune.training.start import Finished, New, Resume, Start, find_start, with_recorded_options
from zerotune.training.step import Trainer


def train(requested: Requested, stop: StopRequest, hooks: Sequence[Hook] = ()) -> None:
    """Start, resume or recognise as finished the run that the request describes. Every rank calls this."""
    rows: tuple[int, ...] = ()
    with OwnHooks(hooks) as own_hooks:
        while True:
            try:
                return _start(requested, stop, own_hooks, rows)
            except NeedsMoreRows as needed:
                rows = needed.rows
                if needed.has_saved:  # The folder's checkpoints are now this run's own.
                    requested = requested.changed(override_checkpoints=None)


def _start(requested: Requested, stop: StopRequest, hooks: OwnHooks, rows: tuple[int, ...]) -> None:
    """One start of the run. `rows` are those of a `NeedsMoreRows` that has ended the previous start."""
    asked = requested.settings()
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.undone_on_exit())
        ranks = join()
        stack.enter_context(ranks.explaining_failures())
        if asked.benchmarking.is_on:
            ranks.on_first(lambda: folder.ensure_writable(asked.output))
        else:
            ranks.on_first(lambda: stack.enter_context(folder.locked(asked.output)))

        start = find_start(requested, ranks)
        without_repeated_notices = console.collecting_notices() if rows else contextlib.nullcontext()
        with without_repeated_notices:
            with ranks.together():
                requested = with_recorded_options(requested, start)
                conflicts.check_has_an_end(requested.settings())
            heartbeat = stack.enter_context(Heartbeat(ranks, requested.settings().saving.hang_minutes).beating())
            run = Run(resolve_on_ranks(requested, ranks, start.past), start, ranks, stop, rows)
        if run.is_finished():
            finishing.upload_result(run.job, ranks, stop)
            return
        if isinstance(start, Resume):
            identity.mention_changed_code(start.state, run.identity)
        if not run.is_benchmark:
            check_storage(asked.output, ranks)
        ranks.on_first(lambda: room.check_disk(run.job, run.position.step))
        if run.stream:
            stack.enter_context(contextlib.closing(run.stream))
            checkpoint = start.checkpoint if isinstance(start, Resume) else None
            streaming.open_stream(run.stream, run.job, run.models.others, checkpoint)
        if isinstance(start, New) and not run.is_benchmark:
            ranks.on_first(lambda: record_intent(run.job, start, run.identity))
        with advice.on_out_of_memory(run.job), run.freeing_after_errors():
            run.train(run.load(), hooks, heartbeat)


def _input_files(job: Job) -> list[str]:
    """The names of all that the run reads, apart from its models."""
    settings = job.settings
    sources = [*settings.data.dataset_name, *settings.data.eval_dataset]
    if settings.samples.sample_prompts:
        sources.append(settings.samples.sample_prompts)
    files = [part.store.name for part in job.corpus.pool.parts]
    return [*files, settings.deepspeed.file, *(DataSource.parse(source).location for source in sources)]


class Run:
    """One start of a run, on one rank. All ranks make the same calls."""

    def __init__(self, job: Job, start: Start, ranks: Ranks, stop: StopRequest, rows: tuple[int, ...] = ()) -> None:
        """Do everything that needs no weights, so that a mistake is found before they load."""
        settings = job.settings
        self.adds_rows = bool(rows)
        if rows:
            job = replace(job, setup=replace(job.setup, spec=replace(job.setup.spec, recorded_rows=rows)))
        self.job = job
        self.start = start
        self.ranks = ranks
        self.stop = stop
        self.output = settings.output
        self.is_benchmark = settings.benchmarking.is_on
        self.position = Position(0, 0.0, is_evaluated=False)
        self.history = b""
        self.kernel_choices: dict[str, KernelChoice] = {}
        self.carried = Carried()
        self.starting_answers: list[str] | None = None
        self.stream = streaming.new_stream(job, ranks)
        self.late_tokens: LateTokens | None = None

        with ranks.together():
            folder.refuse_to_overwrite(_input_files(job), self.output, self.is_benchmark)
            job.corpus.announce(job.objective.name)
            job.corpus.served_template.announce(is_new_run=isinstance(start, New))
            advice.before_loading(job)
            # A run that has a checkpoint has shown that it can train, and a benchmark is there to find out.
            if isinstance(start, New) and not self.is_benchmark and settings.speed.check_memory:
                advice.refuse_if_too_large(job)
            advice.about_device_memory(job, what_would_fit(job))
            prompts = settings.samples.sample_prompts
            self.prompts = load_prompts(prompts, job.corpus) if prompts else []
            self.lr_schedule = lr_schedule(settings.optimizer_spec, job.order.total, settings.general.follow_trainer)
            cache = None if self.is_benchmark else self.output / ownership.REFERENCE
            self.models = RunModels(
                job.objective, job.setup, job.corpus, job.order, ranks, stop, cache, self.output, stream=self.stream
            )

        self.identity = identity.run_identity(settings, job.objective, job.corpus)
        self._check_identity("model config", config_digest(job.setup.config))
        if isinstance(start, Resume):
            self._take_up(start)

    def _check_identity(self, what: str, fingerprint: str) -> None:
        """Add a fingerprint to the run's identity, and compare the identity with the checkpoint's."""
        self.identity[what] = fingerprint
        if isinstance(self.start, Resume):
            identity.check_same_run(self.start.state, self.identity, self.job.settings, self.start.checkpoint.path)

    def _take_up(self, start: Resume) -> None:
        """Continue at the checkpoint's step, with its metrics and its order of examples."""
        state = start.state
        examples = start.past.examples
        self.position = Position(state["step"], state["epoch"], state["observed"])
        self.history = start.checkpoint.metrics()
        if CARRIED_OVER in start.checkpoint.files():
            self.job.objective.take_over((start.checkpoint.path / CARRIED_OVER).read_bytes())
        has_changed = state["identity"][identity.TRAINING_DATA] != self.job.corpus.identity
        # A pinned list also has the rows that an earlier change has removed.
        if examples and (has_changed or not examples.is_pinned):
            mention_changed_eval_set(examples, self.job.corpus)
        if self.stream:  # It has a position of its own, and notices changes there.
            return
        if has_changed:
            with self.ranks.together():
                continue_on_changed_data(examples, state, self.job.corpus, self.job.order)
        elif examples:
            self.job.order.rearranged = examples.rearranged

    def is_finished(self) -> bool:
        """Whether the run in the folder already has all its steps. If it has no export yet, that is made now."""
        match self.start:
            case New():
                return False
            case Finished(record):
                finishing.check_result(record, self.job, self.identity)
                return True
            case Resume():
                return self._finish_if_done(self.start)

    def _finish_if_done(self, start: Resume) -> bool:
        job = self.job
        checkpoint = start.checkpoint
        done = self.position.step
        is_own = checkpoint.is_in(self.output)
        retention = Retention.of(start.state).on_eval_set(identity.eval_identity(job.corpus, self.identity))
        if done >= job.order.total:
            way_on = "raise --max_steps or --num_train_epochs"
        elif is_own and retention.has_run_out_of(job.settings.general.early_stopping_patience):
            way_on = "raise --early_stopping_patience"
        else:
            return False

        is_rewound = job.settings.saving.resume_from and is_own and checkpoints_in(self.output)[-1].step > done
        if is_rewound or not is_own:
            raise UserError(f"{checkpoint.path} is already where this run ends. To train further, {way_on}.")
        if done == job.order.total and not self.position.is_evaluated:
            return False  # It was interrupted in its last evaluation or sampling.
        if finishing.names_another_model(start.state, job):  # It may be the same model in another place.
            with frozen(job.setup, self.ranks, job.objective.needs.outputs) as loaded:
                self._check_identity("model", loaded.fingerprint)
        console.say(f"This run is already finished: {checkpoint.path} is step {done}. To train further, {way_on}.")
        self.ranks.on_first(lambda: finishing.finish(checkpoint, job))
        return True

    def _examples_to_visit(self) -> list[Keys]:
        """In a benchmark, the examples of the timed steps are a group of their own, which comes last."""
        if self.stream:  # Its steps compute their own.
            return [] if self.is_benchmark else [self.job.corpus.eval]
        order = self.job.order
        skipped = self.job.settings.benchmarking.bench_start
        if skipped >= 0:
            timed = order.visited(skipped)
            return [np.setdiff1d(order.visited(), timed), timed]
        visited = order.visited(self.position.step)
        if self.is_benchmark:
            return [visited]
        return [np.concatenate([visited, self.job.corpus.eval])]

    def _on_loaded(self, role: str, loaded: LoadedModel) -> None:
        spec = self.job.setup.spec
        if role == "model" and self.adds_rows:  # The previous start has checked it, and the new rows change it.
            self.identity[role] = loaded.fingerprint
        # Random weights depend on the device, which matters only if the checkpoint does not replace all of them.
        elif role != "model" or not spec.random_init or spec.uses_lora or self.job.objective.needs.reference:
            self._check_identity(role, loaded.fingerprint)
        self.stop.deferred = True
        self.kernel_choices |= loaded.kernel_choices
        if role == "model":
            advice.announce(self.job, loaded)

    def _restore(self, loaded: LoadedModel, start: Resume) -> None:
        path = start.checkpoint.path
        with token_rows.open_for(start.checkpoint, loaded.adapter) as reader:
            live_state.restore(loaded.runner, reader, start.state["optimizer"])
        message = f"Resuming from {path}"
        if start.state["ranks"] != self.ranks.count:
            message += f", saved on a rank count of {start.state['ranks']}"
        console.say(message)
        if start.state["options"]["save_only_model"]:
            console.notice(f"{path} was saved with --save_only_model: {advice.WITHOUT_OPTIMIZER_STATE}")

    @contextlib.contextmanager
    def freeing_after_errors(self) -> Iterator[None]:
        """A program that has called the API lives on. If only this rank has failed, freeing might wait for others."""
        try:
            yield
        except BaseException as error:
            is_everywhere = self.ranks.count == 1 or getattr(error, "on_all_ranks", False)
            if isinstance(error, NeedsMoreRows) or (is_everywhere and not self.stop.may_exit):
                with contextlib.suppress(Exception):  # The models may be half loaded, or in the middle of a pass.
                    self.models.release()
            raise

    def load(self) -> LoadedModel:
        """Load the starting weights, which are the reference, and then the checkpoint over them."""
        optimizer = self.job.settings.optimizer_spec
        loaded = self.models.load(self._examples_to_visit(), self._on_loaded, optimizer, not self.is_benchmark)
        if not self.is_benchmark:
            self.carried = take_from_source(self.job.setup, loaded, self.ranks)
        if isinstance(self.start, Resume):
            self._restore(loaded, self.start)
        if self.stream and loaded.adapter and not self.is_benchmark and not self.job.setup.spec.random_init:
            self.late_tokens = LateTokens(self.job, self.stream, loaded)
            self.late_tokens.before_step(self.position.step + 1)  # Nothing has to be saved or undone yet.
        return loaded

    def _constant_files(self, loaded: LoadedModel) -> dict[str, bytes]:
        """The files that are the same in each checkpoint."""
        setup = self.job.setup
        corpus = self.job.corpus
        model = loaded.runner.model.model
        adapter = loaded.adapter.config if loaded.adapter else None
        description = description_files(
            model, setup.spec, adapter, setup.tokenizer, corpus, setup.teacher_stops, isinstance(self.start, New)
        )
        files = {f"{DESCRIPTION}/{name}": content for name, content in description.items()}
        return files | self.carried.files | {EXAMPLES: ExampleList.of(corpus, self.job.order).as_file()}

    def _make_saver(self, loaded: LoadedModel, lineage: Lineage, ranks: Ranks, heartbeat: Heartbeat) -> Saver:
        job = self.job
        saving = job.settings.saving
        with ranks.together():
            files = self._constant_files(loaded) if ranks.is_first else {}
        eval_set = identity.eval_identity(job.corpus, self.identity)
        retention = Retention()
        saved_step = 0
        if isinstance(self.start, Resume) and self.start.checkpoint.is_in(self.output):
            state = self.start.state
            retention = ranks.on_first(lambda: Retention.resumed(state, self.output, lineage["options"], eval_set))
            saved_step = state["step"]
        live = live_state.LiveState(
            loaded.runner, not job.setup.spec.uses_lora, not saving.save_only_model, self.carried
        )
        files_of_step = {CARRIED_OVER: job.objective.carried_over}
        if self.stream:
            files_of_step[STREAM] = self.stream.as_file
        return Saver(
            folder=self.output,
            options=saving,
            dtype=DTYPES[job.setup.execution.precision],
            live=live,
            ranks=ranks,
            lineage=lineage,
            base_digest=loaded.base_digest,
            files=files,
            eval_set=eval_set,
            position=self.position,
            saved_step=saved_step,
            history=bytearray(self.history),
            retention=retention,
            on_progress=heartbeat.note_write,
            files_of_step=files_of_step,
        )

    def _run_loop(
        self, loaded: LoadedModel, log_folder: Path, lineage: Lineage, own_hooks: OwnHooks, heartbeat: Heartbeat
    ) -> int:
        job = self.job
        ranks = self.ranks
        general = job.settings.general
        order = self.models.order
        benchmarking = observers.benchmarking_hooks(job, ranks, self.models.reference_seconds, loaded.kernels)
        logging = []
        if ranks.is_first:
            logging = [*observers.logging_hooks(job, log_folder, self.position.step, lineage), own_hooks]
        if job.objective.needs.samples:
            history = [json.loads(line) for line in self.history.splitlines()]
            self.models.trainer_state = state_at(self.position.step, order, ranks.is_first, history)
            logging.insert(0, StateKeeper(self.models.trainer_state))
        if self.late_tokens:
            logging.insert(0, self.late_tokens)
        ranks.barrier()  # Starting W&B takes the first rank a while, which must not count towards the first step.

        with contextlib.ExitStack() as stack:
            hooks = stack.enter_context(contextlib.closing(Hooks([*logging, *benchmarking])))
            if self.models.rollouts:  # After an error too, no episode may go on calling tools or a server.
                stack.callback(self.models.rollouts.playground.close)
            saver = None
            sampler = None
            if not self.is_benchmark:
                # The thread that writes checkpoints and the one that rescues a stuck run make collectives too.
                writers = stack.enter_context(ranks.for_a_thread())
                watchers = stack.enter_context(ranks.for_a_thread())
                saver = stack.enter_context(contextlib.closing(self._make_saver(loaded, lineage, writers, heartbeat)))
                stack.enter_context(Rescue(saver, watchers, self.stop, heartbeat, hooks, job.order.total))
                if self.late_tokens:
                    self.late_tokens.saver = saver
                if self.prompts:
                    sampler = observers.sampler(job, loaded.runner, self.prompts, hooks, self.starting_answers)
            stack.enter_context(heartbeat.expecting_progress())
            trainer = Trainer(loaded.runner, job.objective, self.models, general.seed)
            can_evaluate = saver is not None and len(job.corpus.eval) > 0
            desk = stack.enter_context(contextlib.closing(HookDesk(ranks, loaded.runner.whole_model, can_evaluate)))
            hooks.before_training(Control(self.output, job.order.total, job.setup.tokenizer, desk))
            loop = Loop(trainer, job.corpus, order, self.lr_schedule, general, hooks, desk, self.stop, saver, sampler)
            steps = (self.stream or order).steps(self.position.step)
            try:
                return loop.run(steps, self.position.step, self.position.is_evaluated)
            except NeedsMoreRows:
                own_hooks.is_paused = True
                raise

    def train(self, loaded: LoadedModel, own_hooks: OwnHooks, heartbeat: Heartbeat) -> None:
        """Run the remaining steps, and then write the export and the report."""
        job = self.job
        ranks = self.ranks
        if self.prompts:  # This comes first, because opening the records moves an earlier run aside.
            self.starting_answers = ranks.on_first(lambda: observers.reusable_samples(job, self.identity, self.prompts))
        log_folder, lineage = ranks.on_first(
            lambda: open_records(job, loaded, self.start, self.identity, self.kernel_choices)
        )
        last_step = self._run_loop(loaded, log_folder, lineage, own_hooks, heartbeat)
        self.models.release()
        if self.stream:
            self.stream.announce_totals()
        if self.is_benchmark:
            ranks.on_first(lambda: write_report([log_folder], log_folder / ownership.REPORT))
        else:
            ranks.on_first(lambda: finishing.finish(Checkpoint(self.output / f"step_{last_step}"), job))
            finishing.upload_result(job, ranks, self.stop)
