"""Truncate a row's tokens to the length limits and make an example of them, or say why the row is dropped."""

import itertools
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zerotune.data.encode import Answer
from zerotune.data.example import CHOSEN, REJECTED, Example, TokenSequence
from zerotune.data.images.record import ImageSpan
from zerotune.data.prefixes import common_length
from zerotune.data.text import Encoded
from zerotune.preprocess.fields import Dropped, Message
from zerotune.preprocess.shapes import ParsedRow

NO_LIMIT = 1 << 30


def _assistant_replies(turns: list[Message]) -> bool:
    replies = [turn for turn in turns if turn["role"] == "assistant"]
    return any(reply["content"].strip() or reply.get("tool_calls") for reply in replies)


def check_answers(sample: ParsedRow) -> None:
    """Raise `Dropped` if one of the row's answers is empty."""
    for answer in sample.answers:
        if isinstance(answer, list):
            is_empty = not _assistant_replies(answer)
        elif isinstance(answer, str):
            is_empty = not answer.strip()
        else:
            is_empty = not answer.ids
        if is_empty:
            raise Dropped("empty_answer")


def truncated_on_the_left(ids: list[int], limit: int, bos: int | None) -> list[int]:
    """The last tokens, at most `limit` of them. A BOS token at the start is kept."""
    excess = len(ids) - limit
    if excess <= 0:
        return ids
    if ids[0] == bos and limit > 1:
        return ids[:1] + ids[excess + 1 :]
    return ids[excess:]


def _as_arrays(encoded: Encoded, side: str) -> TokenSequence:
    mask = np.zeros(len(encoded.ids), bool)
    for start, end in encoded.spans:
        mask[start:end] = True
    return TokenSequence(np.frombuffer(encoded.ids, np.int32), mask, side)


def _shared_length(sequences: Sequence[Encoded], most: int) -> int:
    """The number of tokens, up to `most`, that all the sequences start with."""
    first = sequences[0].ids[:most]
    shared = most
    for sequence in sequences[1:]:
        other = sequence.ids[:most]
        if other != first:  # They are usually equal, which is quicker to see without NumPy.
            shared = min(shared, common_length(np.array(first), np.array(other)))
    return shared


def _all_sequences(answers: list[Answer]) -> list[Encoded]:
    return list(itertools.chain.from_iterable(answers))


def _longest(answer: Answer) -> int:
    return max(len(sequence.ids) for sequence in answer)


def _token_ids(answer: Answer) -> list["array[int]"]:
    return [sequence.ids for sequence in answer]


def _turns_within(answer: Answer, limit: int) -> Answer:
    """The sequences, each ending with the last of its turns that fits whole. One with no such turn is left out."""
    kept = []
    for ids, spans in answer:
        fitting = [(start, end) for start, end in spans if end <= limit]
        if fitting:
            _, last_end = fitting[-1]
            if last_end < len(ids):  # Even a slice of everything would be a copy.
                ids = ids[:last_end]
            kept.append(Encoded(ids, fitting))
    return kept


