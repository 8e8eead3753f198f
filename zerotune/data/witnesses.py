"""One training row of each kind, kept as a client would send it, so that an export's template can be checked."""

import json
from array import array
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import xxhash

from zerotune.data.chat.encoder import ChatEncoder
from zerotune.data.images.record import RowImage
from zerotune.preprocess.fields import Message, Row
from zerotune.preprocess.shapes import ParsedRow, has_headings

_MOST_KINDS = 32
_MOST_CHARACTERS = 2_000_000


def digest_of(ids: Iterable[int]) -> str:
    """A digest of a prompt's tokens."""
    return xxhash.xxh3_64_hexdigest(array("i", ids).tobytes())


@dataclass
class Witness:
    """A request, and the prompt that was trained for it."""

    row: int
    messages: list[Message]
    tools: list[Row]
    kwargs: Row
    """The template's variables that the row sets."""
    prompt_digest: str
    has_headings: bool
    rows: int = 1
    """How many rows are of this kind."""
    images: dict[str, RowImage] = field(default_factory=dict)
    """By their marks in the messages, each with the one token that a template writes for it."""


def unexpanded(images: Mapping[str, RowImage]) -> dict[str, RowImage]:
    """The images as a chat template alone writes them."""
    return {mark: image._replace(text=image.token) for mark, image in images.items()}


def _kind_of_instruction(parsed: ParsedRow) -> Hashable:
    turns = parsed.prompt.turns
    instruction = parsed.prompt.instruction
    given = turns[-1]["content"].removeprefix(instruction).removeprefix("\n\n")
    paragraphs = any("\n\n" in turn["content"] for turn in turns[:-1])
    return turns[0]["role"], len(turns) > 2, paragraphs, bool(given), "\n\n" in instruction, "\n\n" in given


def _kind_of_chat(parsed: ParsedRow, remarks: set[str]) -> Hashable:
    turns = parsed.prompt + (parsed.answers[0] if parsed.answers else [])
    keys = frozenset(key for turn in turns for key in turn)
    extras = (bool(parsed.tools), bool(parsed.images), str(parsed.template_kwargs))
    return turns[0]["role"], len(turns) > 3, keys, extras, frozenset(remarks)


class Witnesses:
    """Collects the witnesses of one file into a list."""

    def __init__(self, collected: list[Witness]) -> None:
        self.collected = collected
        self._by_kind: dict[Hashable, Witness] = {}
        self._characters = 0

    def _add(self, kind: Hashable, row: int, parsed: ParsedRow, messages: list[Message], ids: Iterable[int]) -> None:
        # A Parquet file may hold values that JSON has not, and the cache stores a witness as JSON.
        text = json.dumps([messages, parsed.tools, parsed.template_kwargs or {}], default=str)
        # The first is kept whatever its size, because with none the export's template would go unchecked.
        if self.collected and self._characters + len(text) > _MOST_CHARACTERS:
            return
        self._characters += len(text)
        messages, tools, kwargs = json.loads(text)
        witness = Witness(row, messages, tools, kwargs, digest_of(ids), has_headings(parsed.prompt))
        witness.images = unexpanded(parsed.images)
        self._by_kind[kind] = witness
        self.collected.append(witness)

    def _is_wanted(self, kind: Hashable) -> bool:
        if kind in self._by_kind:
            self._by_kind[kind].rows += 1
            return False
        return len(self._by_kind) < _MOST_KINDS

    def see_instruction(self, row: int, parsed: ParsedRow, prompt: Iterable[int]) -> None:
        """Take note of a row that is trained on with Alpaca's headings, after these tokens."""
        kind = _kind_of_instruction(parsed)
        if self._is_wanted(kind):
            self._add(kind, row, parsed, parsed.prompt.turns, prompt)

    def see_chat(
        self, row: int, parsed: ParsedRow, prompt: Iterable[int], remarks: set[str], chat: ChatEncoder
    ) -> None:
        """Take note of a conversation whose last learned turn follows these tokens."""
        kind = _kind_of_chat(parsed, remarks)
        if self._is_wanted(kind):
            messages = chat.last_request(parsed)
            if any(message["role"] == "user" for message in messages):  # No request is answered by a greeting.
                self._add(kind, row, parsed, messages, prompt)
