"""A conversation in which the model calls tools. Its prompts and its tools' results are those of an episode."""

import itertools
import json
from typing import NamedTuple, Protocol

from zerotune import console
from zerotune.data import prompt_rows
from zerotune.data.chat.template import TemplateLimit
from zerotune.data.images.record import ImageSpan
from zerotune.episodes.environment import malformed_call
from zerotune.episodes.main_thread import MainThreadWorkplace
from zerotune.episodes.player import with_observation
from zerotune.episodes.transcript import Transcript
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.inference.session import ChatModel
from zerotune.preprocess.detect import UnclearColumns
from zerotune.preprocess.fields import TEMPLATE_KWARGS, BadRow, Message
from zerotune.toolbox import Toolbox


class Display(Protocol):
    """Shows an agent's conversation."""

    def write(self, text: str) -> None:
        """A piece of the model's turn."""

    def end_turn(self, is_answer: bool) -> None:
        """A turn is an answer unless it has calls."""

    def aside(self, source: str, text: str) -> None:
        """A text that the model is given, and that the person has not typed."""


class AgentSetup(NamedTuple):
    """The user's code, and how it is run."""

    toolbox: Toolbox
    row: Json
    """The columns that the environment's `reset` is given."""
    most_call_rounds: int
    """For each of the person's messages."""
    tool_timeout: float


class _Turn(NamedTuple):
    prompt: list[int]
    sampled: list[int]
    message: Message


class AgentSession:
    """The conversation so far. The person takes the place of the environment's `respond`."""

    def __init__(self, model: ChatModel, setup: AgentSetup, system: str | None, display: Display) -> None:
        self.model = model
        self.setup = setup
        self.system = system
        self.display = display
        kind = setup.toolbox.environment_of(setup.row)
        self.tools = setup.toolbox.schemas(kind)
        if self.tools:
            model.parser.require_calls()
        self.workplace = MainThreadWorkplace(setup.toolbox, kind, setup.tool_timeout)
        self.clear()

    def clear(self) -> None:
        """Forget the conversation. The next one resets the environment."""
        self.transcript: Transcript | None = None
        self.last_turn: _Turn | None = None
        self.is_full = False

    def _record(self, message: str | None) -> Json:
        """The row as training reads it. A message takes the place of its prompt, apart from any system message."""
        row = self.setup.row
        if message is not None:
            own_prompt = row["prompt"] if isinstance(row.get("prompt"), list) else []
            system = [turn for turn in own_prompt[:1] if isinstance(turn, dict) and turn.get("role") == "system"]
            row = row | {"prompt": [*system, {"role": "user", "content": message}]}
        convert = prompt_rows.for_training(list(row), {}, has_environment=True)
        parsed = prompt_rows.parse_prompt(convert, row, {}, "all strings", self.system, self.setup.toolbox)
        if not parsed:
            raise BadRow("it has no prompt")
        record: Json = json.loads(parsed[0].record)
        return record

    def _open(self, message: str | None) -> list[int] | None:
        """Reset the environment, and return the first prompt, if there is anything to answer."""
        try:
            record = self._record(message)
        except (BadRow, UnclearColumns) as error:
            raise UserError(f"--row: {error}.") from None
        observation = self.workplace.reset(record["columns"] | {"prompt": record["as_written"]})
        opening = with_observation(record["prompt"], observation)
        assert isinstance(opening, list)
        if opening[-1] == prompt_rows.NO_PROMPT:
            console.notice("neither --row nor the environment's reset has given a prompt, so type a message")
            return None
        if message is None or observation:
            self.display.aside("user", str(opening[-1]["content"]))
        opening[-1] = opening[-1] | {"content": self.model.images.take() + opening[-1]["content"]}
        return self._begin(opening, record.get(TEMPLATE_KWARGS))

    def _begin(self, turns: list[Message], template_kwargs: Json | None) -> list[int]:
        row = self.model.row_of(turns)._replace(tools=self.tools, template_kwargs=template_kwargs)
        self.transcript = Transcript(self.model.encoder.chat, row)
        return self.transcript.opening_ids()

    def _prompt_with_images(self, message: str) -> list[int]:
        """The conversation is rendered anew, because the first image may have changed the chat template."""
        assert self.transcript is not None and self.last_turn is not None
        row = self.transcript.row
        question = {"role": "user", "content": self.model.images.take() + message}
        turns = [*row.prompt, *self.transcript.messages, self.last_turn.message, question]
        return self._begin(turns, row.template_kwargs)

    def _images_in(self, prompt: list[int]) -> tuple[ImageSpan, ...]:
        assert self.transcript is not None
        return self.model.images_in(prompt, self.transcript.row)

    def _prompt_after(self, replies: list[Message]) -> list[int]:
        assert self.transcript is not None and self.last_turn is not None
        return self.transcript.extend(*self.last_turn, replies).prompt

    def _play(self, prompt: list[int]) -> None:
        """Sample turns and run their calls, until one has none."""
        parser = self.model.parser
        for rounds in itertools.count():
            sampled = self.model.generate(prompt, self.display.write, self._images_in(prompt))
            if not sampled:  # Every later prompt would be too long as well.
                self.is_full = True
                return
            message = parser.parse(prompt, sampled, self.tools)
            self.last_turn = _Turn(prompt, sampled, message)
            calls = message.get("tool_calls") or []
            is_malformed = bool(self.tools) and parser.has_broken_call(message)
            is_answer = not calls and not is_malformed
            self.display.end_turn(is_answer)
            self.model.mention_truncation(sampled)
            is_truncated = sampled[-1] not in self.model.stops
            if is_answer or is_truncated:
                return
            if rounds == self.setup.most_call_rounds:
                console.notice(
                    f"after {console.counted(rounds, 'round')} of tool calls, these were not run "
                    "(see --max_tool_calling_iterations)"
                )
                return
            results = self.workplace.run(calls)
            if is_malformed:
                results.append(malformed_call())
            replies = [result.message for result in results]
            for reply in replies:
                self.display.aside(reply["name"], reply["content"])
            prompt = self._prompt_after(replies)

    def answer(self, message: str | None) -> None:
        """Answer the person's message. None begins a new conversation with the row's own prompt."""
        if message is None:
            self.clear()
        if self.is_full:
            console.notice("the conversation is too long to go on. Start anew with /clear")
            return
        try:
            if self.last_turn is None:
                prompt = self._open(message)
            elif message and self.model.images.pending:
                prompt = self._prompt_with_images(message)
            else:
                prompt = self._prompt_after([{"role": "user", "content": message}])
            if prompt:
                self._play(prompt)
        except (BadRow, TemplateLimit) as error:
            raise UserError(f"{error}.") from None
