"""Call the user's reward functions as TRL calls them, and check what they return."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from zerotune import console, plugins
from zerotune.data.images.arguments import ImageArguments, image_parameters
from zerotune.episodes.episode import Episode, as_json
from zerotune.episodes.threads import awaited
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.objectives.base import Group
from zerotune.objectives.builtin_rewards import BUILT_IN, NEEDING_MATH_VERIFY
from zerotune.preprocess.detect import listed, tidy

if TYPE_CHECKING:
    from transformers import TrainerState

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_OF_THE_TRAINER = ("trainer_state", "log_metric", "log_extra")
_TEXTS = "completion_texts"
"""TRL has no such argument, so only a function that names it gets it."""
_ENVIRONMENTS = "environments"
_ROWS_IN_A_MESSAGE = 4
_FLAG = "--reward_funcs"


def name_of(location: str) -> str:
    """The function's own name in any of the forms that --reward_funcs takes."""
    return location.rpartition(":" if plugins.names_a_function(location) else ".")[2]


def _load(location: str) -> tuple[Callable[..., object], str, str]:
    """The function, a digest of its code, and its file."""
    built_in = BUILT_IN.get(location.removeprefix("trl.rewards."))
    if built_in:
        if built_in in NEEDING_MATH_VERIFY and not importlib.util.find_spec("math_verify"):
            raise UserError(f"{_FLAG} {location} needs math-verify: pip install 'zerotune[math]'.")
        return built_in, built_in.__name__, ""
    if not plugins.is_dotted(location) and not plugins.names_a_function(location):
        raise UserError(
            f"{_FLAG} {location} is not one of {', '.join(BUILT_IN)}. Name your own function as FILE.py:FUNCTION or "
            "MODULE.FUNCTION, such as open_r1.rewards.format_reward."
        )
    plugin = plugins.from_location(location, _FLAG)
    return plugin.function, plugin.digest, str(plugin.sources.path)


class Scores(NamedTuple):
    """What a function made of some groups."""

    rewards: list[float]
    """One per completion, with NaN for None."""
    logged: list[tuple[str, float]]
    extra: dict[str, list[object]]
    """The columns that it has passed to `log_extra`, with one value per completion."""


class _WrongResult(Exception):
    def __init__(self, problem: str, completion: int | None = None) -> None:
        super().__init__(problem)
        self.completion = completion


