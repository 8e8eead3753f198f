"""A sweep from start to end. This file wires the parts together, in order."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from zerotune import console, ownership
from zerotune.checkpoint import folder
from zerotune.distributed.stop import StopRequest
from zerotune.errors import Stopped, UserError, ZerotuneError
from zerotune.formats import RunState
from zerotune.sweep import preflight, slots
from zerotune.sweep.grid import Combination
from zerotune.sweep.ledger import SweepLedger
from zerotune.sweep.names import name_runs
from zerotune.sweep.scheduler import DueRun, Scheduler


class Resources(NamedTuple):
    """The flags that say where the runs train."""

    ranks: int
    parallel: int | None
    gpus: Sequence[str] | None


def _slots(resources: Resources, due: Sequence[Combination]) -> list[slots.Slot]:
    gpus = slots.visible_gpus()
    most = resources.parallel or len(gpus) or 1
    servers = [run.settings.values["sampler_url"] for run in due if run.settings.values["sampler_url"]]
    if most > 1 and len(set(servers)) < len(servers):
        console.notice("runs that share a --sampler_url would replace each other's weights, so they take turns")
        most = 1
    most = max(1, min(most, len(due)))
    chosen = resources.gpus
    if not due:  # The checks still need a device to plan for, but it need not be idle.
        chosen = [gpu.name for gpu in gpus]
    return slots.make_slots(gpus, chosen, resources.ranks, most, slots.cores_to_share())


def _raise_unless_complete(states: Sequence[RunState], stop: StopRequest, output: Path) -> None:
    """A run that diverges is a result of the sweep. One that fails is not, and the exit status must say so."""
    if "unfinished" in states:
        where = f"with {states.count('unfinished'):,} of {len(states):,} runs unfinished"
        reason = stop.reason()
        if reason:
            raise stop.error(reason, where, saved=True)
        raise Stopped(f"A signal to a run has stopped it, so the sweep ends {where}. The same command resumes it.")
    if "failed" in states:
        raise ZerotuneError(
            f"{states.count('failed'):,} of the {len(states):,} runs failed. The same command tries them again."
        )
    if "finished" not in states:
        raise ZerotuneError(f"every run diverged. Each one's output is in {output}/*/{ownership.LOG}.")


def sweep(grid: Sequence[Combination], output: Path, resources: Resources, stop: StopRequest, is_dry: bool) -> None:
    """Check all runs, train those that are due, and compare them. A dry run ends after the checks."""
    if folder.read_run(output) or folder.holds_training(output):
        raise UserError(f"{output} is a run's folder, and a sweep needs one of its own. Choose another --output_dir.")
    with folder.locked(output):
        ledger = SweepLedger.open(output)
        runs = name_runs(grid, ledger.record["runs"])
        done = [name for name, combination in runs.items() if ledger.is_done(name, combination)]
        due = [name for name in runs if name not in done]
        console.say(f"Sweep: {console.counted(len(runs), 'run')} in {output}, {len(due):,} of them to train")

        free_slots = _slots(resources, [runs[name] for name in due])
        device = preflight.smallest_device(free_slots, resources.ranks)
        values = {name: ledger.values_of(name, combination) for name, combination in runs.items()}
        checked = preflight.Preflight(resources.ranks, device, ledger.record["date"]).check_all(values, done)
        preflight.warn_of_comparability(checked.values())
        preflight.warn_of_disk_space([checked[name] for name in due], output)
        if is_dry:
            rows = [[name, f"{run.steps:,}", "done" if name in done else ""] for name, run in checked.items()]
            console.say(console.table([["run", "steps", ""], *rows]))
            console.say(f"All pass their checks, and would train on {'; '.join(map(str, free_slots))}")
            return

        stop.deferred = True
        ledger.begin(runs, done)
        if due:
            console.say(
                f"Training {len(free_slots)} at a time. Each run's output goes to {ownership.LOG} in its folder"
            )
        scheduler = Scheduler(free_slots, resources.ranks, stop, ledger.end)
        scheduler.train([DueRun(output / name, checked[name].values, checked[name].steps) for name in due])
        states = [ledger.record["runs"][name]["state"] for name in runs]
        # After a signal the system may not wait for long, and the next start writes the report anyway.
        if not (stop.signal and "unfinished" in states):
            ledger.publish()
        _raise_unless_complete(states, stop, output)
