"""The rows of `zerotune evaluate`, and the best among them."""

import math
from collections.abc import Mapping

from zerotune import console
from zerotune.report.comparability import Entrant, Yardstick, choose_basis, ranks_of, title_of


class ModelScores(dict[str, float]):
    """One model's metrics by their names. They also know what they were measured with."""

    def __init__(self, yardstick: Yardstick) -> None:
        super().__init__()
        self.yardstick = yardstick


def best_rows(rows: Mapping[str, dict[str, float]]) -> tuple[dict[str, str], list[str]]:
    """A remark for each row that gets one, by the row's name, and the lines that explain the remarks."""
    scored = {name: row for name, row in rows.items() if isinstance(row, ModelScores)}
    if len(scored) < 2:
        return {}, []
    basis = choose_basis([row.yardstick for row in scored.values()], list(scored.values()))
    has_groups = any(basis.groups)
    remarks = {}
    entrants_by_group: dict[int, dict[str, Entrant]] = {}
    for (name, row), metric, group in zip(scored.items(), basis.metrics, basis.groups, strict=True):
        if has_groups:
            remarks[name] = f"group {group + 1}"
        if math.isfinite(row.get(metric, math.nan)):
            entrants_by_group.setdefault(group, {})[name] = Entrant(row, row.yardstick)

    notes = list(basis.notes)
    for group, entrants in entrants_by_group.items():
        if len(entrants) < 2:
            continue
        metric = basis.metrics[basis.groups.index(group)]
        ranks = ranks_of(list(entrants.values()), metric)
        winners = [name for name, rank in zip(entrants, ranks, strict=True) if rank == 1]
        of_group = f" of group {group + 1}" if has_groups else ""
        remarks |= dict.fromkeys(winners, f"best{of_group}")
        value = console.metric(scored[winners[0]][metric])
        notes.append(f"The best {title_of(metric)}{of_group} is {value}: {' and '.join(winners)}")
    return remarks, notes
