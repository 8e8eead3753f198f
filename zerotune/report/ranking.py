"""Rank stored runs by the eval metric of each one's result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zerotune import console
from zerotune.formats import RunState, SweepEntry
from zerotune.hooks.rewards import EVAL_REWARD
from zerotune.report import comparability
from zerotune.report.charts import series
from zerotune.report.comparability import EVAL_ACCURACY, EVAL_LOSS, Entrant, Yardstick, as_cost, title_of
from zerotune.report.runs import RunFiles

_SMALLEST_SHOWN = 1e-4
_EVAL_SFT_LOSS = "eval_sft_loss"
_WORRYING_RISE = 2
"""A pair loss can fall while both answers grow unlikely. A little of that is usual, and a factor of this is not."""


class Point(NamedTuple):
    """One evaluation's value of a metric."""

    step: int
    value: float

    def __str__(self) -> str:
        return f"{console.metric(self.value)} at step {self.step:,}"


@dataclass
class Standing:
    """One run's row of the ranking."""

    name: str
    state: RunState
    problem: str = ""
    run: RunFiles | None = None
    """None if it has not got as far as writing its record."""
    metric: str = ""
    group: int | None = None
    """Both are set once it has been evaluated."""
    result: Point | None = None
    """The evaluation of the model that a finished run has exported."""
    best: Point | None = None
    """Its best evaluation after step 0, whose weights may be gone."""
    rank: int | None = None
    """Within its group, from 1 on. Runs that tie share one."""
    is_best: bool = False
    """Whether it has the first rank, and another run to be compared with."""

    def value_at_result(self, metric: str) -> float | None:
        """Any metric of the evaluation that the run is ranked by."""
        if not (self.run and self.result):
            return None
        return _by_step(self.run, metric).get(self.result.step)


@dataclass
class Ranking:
    """The runs in the order of their groups and ranks, and what a reader must know about that order."""

    standings: list[Standing]
    notes: list[str] = field(default_factory=list)

    @property
    def has_groups(self) -> bool:
        return any(standing.group for standing in self.standings)

    @property
    def metrics(self) -> list[str]:
        """Those that the runs are ranked by, and after them the loss and the accuracy where runs have them."""
        names = [standing.metric for standing in self.standings if standing.metric]
        for metric in (EVAL_LOSS, EVAL_ACCURACY):
            if any(standing.value_at_result(metric) is not None for standing in self.standings):
                names.append(metric)
        return list(dict.fromkeys(names))

    def table(self) -> list[list[str]]:
        """A header, and a row for each standing."""
        metrics = self.metrics
        header = ["run", "rank", *map(title_of, metrics), "at step", "best evaluation", ""]
        rows = [header]
        for standing in self.standings:
            rank = ""
            if standing.rank:
                rank = str(standing.rank)
            if standing.group is not None and standing.rank and self.has_groups:
                rank += f" in group {standing.group + 1}"
            values = [standing.value_at_result(metric) for metric in metrics]
            cells = ["" if value is None else console.metric(value) for value in values]
            step = f"{standing.result.step:,}" if standing.result else ""
            rows.append([standing.name, rank, *cells, step, str(standing.best or ""), self._remark(standing)])
        return rows

    def as_text(self) -> str:
        """The table and the notes, for a terminal."""
        return "\n".join([console.table(self.table()), *self.notes])

    def _remark(self, standing: Standing) -> str:
        if standing.is_best:
            return "best of its group" if self.has_groups else "best"
        return "" if standing.state == "finished" else standing.state


def _by_step(run: RunFiles, metric: str) -> dict[int, float]:
    steps, values = series(run.lines, metric)
    return dict(zip(steps, values, strict=True))


def _own_metric(run: RunFiles) -> str:
    """The metric by which the run chooses its best checkpoint."""
    return EVAL_REWARD if any(EVAL_REWARD in line for line in run.lines) else EVAL_LOSS


def _state(run: RunFiles) -> RunState:
    """What the run's metrics say. They outlast its weights, which the user may have deleted."""
    last_lines = [line for line in run.lines if line["step"] == run.record["steps"]]
    if not run.record["data"]["held_out_examples"] or run.record["mode"] != "train":
        return "finished" if last_lines else "unfinished"
    metric = _own_metric(run)
    values = [line[metric] for line in last_lines if metric in line]
    if not values:
        return "unfinished"
    # metrics.jsonl has null for a value that is not finite.
    return "diverged" if values[-1] is None else "finished"


def _best(run: RunFiles, metric: str) -> Point | None:
    trained = [Point(step, value) for step, value in _by_step(run, metric).items() if step > 0]
    return min(trained, key=lambda point: as_cost(metric, point.value), default=None)


def _result(run: RunFiles, metric: str) -> Point | None:
    step = run.record["steps"]
    kept = _best(run, _own_metric(run))
    if kept and run.record["options"]["keep_best"]:
        step = kept.step
    value = _by_step(run, metric).get(step)
    return None if value is None else Point(step, value)


