"""Call the user's reward functions as TRL calls them, and check what they return."""

import asyncio
import contextlib
import functools
import inspect
import json
import math
import numbers
import traceback
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from zerotune import console, disk, plugins
from zerotune.data.example import Example
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.objectives.base import Rollout
from zerotune.preprocess.detect import listed, tidy

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_GIVEN_BY_NAME = ("trainer_state", "log_metric", "log_extra")
"""These are not lists, so `**kwargs` has them only if the function's file mentions them."""


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """All calls share one, because a semaphore or an HTTP client is bound to the loop that first used it."""
    return asyncio.new_event_loop()


class Group(NamedTuple):
    """A prompt and its completions."""

    example: Example
    rollouts: Sequence[Rollout]


class Scores(NamedTuple):
    """What a function made of some groups."""

    rewards: list[float]
    """One per completion, with NaN for None."""
    logged: list[tuple[str, float]]


class _WrongResult(Exception):
    def __init__(self, problem: str, completion: int | None = None) -> None:
        super().__init__(problem)
        self.completion = completion


def _checked(result: object, count: int) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
        raise _WrongResult(f"returned {found} for {count} completions. It must return a number or None for each")
    rewards = []
    for index, entry in enumerate(values):
        value = entry.tolist() if hasattr(entry, "tolist") else entry
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise _WrongResult(f"returned {value!r:.60} for a completion, and not a finite number or None", index)
        rewards.append(math.nan if value is None else float(value))
    return rewards


class RewardFunction:
    """One `FILE.py:FUNCTION`."""

    def __init__(self, location: str, columns: Collection[str]) -> None:
        """Load it, and check that the data has the columns that it needs."""
        self.location, self.columns = location, [name for name in columns if name != "prompt"]
        self.function, self.digest = plugins.from_file(location, "--reward_funcs")
        self.parameters = inspect.signature(self.function).parameters
        self.takes_all = any(one.kind is one.VAR_KEYWORD for one in self.parameters.values())
        self.file = disk.user_path(location.rpartition(":")[0]).resolve()
        source = self.file.read_bytes() if self.takes_all else b""
        self.extras = [name for name in _GIVEN_BY_NAME if name in self.parameters or name.encode() in source]

    def check_columns(self) -> None:
        """Raise if the function needs a column that the data does not have."""
        offered = {*_ALWAYS_GIVEN, *_GIVEN_BY_NAME, *self.columns, *map(tidy, self.columns)}
        for name, parameter in self.parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in offered:
                raise UserError(
                    f"--reward_funcs {self.location} has the parameter {name}, which nothing fills. It is given "
                    f"{', '.join(_ALWAYS_GIVEN)} and the data's other columns: {listed(self.columns)}."
                )

    def _arguments(self, groups: Sequence[Group]) -> Json:
        """Every call gets copies of its own, so a function may change them."""
        pairs = [(json.loads(example.record), rollout) for example, rollouts in groups for rollout in rollouts]
        names = dict.fromkeys([*self.columns, *(name for record, _ in pairs for name in record["columns"])])
        columns = {name: [record["columns"].get(name) for record, _ in pairs] for name in names}
        given = columns | {
            "prompts": [record["as_written"] for record, _ in pairs],
            "completions": [
                [{"role": "assistant", "content": one.text}] if isinstance(record["as_written"], list) else one.text
                for record, one in pairs
            ],
            "completion_ids": [list(one.ids) for _, one in pairs],
        }
        by_name = {tidy(name): values for name, values in columns.items()} | given
        return (given if self.takes_all else {}) | {name: by_name[name] for name in self.parameters if name in by_name}

    def _call(self, groups: Sequence[Group], step: int) -> Scores:
        logged: list[tuple[str, float]] = []
        log: Callable[[str, float], None] = lambda name, value: logged.append((str(name), float(value)))  # noqa: E731
        extras = {"trainer_state": SimpleNamespace(global_step=max(0, step - 1)), "log_metric": log}
        extras["log_extra"] = lambda column, values: None
        with contextlib.chdir(
            "."
        ):  # A sandbox may leave the process in another folder, and the run's paths are relative.
            result = self.function(**self._arguments(groups) | {name: extras[name] for name in self.extras})
            result = _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result
        return Scores(_checked(result, sum(len(group.rollouts) for group in groups)), logged)

    def _fails(self, group: Group, step: int) -> bool:
        try:
            self._call([group], step)
        except Exception:
            return True
        return False

    def __call__(self, groups: Sequence[Group], step: int) -> Scores:
        """Score the groups in one call. If that fails, they are tried one by one, to name the row."""
        try:
            return self._call(groups, step)
        except (Exception, SystemExit) as error:
            is_wrong = isinstance(error, _WrongResult)
            lines = [one.lineno for one in traceback.extract_tb(error.__traceback__) if one.filename == str(self.file)]
            where = f" (line {lines[-1]})" if lines else ""
            problem = str(error) if is_wrong else f"raised {type(error).__name__}: {first_line(error)}{where}"
            if isinstance(error, _WrongResult) and error.completion is not None:
                groups = [groups[error.completion // len(groups[0].rollouts)]]
            elif len(groups) > 1 and isinstance(error, Exception):
                groups = next(([group] for group in groups if self._fails(group, step)), groups)
            rows = console.some([group.example.origin for group in groups[:4]], len(groups))
            raise UserError(
                f"--reward_funcs {self.location}, on {rows}, {problem.rstrip('.')}. "
                "Once the function is fixed, the same command resumes the run."
            ) from None
