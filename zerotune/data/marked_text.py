"""A sequence as text for a terminal, with its loss mask marked and, if it is long, without its middle."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zerotune import console
from zerotune.data.example import TokenSequence
from zerotune.data.images.record import ImageSpan
from zerotune.data.prefixes import Ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LONGEST_UNABRIDGED = 8192
"""Up to this many tokens, nothing is left out."""
_RUNS_AT_EACH_END = 4
_TOKENS_AT_EACH_END = 128
_CONTEXT_TOKENS = 16
_BYTES_PER_CHARACTER = 4
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class _Stretch(NamedTuple):
    start: int
    end: int
    is_shown: bool = True
    image: int = 0
    """If these are an image's tokens, its number in the sequence, from 1."""


def _runs(sequence: TokenSequence, start: int) -> list[_Stretch]:
    """From `start` on, the stretches of tokens that are all in the loss or all out of it."""
    mask = sequence.loss_mask[start:]
    if not len(mask):
        return []
    changes = start + 1 + np.flatnonzero(mask[1:] != mask[:-1])
    bounds = [start, *changes.tolist(), len(sequence)]
    return list(itertools.starmap(_Stretch, itertools.pairwise(bounds)))


def _abridged(runs: list[_Stretch]) -> list[_Stretch]:
    """The first and the last runs, and both ends of each, since that is where a loss mask goes wrong."""
    middle = runs[_RUNS_AT_EACH_END:-_RUNS_AT_EACH_END]
    if middle:
        gap = _Stretch(middle[0].start, middle[-1].end, is_shown=False)
        runs = [*runs[:_RUNS_AT_EACH_END], gap, *runs[-_RUNS_AT_EACH_END:]]
    stretches = []
    for run in runs:
        gap = _Stretch(run.start + _TOKENS_AT_EACH_END, run.end - _TOKENS_AT_EACH_END, is_shown=False)
        if run.is_shown and gap.end - gap.start > _TOKENS_AT_EACH_END:
            stretches += [_Stretch(run.start, gap.start), gap, _Stretch(gap.end, run.end)]
        else:
            stretches.append(run)
    return stretches


def _around_images(stretch: _Stretch, images: Sequence[ImageSpan]) -> list[_Stretch]:
    """The stretch in pieces, each of which is either text or one image."""
    if not stretch.is_shown:
        return [stretch]
    pieces = []
    position = stretch.start
    for number, span in enumerate(images, 1):
        start = max(span.start, stretch.start)
        end = min(span.end, stretch.end)
        if start < end:
            pieces += [_Stretch(position, start), _Stretch(start, end, image=number)]
            position = end
    pieces.append(_Stretch(position, stretch.end))
    return [piece for piece in pieces if piece.start < piece.end]


def _decoded(tokenizer: "PreTrainedTokenizerBase", ids: Ids, start: int, end: int) -> str:
    text = tokenizer.decode(ids[start:end].tolist(), clean_up_tokenization_spaces=False)
    if end < len(ids):  # A character whose bytes are split among tokens is shown with the token that completes it.
        return text.rstrip(_INCOMPLETE)
    return text


def _start_of_character(tokenizer: "PreTrainedTokenizerBase", ids: Ids, position: int) -> int:
    """The token at `position` or just before it that starts a character, if there is one.

    With byte fallback, a text that starts or ends inside a character has all the bytes beside it garbled too.
    """
    for start in range(position, max(0, position - _BYTES_PER_CHARACTER), -1):
        for end in range(start + 1, start + 1 + _BYTES_PER_CHARACTER):
            if not tokenizer.decode(ids[start:end].tolist()).startswith(_INCOMPLETE):
                return start
    return position


def _text(tokenizer: "PreTrainedTokenizerBase", ids: Ids, stretch: _Stretch) -> str:
    """The tokens are decoded after a few of those before, because on their own they may lose a leading space."""
    bounds = (max(0, stretch.start - _CONTEXT_TOKENS), stretch.start, stretch.end)
    since, start, end = (_start_of_character(tokenizer, ids, position) for position in bounds)
    before = _decoded(tokenizer, ids, since, start)
    return _decoded(tokenizer, ids, since, end)[len(before) :]


def _marked(text: str, is_learned: bool, colour: bool) -> str:
    if colour:
        return f"\033[{'1;32' if is_learned else '2'}m{text}\033[0m"
    return f"⟦{text}⟧" if is_learned else text


def marked_text(
    tokenizer: "PreTrainedTokenizerBase", sequence: TokenSequence, colour: bool, start: int = 0, abridges: bool = False
) -> str:
    """The text from the token `start` on, with its targets in green or in brackets, and each image folded."""
    stretches = _runs(sequence, start)
    of_images = sum(span.end - span.start for span in sequence.images if span.start >= start)
    if abridges and len(sequence) - start - of_images > LONGEST_UNABRIDGED:
        stretches = _abridged(stretches)
    stretches = [piece for stretch in stretches for piece in _around_images(stretch, sequence.images)]
    parts = []
    for stretch in stretches:
        mask = sequence.loss_mask[stretch.start : stretch.end]
        if stretch.image:
            parts.append(_marked(f"[image {stretch.image}: {console.counted(len(mask), 'token')}]", mask[0], colour))
        elif stretch.is_shown:
            text = console.printable(_text(tokenizer, sequence.input_ids, stretch))
            parts.append(_marked(text, mask[0], colour))
        else:
            parts.append(f"\n[... {len(mask):,} tokens not shown; {np.count_nonzero(mask):,} of them in the loss]\n")
    return "".join(parts)
