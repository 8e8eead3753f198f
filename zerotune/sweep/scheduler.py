"""Train the runs that are due, each in the next free slot."""

import json
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from zerotune import console, ownership
from zerotune.distributed.stop import StopRequest
from zerotune.formats import Json
from zerotune.sweep.processes import Ending, RunProcesses, tail
from zerotune.sweep.slots import Slot

_POLL_SECONDS = 0.2
_SECONDS_BETWEEN_UPDATES = 1
_SECONDS_BETWEEN_LINES = 60


class DueRun(NamedTuple):
    """A run that has passed its checks, and has yet to finish."""

    folder: Path
    values: Json
    steps: int


class _Active(NamedTuple):
    run: DueRun
    processes: RunProcesses
    started: float


def _last_step(folder: Path) -> int:
    # The first of these lines may have lost its start, and the last may not be complete yet.
    for line in reversed(tail(folder / ownership.METRICS).splitlines()):
        try:
            return int(json.loads(line)["step"])
        except (ValueError, KeyError, TypeError):
            continue
    return 0


@dataclass
class Scheduler:
    """`on_end` is called with each run's name as soon as it has ended."""

    slots: Sequence[Slot]
    ranks: int
    stop: StopRequest
    on_end: Callable[[str, Ending], None]
    active: dict[int, _Active] = field(default_factory=dict)
    """By the number of the slot."""
    steps_of_ended_runs: int = 0

    def train(self, runs: Sequence[DueRun]) -> None:
        """Return when all have ended, or after a request to stop, when those that were training have saved."""
        waiting = deque(runs)
        shown_at = time.monotonic()
        is_stopping = False
        with console.progress("Sweep", sum(run.steps for run in runs), " steps") as bar:
            try:
                while waiting or self.active:
                    if self.stop.reason() and not is_stopping:
                        is_stopping = True
                        waiting.clear()
                        self._ask_all_to_stop()
                    self._fill_slots(waiting)
                    time.sleep(_POLL_SECONDS)
                    self._collect()
                    interval = _SECONDS_BETWEEN_LINES if bar.disable else _SECONDS_BETWEEN_UPDATES
                    if time.monotonic() - shown_at > interval:
                        self._show_progress(bar)
                        shown_at = time.monotonic()
            finally:  # After an error of the sweep's own, such as a full disk, no run may be left behind.
                for active in self.active.values():
                    active.processes.close()

    def _ask_all_to_stop(self) -> None:
        if self.active:
            console.say("Stopping: the runs in progress save their last step first")
        for active in self.active.values():
            active.processes.ask_to_stop()

    def _fill_slots(self, waiting: deque[DueRun]) -> None:
        for number, slot in enumerate(self.slots):
            if waiting and number not in self.active:
                run = waiting.popleft()
                processes = RunProcesses(run.values, run.folder, self.ranks, slot)
                self.active[number] = _Active(run, processes, time.monotonic())
                console.say(f"{run.folder.name}: started on {slot}")

    def _collect(self) -> None:
        for number, (run, processes, started) in list(self.active.items()):
            ending = processes.poll()
            if ending is None:
                continue
            del self.active[number]
            self.steps_of_ended_runs += run.steps
            self.on_end(run.folder.name, ending)
            outcome = "stopped" if ending.state == "unfinished" else ending.state
            message = f"{run.folder.name}: {outcome} after {tqdm.format_interval(time.monotonic() - started)}"
            if ending.problem:
                message += f": {ending.problem.removesuffix('.')}. Its output is in {processes.log}"
            console.say(message)

    def _show_progress(self, bar: tqdm) -> None:
        """A bar for the whole sweep on a terminal, and a line for each run anywhere else."""
        steps = self.steps_of_ended_runs
        for run, _, _ in self.active.values():
            step = _last_step(run.folder)
            steps += step
            if bar.disable:
                console.say(f"{run.folder.name}: step {step:,} of {run.steps:,}")
        bar.update(steps - bar.n)
