"""Every combination of the values, validated as a run's options are."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from zerotune import console
from zerotune.data.corpus import check_sources
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.redaction import without_secrets
from zerotune.settings import Settings, request
from zerotune.settings.flags import with_words_split
from zerotune.sweep.lists import Lists

_MOST_RUNS = 1000
_OF_THE_COMMAND = ("output_dir", "max_minutes", "override_checkpoints", "verbose")
"""These apply to the sweep as a whole. They cannot be swept, and a run is the same run whatever they are."""
_RUNS_IN_A_MESSAGE = 3


@dataclass(frozen=True)
class Combination:
    """One point of the grid."""

    swept: dict[str, str]
    """Its value of each swept option, as text."""
    values: Json
    """All that `zerotune train` would be given for it."""
    settings: Settings

    @property
    def options(self) -> Json:
        """Its options that differ from the defaults. Two spellings of a value, such as 1e-4 and 0.0001, are equal."""
        defaults = Settings.of({}).as_json()
        options = self.settings.as_json()
        return {
            name: value for name, value in options.items() if value != defaults[name] and name not in _OF_THE_COMMAND
        }


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_as_text, value))
    return without_secrets(value if isinstance(value, str) else json.dumps(value))


def _in_words(swept: Mapping[str, str]) -> str:
    return " ".join(f"--{name} {value}" for name, value in swept.items())


def refuse_runs(problems: Mapping[str, str], count: int) -> None:
    """Raise a UserError for these runs' problems, if there are any. Runs with the same one are listed together."""
    runs_by_problem: dict[str, list[str]] = {}
    for run, problem in problems.items():
        runs_by_problem.setdefault(problem, []).append(run)
    lines = []
    for problem, runs in runs_by_problem.items():
        if len(runs) == count:
            raise UserError(problem)
        names = "; ".join(runs[:_RUNS_IN_A_MESSAGE])
        if len(runs) > _RUNS_IN_A_MESSAGE:
            names += f"; and {len(runs) - _RUNS_IN_A_MESSAGE:,} more"
        lines.append(f"{names}:")
        lines += [f"  {line}" for line in problem.splitlines()]
    if lines:
        raise UserError(
            "\n".join([f"{len(problems):,} of the {count:,} runs cannot train, so none has started.", *lines])
        )


def _swept_names(lists: Lists) -> list[str]:
    names = [name for name, values in lists.items() if len(values) > 1]
    if not names:
        raise UserError(
            "no option has several values, so there is nothing to sweep. Give some with spaces between them, as in "
            "--learning_rate 1e-5 1e-4. A flag of which one run takes several words needs --or, as in --dataset_name "
            "a.jsonl --or b.jsonl."
        )
    for name in names:
        if name in _OF_THE_COMMAND:
            raise UserError(f"--{name} applies to the whole sweep, and takes one value.")
    count = math.prod(len(lists[name]) for name in names)
    if count > _MOST_RUNS:
        raise UserError(f"these values have {count:,} combinations, and a sweep may have {_MOST_RUNS:,}.")
    return names


def _checked(values: Json, ranks: int) -> Settings:
    """Make the checks that need no slow library."""
    settings = request(values, ranks).checked()
    check_sources(settings.data)
    if settings.benchmarking.is_on:
        raise UserError("a benchmark or profile run has no eval metric to rank. `zerotune tune` compares speeds.")
    if settings.saving.push_to_hub:
        raise UserError(
            "with --push_to_hub, each run would replace the one before. Leave it out, and then upload the best with "
            "`zerotune train --output_dir RUN --push_to_hub NAME`."
        )
    return settings


def _distinct(combinations: Sequence[Combination]) -> Iterator[Combination]:
    firsts: dict[str, Combination] = {}
    for combination in combinations:
        first = firsts.setdefault(json.dumps(combination.options, sort_keys=True), combination)
        if first is combination:
            yield combination
        else:
            console.notice(
                f"{_in_words(combination.swept)} is the same run as {_in_words(first.swept)}, and is left out"
            )


def make_grid(lists: Lists, ranks: int) -> list[Combination]:
    """The last option changes fastest. The problems of all combinations are raised at once."""
    swept_names = _swept_names(lists)
    combinations = []
    problems = {}
    points = list(itertools.product(*lists.values()))
    for point in points:
        given = dict(zip(lists, point, strict=True))
        swept = {name: _as_text(given[name]) for name in swept_names}
        values = with_words_split(given)
        try:
            combinations.append(Combination(swept, values, _checked(values, ranks)))
        except UserError as error:
            problems[_in_words(swept)] = str(error)
    refuse_runs(problems, len(points))
    return list(_distinct(combinations))


def sweep_folder_of(grid: Sequence[Combination]) -> Path:
    """`--output_dir`, or by default a folder beside the one that the first run would have had on its own."""
    settings = grid[0].settings
    if "output_dir" in settings.given:
        return settings.output
    return settings.output.with_name(f"{settings.output.name}-sweep")