def _standing(run: RunFiles, entry: SweepEntry | None) -> Standing:
    state = _state(run)
    if entry and entry["problem"] and state != "finished":  # It may have been finished by hand since.
        return Standing(run.name, entry["state"], entry["problem"], run)
    problem = "its last evaluation is not finite" if state == "diverged" else ""
    return Standing(run.name, state, problem, run)


def _assign_ranks(group: Sequence[Standing], yardsticks: Mapping[str, Yardstick]) -> None:
    metric = group[0].metric
    finished = [standing for standing in group if standing.result]
    entrants = []
    for standing in finished:
        metrics = {name: standing.value_at_result(name) for name in (metric, EVAL_LOSS)}
        entrants.append(Entrant(metrics, yardsticks[standing.name]))
    for standing, rank in zip(finished, comparability.ranks_of(entrants, metric), strict=True):
        standing.rank = rank
        standing.is_best = rank == 1 and len(finished) > 1


def _caveats(group: Sequence[Standing]) -> list[str]:
    """Reasons not to take the group's winner at face value."""
    winner = next((standing for standing in group if standing.is_best), None)
    if not (winner and winner.run and winner.result):
        return []
    metric = winner.metric
    cost = as_cost(metric, winner.result.value)
    notes = []
    start = _by_step(winner.run, metric).get(0)
    if start is not None and as_cost(metric, start) <= cost:
        notes.append(
            f"Even {winner.name} is no better than its starting model, "
            f"whose {title_of(metric)} is {console.metric(start)}."
        )
    first_sft_loss = _by_step(winner.run, _EVAL_SFT_LOSS).get(0)
    last_sft_loss = winner.value_at_result(_EVAL_SFT_LOSS)
    if first_sft_loss and last_sft_loss and last_sft_loss > _WORRYING_RISE * first_sft_loss:
        notes.append(
            f"The eval SFT loss of {winner.name} rose from {console.metric(first_sft_loss)} to "
            f"{console.metric(last_sft_loss)}, so it has made the good answers far less likely. Read its samples "
            "before you choose it."
        )
    peaks = {standing.name: standing.best for standing in group if standing.best and standing.result}
    name = min(peaks, key=lambda name: as_cost(metric, peaks[name].value))
    if as_cost(metric, peaks[name].value) < cost - _SMALLEST_SHOWN:
        note = f"{name} had a better {title_of(metric)} on the way, {peaks[name]}, but that is not its result."
        if metric != EVAL_ACCURACY:
            note += " --keep_best exports a run's best step."
        notes.append(note)
    if metric == EVAL_ACCURACY:
        count = winner.run.record["data"]["held_out_examples"]
        # This is the error at an accuracy of a half. The usual estimate would be 0 at an accuracy of 1.
        error = 0.5 / math.sqrt(count)
        examples = console.counted(count, "eval example")
        notes.append(f"On {examples}, an accuracy has a standard error of up to {error:.3f}.")
    return notes


def _position(standing: Standing) -> tuple[float, ...]:
    if standing.rank is None or standing.group is None:
        return (math.inf,)
    return (standing.group, standing.rank)


def rank_runs(runs: Sequence[RunFiles], entries: Mapping[str, SweepEntry]) -> Ranking:
    """Only finished runs get a rank. `entries` are a sweep's, by name, and may have runs that never began."""
    standings = [_standing(run, entries.get(run.name)) for run in runs]
    names = {run.name for run in runs}
    for name, entry in entries.items():
        if name not in names and entry["state"] != "finished":  # The user may have deleted a finished run.
            standings.append(Standing(name, entry["state"], entry["problem"]))

    evaluated = []
    for standing in standings:
        if standing.run and _by_step(standing.run, _own_metric(standing.run)):
            evaluated.append((standing, standing.run))
    if not evaluated:
        return Ranking(standings, ["No run has been evaluated, so there is nothing to rank them by."])
    yardsticks = comparability.recorded_yardsticks([run.record for _, run in evaluated])
    available = [set().union(*run.lines) for _, run in evaluated]
    basis = comparability.choose_basis(yardsticks, available)
    groups: dict[int, list[Standing]] = {}
    for (standing, run), metric, group in zip(evaluated, basis.metrics, basis.groups, strict=True):
        standing.metric = metric
        standing.group = group
        standing.best = _best(run, metric)
        if standing.state == "finished":
            standing.result = _result(run, metric)
        groups.setdefault(group, []).append(standing)

    notes = list(basis.notes)
    by_name = {run.name: yardstick for (_, run), yardstick in zip(evaluated, yardsticks, strict=True)}
    for members in groups.values():
        _assign_ranks(members, by_name)
        notes += _caveats(members)
    return Ranking(sorted(standings, key=_position), list(dict.fromkeys(notes)))
