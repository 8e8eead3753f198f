"""The record of an episode. It holds only what JSON can, because ranks exchange it and checkpoints may store it."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from zerotune.data.example import TokenSequence
from zerotune.data.images import unmark
from zerotune.data.images.record import ImageSpan, StoredImage
from zerotune.formats import Ending, Json


def as_json(value: object) -> Any:
    """A copy of the user's value that JSON can hold and a tokenizer can read. Other objects become their text."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return json.loads(text.encode(errors="replace"))


class EpisodeRules(NamedTuple):
    """How episodes are read and limited, beyond the rules of sampling."""

    parses_completions: bool = False
    """Whether a turn keeps its special tokens, and its message has its reasoning and tool calls apart."""
    most_call_rounds: int | None = None
    tool_timeout: float = 0.0
    has_concurrent_tools: bool = True


class Trace(NamedTuple):
    """One sequence of an episode. An episode has another wherever the chat template rewrites its history."""

    ids: list[int]
    spans: list[tuple[int, int]]
    """The ranges of tokens that were sampled, one for each turn."""
    images: tuple[ImageSpan, ...] = ()

    def as_sequence(self, episode: int | None = None) -> TokenSequence:
        """Exactly the sampled tokens are targets."""
        loss_mask = np.zeros(len(self.ids), bool)
        for start, end in self.spans:
            loss_mask[start:end] = True
        return TokenSequence(np.array(self.ids, np.int32), loss_mask, episode=episode, images=self.images)


@dataclass
class Episode:
    """A prompt and all that followed it. A completion is an episode of one turn."""

    source: str
    row: int
    columns: Json
    tools: list[Json]
    prompt: str | list[Json]
    """As the row has it, with whatever the environment's `reset` has added."""
    opening: str | list[Json]
    """The same as the model is given it, which may be a conversation where the row has a text."""
    is_conversation: bool
    """Whether the reward functions get messages and not a text."""
    messages: list[Json] = field(default_factory=list)
    """Those after the prompt."""
    texts: list[str] = field(default_factory=list)
    """Each turn as it was sampled, without its stop token."""
    completion_ids: list[int] = field(default_factory=list)
    """All turns, and the tokens between them."""
    traces: list[Trace] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    """The sampler's, for each sampled token."""
    entropy: float = 0.0
    """The sum over those tokens."""
    ending: Ending = "stop"
    calls: int = 0
    failures: int = 0
    first_failure: str = ""
    environment: str | None = None
    """The name of its class."""
    environment_reward: float | None = None
    has_lost_special_tokens: bool = False
    spelled_control_token: str = ""
    """One that a result or a reply has in its text."""
    images: list[StoredImage] = field(default_factory=list)
    """Those of the prompt, in order. `opening` has a mark for each."""

    @property
    def origin(self) -> str:
        return f"{self.source} row {self.row}"

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    @property
    def is_truncated(self) -> bool:
        return self.ending == "length"

    @property
    def sampled_tokens(self) -> int:
        return len(self.logps)

    @property
    def opening_messages(self) -> list[Json]:
        if isinstance(self.opening, str):
            return [{"role": "user", "content": self.opening}]
        return self.opening

    @property
    def saved_opening(self) -> list[Json]:
        """The prompt's messages as a run's files have them, with a reference to each image."""
        if not self.images:
            return self.opening_messages
        return [unmark.with_references(turn, self.images) for turn in self.opening_messages]
