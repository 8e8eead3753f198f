"""The user's side of one episode: its tools, and its instance of an environment.

A tool that fails gives the model an error to read. Anything else that fails is the user's to fix, and stops the run.
"""

import asyncio
import copy
import functools
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zerotune.episodes.episode import as_json
from zerotune.episodes.media import holds_media
from zerotune.episodes.threads import PendingCall, Worker, is_about_threads
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.toolbox import COLUMN, GET_REWARD, RESET, RESPOND, EnvironmentKind, Toolbox

MALFORMED = "malformed_call"
"""It stands for the tool's name in the result of a call that could not be parsed."""
_ROLES = ("system", "user", "assistant", "tool")
_TIMES_A_TOOL = 10
"""The environment's own methods get this many times a tool's time, since they may start a container or ask a model."""


class ToolResult(NamedTuple):
    """What a call has given."""

    message: Json
    failure: str | None


class _TimedOut(Exception):
    pass


def _failed(name: str, problem: str) -> ToolResult:
    """The content is TRL's."""
    message = {"role": "tool", "name": name, "content": str({"error": problem})}
    return ToolResult(as_json(message), f"{name}: {problem:.200}")


def malformed_call() -> ToolResult:
    """The result of a call that could not be parsed."""
    return _failed(MALFORMED, "The tool call is malformed.")


def _refuse_media(result: object, author: str, origin: str) -> None:
    if holds_media(result):
        raise UserError(
            f"{author}, on {origin}, has returned an image, audio or video. Only text is read, so return that. "
            "Images can only be part of a row's prompt."
        )


def _text_of(content: object, author: str, origin: str) -> str:
    """A list of typed parts, which TRL also takes, gives its texts."""
    _refuse_media(content, author, origin)
    if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
        kinds = {str(part["type"]) for part in content}
        if kinds == {"text"}:
            return "".join(str(part.get("text", "")) for part in content)
    return str(content)