@dataclass(frozen=True)
class Limits:
    """The limits on a sequence's length, in tokens."""

    max_length: int
    max_prompt_length: int | None
    bos: int | None
    per_turn: bool = True
    """Whether the turns of a chat are kept whole, and may each have a prompt of their own."""
    document_length: int = NO_LIMIT
    opening: tuple[int, ...] = ()
    """The tokens that the model expects at the start of any text, such as a BOS."""
    drops_long_rows: bool = False

    def _with_prompt(self, sequence: Encoded, length: int, control: list[int]) -> Encoded:
        """Truncate the first `length` tokens on the left, and put the control tokens before the first target."""
        ids = sequence.ids
        span_start, span_end = sequence.spans[0]
        first_target = max(length, span_start)  # No token of the prompt is a target, even if a span covers it.
        removed = 0
        if self.max_prompt_length:
            removed = max(0, length - self.max_prompt_length)
        if removed or control:
            prompt = truncated_on_the_left(ids[:length].tolist(), length - removed, self.bos)
            ids = array("i", prompt) + ids[length:first_target] + array("i", control) + ids[first_target:]
        elif first_target == span_start and span_start < span_end:
            return sequence

        shift = len(control) - removed
        spans = []
        for start, end in sequence.spans:
            start = max(start, first_target)
            if start < end:
                spans.append((start + shift, end + shift))
        return Encoded(ids, spans)

    def _truncated(self, answer: Answer, cuts: Counter[str]) -> Answer:
        """Leave out the turns that do not fit. Only if none fits is the first one truncated."""
        limit = self.max_length
        answer = [sequence for sequence in answer if sequence.spans]
        if not answer:
            raise Dropped("empty_answer")
        all_targets_fit = all(spans[-1][1] <= limit for _, spans in answer)
        if all_targets_fit:
            # What follows the last target is not in the loss, so truncating it is not reported.
            for index, (ids, spans) in enumerate(answer):
                if len(ids) > limit:
                    answer[index] = Encoded(ids[:limit], spans)
            return answer
        if self.drops_long_rows:
            raise Dropped("long_row")
        if self.per_turn:
            kept = _turns_within(answer, limit)
            if kept:
                cuts["turns_dropped"] += _longest(answer) - _longest(kept)
                return kept
        first = answer[0]
        first_target, _ = first.spans[0]
        if first_target >= limit:
            raise Dropped("too_long")
        cuts["answer_cut"] += _longest(answer) - limit
        return [Encoded(first.ids[:limit], first.spans)]

    def pieces(self, document: Encoded) -> list[Encoded]:
        """A document in consecutive pieces, in which each of its tokens but the first is learned once.

        A sequence's first token cannot be a target. So a piece begins with the document's BOS or, if there is none,
        with the last token of the piece before.
        """
        ids = document.ids
        opening = array("i", self.opening)
        has_opening = 0 < len(opening) < self.document_length and ids[: len(opening)] == opening
        given = len(opening) if has_opening else 1
        room = self.document_length - given
        pieces = []
        for start in range(given, len(ids), room):
            context = opening if has_opening else ids[start - 1 : start]
            piece = context + ids[start : start + room]
            pieces.append(Encoded(piece, [(0, len(piece))]))
        return pieces

    def fit_prompt(self, ids: list[int], images: tuple[ImageSpan, ...], record: bytes, cuts: Counter[str]) -> Example:
        """An example that is only a prompt."""
        if self.max_prompt_length and len(ids) > self.max_prompt_length:
            if images:
                raise Dropped("image_cut")
            cuts["prompt_cut"] += len(ids) - self.max_prompt_length
            ids = truncated_on_the_left(ids, self.max_prompt_length, self.bos)
        if len(ids) > self.max_length:
            raise Dropped("long_prompt")
        sequence = TokenSequence(np.array(ids, np.int32), loss_mask=np.zeros(len(ids), bool), images=images)
        return Example((sequence,), len(ids), record=record)

    def _prompt_length(self, answers: list[Answer]) -> int:
        """The number of tokens in the prompt that all answers share, before it is truncated."""
        sequences = _all_sequences(answers)
        first_target = min(sequence.spans[0][0] for sequence in sequences)
        length = max(1, first_target)  # Nothing can predict the very first token.
        if not self.per_turn or length == 1:
            # The chat template may have written the end of the prompt differently for different answers.
            length = _shared_length(sequences, length)
        return length

    def fit(self, answers: list[Answer], label: bool | None, control: list[int], cuts: Counter[str]) -> Example:
        """One example with the sequences of all answers.

        The `control` tokens go between the prompt and the answer. `cuts` counts the truncated tokens by their remark.
        """
        is_pair = len(answers) == 2
        if not all(answer and answer[0].spans for answer in answers):
            raise Dropped("all_masked")
        if is_pair and answers[0] == answers[1]:
            raise Dropped("identical_pair")
        length = self._prompt_length(answers)
        if length == 0:
            raise Dropped("no_prompt")
        kept_length = length
        if self.max_prompt_length and length > self.max_prompt_length:
            cuts["prompt_cut"] += length - self.max_prompt_length
            kept_length = self.max_prompt_length

        fitted = []
        for answer in answers:
            with_prompts = [self._with_prompt(sequence, length, control) for sequence in answer]
            fitted.append(self._truncated(with_prompts, cuts))
        if is_pair and _token_ids(fitted[0]) == _token_ids(fitted[1]):
            raise Dropped("identical_once_cut")

        # The turns of a chat may each have a prompt of their own, so only what they really share counts.
        prompt_length = _shared_length(_all_sequences(fitted), kept_length + len(control))
        sides = [CHOSEN, REJECTED] if is_pair else [""] * len(fitted)
        sequences = []
        for answer, side in zip(fitted, sides, strict=True):
            for sequence in answer:
                sequences.append(_as_arrays(sequence, side))
        return Example(tuple(sequences), prompt_length, label)