def _as_python(value: object) -> object:
    """A NumPy array or a tensor as a list, or as a number if it is a scalar."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def _checked(result: object, count: int) -> list[float]:
    values = _as_python(result)
    expected = f"for {count} completions. It must return a number or None for each"
    if not isinstance(values, list | tuple):
        raise _WrongResult(f"returned {values!r:.60} {expected}")
    if len(values) != count:
        raise _WrongResult(f"returned {len(values)} values {expected}")
    rewards = []
    for index, entry in enumerate(values):
        value = _as_python(entry)
        if value is None:
            rewards.append(math.nan)
        elif isinstance(value, numbers.Real) and math.isfinite(value):
            rewards.append(float(value))
        else:
            raise _WrongResult(f"returned {value!r:.60} for a completion, and not a finite number or None", index)
    return rewards


def _completion(episode: Episode) -> str | list[Json]:
    """As in TRL, the completion of a chat is a list of messages, and that of a plain text is a string."""
    if episode.is_conversation:
        return copy.deepcopy(episode.messages)
    return episode.text


class RewardFunction:
    """One of --reward_funcs."""

    def __init__(
        self, location: str, columns: Collection[str], has_environment: bool = False, has_images: bool = False
    ) -> None:
        """Load it. In data without images, a column named `image` is like any other."""
        self.has_environment = has_environment
        self.location = location
        self.columns = [name for name in columns if name != "prompt"]
        self.function, self.digest, self.file = _load(location)
        self.parameters = inspect.signature(self.function).parameters
        self.takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        self.extras = [name for name in _OF_THE_TRAINER if self.takes_all or name in self.parameters]
        self.image_parameters = image_parameters(self.parameters) if has_images else []

    def check_columns(self) -> None:
        """Raise if the function needs a column that the data does not have."""
        offered = {*_ALWAYS_GIVEN, *_OF_THE_TRAINER, _TEXTS, _ENVIRONMENTS, *self.columns, *map(tidy, self.columns)}
        offered.update(self.image_parameters)
        for name, parameter in self.parameters.items():
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in offered:
                raise UserError(
                    f"--reward_funcs {self.location} has the parameter {name}, which nothing fills. It is given "
                    f"{', '.join(_ALWAYS_GIVEN)} and the data's other columns: {listed(self.columns)}."
                )

    def _arguments(self, groups: Sequence[Group]) -> Json:
        """Every call gets copies of its own, so a function may change them."""
        episodes: list[Episode] = []
        environments: list[object] = []
        for group in groups:
            episodes += group.episodes
            environments += group.environments

        columns = self._column_values([copy.deepcopy(episode.columns) for episode in episodes])
        given = columns | {
            "prompts": [copy.deepcopy(episode.prompt) for episode in episodes],
            "completions": list(map(_completion, episodes)),
            "completion_ids": [list(episode.completion_ids) for episode in episodes],
        }
        if self.has_environment:
            given[_ENVIRONMENTS] = environments
        texts = [episode.text for episode in episodes]
        # A column's name need not be an identifier, so a parameter may also have its tidied name.
        tidied = {tidy(name): values for name, values in columns.items()}
        offered = {_ENVIRONMENTS: environments} | tidied | given | {_TEXTS: texts} | self._images(episodes)
        named = {name: offered[name] for name in self.parameters if name in offered}
        if self.takes_all:
            return given | named
        return named

    def _images(self, episodes: Sequence[Episode]) -> Json:
        decoder = ImageArguments(f"{_FLAG} {self.location}", self.image_parameters)
        rows = [decoder.of_row(episode.images, episode.origin) for episode in episodes]
        return {name: [row[name] for row in rows] for name in self.image_parameters}

    def _column_values(self, rows: Sequence[Json]) -> dict[str, list]:
        """Each column as a list with one entry per row, which is None where the row lacks the column."""
        names = list(self.columns)
        for row in rows:
            names.extend(row)
        columns = {}
        for name in dict.fromkeys(names):
            columns[name] = [row.get(name) for row in rows]
        return columns

    def _call(self, groups: Sequence[Group], state: TrainerState) -> Scores:
        count = sum(len(group.episodes) for group in groups)
        logged: list[tuple[str, float]] = []
        extra: dict[str, list[object]] = {}

        def log_extra(column: str, values: Sequence[object]) -> None:
            # As in TRL, a column may be logged in several pieces.
            extra.setdefault(str(column), []).extend(as_json(_as_python(value)) for value in values)

        def log_metric(name: str, value: float) -> None:
            logged.append((str(name), float(value)))

        offered = {
            "trainer_state": copy.copy(state),
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        extras = {name: offered[name] for name in self.extras}
        # Restore the working directory afterwards: a sandbox may change it, and the run's paths are relative.
        with contextlib.chdir("."):
            result = self.function(**(self._arguments(groups) | extras))
            if inspect.isawaitable(result):
                result = awaited(result)
        return Scores(_checked(result, count), logged, extra)

    def _fails(self, group: Group, state: TrainerState) -> bool:
        try:
            self._call([group], state)
        except Exception:
            return True
        return False

    def _describe(self, error: BaseException) -> str:
        """What the function did wrong. For an exception, it names the innermost line in the function's own file."""
        if isinstance(error, _WrongResult):
            return str(error)
        problem = f"raised {type(error).__name__}: {first_line(error)}"
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.filename == self.file:
                return f"{problem} (line {frame.lineno})"
        return problem

    def _failing_groups(self, error: BaseException, groups: Sequence[Group], state: TrainerState) -> Sequence[Group]:
        """The one group that caused the error if that can be found, and otherwise all of them."""
        if isinstance(error, _WrongResult) and error.completion is not None:
            return [groups[error.completion // len(groups[0].episodes)]]
        if len(groups) > 1 and isinstance(error, Exception):  # A function that has called `sys.exit` is not retried.
            for group in groups:
                if self._fails(group, state):
                    return [group]
        return groups

    def __call__(self, groups: Sequence[Group], state: TrainerState) -> Scores:
        """Score the groups in one call. If that fails, they are tried one by one, to name the row."""
        try:
            return self._call(groups, state)
        except UserError:  # It is about an image, and the function has not been called.
            raise
        except (Exception, SystemExit) as error:
            problem = self._describe(error)
            failing = self._failing_groups(error, groups, state)
            rows = console.some([group.episodes[0].origin for group in failing[:_ROWS_IN_A_MESSAGE]], len(failing))
            raise UserError(
                f"--reward_funcs {self.location}, on {rows}, {problem.rstrip('.')}. "
                "Once the function is fixed, the same command resumes the run."
            ) from None