class Workplace:
    """An instance of an environment, or only the tools. It serves one episode at a time.

    All its blocking calls run on one thread, the constructor's too, since an object may be bound to its thread.
    """

    def __init__(self, toolbox: Toolbox, kind: EnvironmentKind | None, timeout: float) -> None:
        """A `timeout` of 0 is none."""
        self.toolbox = toolbox
        self.kind = kind
        self.timeout = timeout
        self.instance: object = None
        self.worker = Worker()
        self.is_spoiled = False
        """Whether a call has timed out, and may still be changing the instance."""
        self.origin = ""
        self.advice = " Once it is fixed, the same command resumes the run."
        self.on_main_thread: Callable[[PendingCall], None] | None = None
        """If it is set, blocking calls go there, one after another and without a timeout."""

    async def _result_of(self, function: Callable[[], Any], timeout: float) -> Any:
        is_blocking = not inspect.iscoroutinefunction(function)
        has_timeout = timeout and not (is_blocking and self.on_main_thread)
        try:
            async with asyncio.timeout(timeout if has_timeout else None) as limit:
                if is_blocking:
                    call = PendingCall(function)
                    (self.on_main_thread or self.worker.submit)(call)
                    result = await asyncio.wrap_future(call.future)
                else:
                    result = function()
                return await result if inspect.isawaitable(result) else result
        except SystemExit as leaving:  # It would end the event loop.
            raise RuntimeError(f"it raised {leaving!r}") from None
        except asyncio.CancelledError:
            episode = asyncio.current_task()
            if episode and episode.cancelling():
                raise
            raise RuntimeError("It was cancelled.") from None  # The user's code has cancelled a task of its own.
        except TimeoutError:
            if not limit.expired():
                raise
            raise self.timed_out(timeout) from None

    def timed_out(self, timeout: float) -> Exception:
        """Give up on the present call, and return its error."""
        self.is_spoiled = True
        self.worker.retire()
        return _TimedOut(f"It did not return within {timeout:g} seconds.")

    def _broken(self, method: str, problem: str) -> UserError:
        assert self.kind is not None
        return UserError(
            f"--environment: {self.kind.kind.__name__}.{method}, on {self.origin}, {problem.rstrip('.')}.{self.advice}"
        )

    async def _of_the_environment(self, method: str, function: Callable[[], Any]) -> Any:
        timeout = _TIMES_A_TOOL * self.timeout
        try:
            return await self._result_of(function, timeout)
        except _TimedOut:
            problem = f"did not return within {timeout:g} seconds, which is {_TIMES_A_TOOL} times --tool_timeout"
            raise self._broken(method, problem) from None
        except Exception as error:
            problem = f"raised {type(error).__name__}: {first_line(error)}"
            own_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if self._is_users(frame)]
            if own_frames:
                problem += f" (line {own_frames[-1].lineno})"
            raise self._broken(method, problem) from None

    def _is_users(self, frame: traceback.FrameSummary) -> bool:
        return frame.filename in self.toolbox.files

    async def reset(self, row: Json) -> str:
        """Begin an episode. Returns the text to append to the prompt."""
        if self.kind is None:
            return ""
        if self.instance is None:
            self.instance = await self._of_the_environment("__init__", self.kind.factory)
        method = getattr(self.instance, RESET)
        row = copy.deepcopy(row)
        if None not in self.toolbox.environments:
            del row[COLUMN]  # It has only chosen the environment.
        parameters = inspect.signature(method).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        observation = await self._of_the_environment(RESET, functools.partial(method, **row))
        if observation is None:
            return ""
        _refuse_media(observation, RESET, self.origin)
        if not isinstance(observation, str | list):
            raise self._broken(RESET, f"returned {observation!r:.60}, and not a text or None")
        return str(as_json(_text_of(observation, RESET, self.origin)))

    def _tool(self, name: str) -> Callable[..., Any] | None:
        if self.kind and name in self.kind.tools:
            return getattr(self.instance, name)
        return self.toolbox.functions.get(name)

    async def _call(self, call: Json) -> ToolResult:
        name = call["function"]["name"]
        tool = self._tool(name)
        if tool is None:
            return _failed(name, f"Tool {name} not found.")
        try:
            arguments = copy.deepcopy(call["function"]["arguments"])
            value = await self._result_of(functools.partial(tool, **arguments), self.timeout)
            content = _text_of(value, f"the tool {name}", self.origin)
        except UserError:
            raise
        except Exception as error:
            if is_about_threads(error) and not self.on_main_thread:  # That is not the model's mistake.
                raise UserError(f"the tool {name} raised {type(error).__name__}: {first_line(error)}") from None
            return _failed(name, str(error))
        return ToolResult(as_json({"role": "tool", "name": name, "content": content}), None)

    async def run(self, calls: Sequence[Json]) -> list[ToolResult]:
        """A turn's calls run in order, or all at once if all are coroutines."""
        if all(inspect.iscoroutinefunction(self._tool(call["function"]["name"])) for call in calls):
            return await asyncio.gather(*map(self._call, calls))
        return [await self._call(call) for call in calls]

    async def respond(self, message: Json) -> list[Json]:
        """The messages that answer a turn without calls. None end the episode."""
        if not (self.kind and self.kind.has(RESPOND)):
            return []
        method = functools.partial(getattr(self.instance, RESPOND), copy.deepcopy(message))
        reply = await self._of_the_environment(RESPOND, method)
        if reply is None:
            return []
        _refuse_media(reply, RESPOND, self.origin)
        if isinstance(reply, str):
            reply = {"role": "user", "content": reply}
        replies = []
        for each in reply if isinstance(reply, list | tuple) else [reply]:
            if not (isinstance(each, dict) and each.get("role") in _ROLES and each.get("content") is not None):
                raise self._broken(RESPOND, f"returned {each!r:.60}, and not a text, a list of messages or None")
            replies.append(as_json(each | {"content": _text_of(each["content"], RESPOND, self.origin)}))
        return replies

    async def reward(self) -> float | None:
        """The environment's own reward of the episode that has just ended."""
        if not (self.kind and self.kind.has(GET_REWARD)):
            return None
        reward = await self._of_the_environment(GET_REWARD, getattr(self.instance, GET_REWARD))
        if hasattr(reward, "tolist"):  # It is a NumPy scalar or a tensor.
            reward = reward.tolist()
        if reward is None:
            return None
        if not (isinstance(reward, numbers.Real) and math.isfinite(reward)):
            raise self._broken(GET_REWARD, f"returned {reward!r:.60}, and not a finite number or None")
        return float(reward)
