"""Hold a chat's sequences in memory that is linear in the chat, although each repeats the history of the one before."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zerotune.data.chat.template import Rendered

_BLOCK = 1 << 14


def common_characters(first: str, second: str) -> int:
    """The length of the common prefix. `os.path.commonprefix` would compare one character at a time."""
    shorter = min(len(first), len(second))
    start = 0
    while start + _BLOCK <= shorter and first.startswith(second[start : start + _BLOCK], start):
        start += _BLOCK

    def differ_up_to(index: int) -> bool:
        return not first.startswith(second[start : index + 1], start)

    return start + bisect.bisect_left(range(start, min(shorter, start + _BLOCK)), True, key=differ_up_to)


class _Edit(NamedTuple):
    """What makes a sequence of the one before."""

    kept: int
    """The number of characters that both start with."""
    added: str
    spans: list[tuple[int, int]]


class RenderedSequences:
    """The sequences of one answer, of which only the last is held whole."""

    def __init__(self, sequences: Iterable[Rendered] = ()) -> None:
        self._edits: list[_Edit] = []
        self.last_text = ""
        for sequence in sequences:
            self.append(sequence)

    def append(self, sequence: Rendered) -> None:
        """Add a sequence at the end."""
        kept = common_characters(self.last_text, sequence.text) if self._edits else 0
        self._edits.append(_Edit(kept, sequence.text[kept:], sequence.spans))
        self.last_text = sequence.text

    def __len__(self) -> int:
        return len(self._edits)

    def __iter__(self) -> Iterator[Rendered]:
        text = ""
        for edit in self._edits:
            text = text[: edit.kept] + edit.added
            yield Rendered(text, edit.spans)

    @property
    def new_texts(self) -> list[str]:
        """What each sequence has beyond its common prefix with the one before."""
        return [edit.added for edit in self._edits]
