"""Truncate a row's tokens to the length limits and make an example of them, or say why the row is dropped."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zerotune.data.encode import Answer
from zerotune.data.example import CHOSEN, REJECTED, Example, TokenSequence
from zerotune.data.prefixes import common_length
from zerotune.data.text import Encoded
from zerotune.preprocess.fields import Dropped
from zerotune.preprocess.shapes import ParsedRow


def check_answers(sample: ParsedRow) -> None:
    """Raise `Dropped` if one of the row's answers is empty."""
    for answer in sample.answers:
        if isinstance(answer, list):
            said = any(
                turn["content"].strip() or turn.get("tool_calls") for turn in answer if turn["role"] == "assistant"
            )
        else:
            said = bool(answer.strip() if isinstance(answer, str) else answer.ids)
        if not said:
            raise Dropped("empty_answer")


def truncated_on_the_left(ids: list[int], limit: int, bos: int | None) -> list[int]:
    """The last tokens, at most `limit` of them. A BOS token at the start is kept."""
    kept = ids[:1] if ids[0] == bos and limit > 1 else []
    return ids if len(ids) <= limit else kept + ids[len(ids) - limit + len(kept) :]


def _as_arrays(encoded: Encoded, side: str) -> TokenSequence:
    mask = np.zeros(len(encoded.ids), bool)
    for start, end in encoded.spans:
        mask[start:end] = True
    return TokenSequence(np.frombuffer(encoded.ids, np.int32), mask, side)


def _shared_length(sequences: Sequence[Encoded], most: int) -> int:
    """The number of tokens, up to `most`, that all the sequences start with."""
    first = sequences[0].ids[:most]
    different = (other.ids[:most] for other in sequences[1:] if other.ids[:most] != first)
    return min((common_length(np.array(first), np.array(ids)) for ids in different), default=most)


@dataclass(frozen=True)
class Limits:
    """The limits on a sequence's length, in tokens."""

    max_length: int
    max_prompt_length: int | None
    bos: int | None
    per_turn: bool = True
    """Whether the turns of a chat are kept whole, and may each have a prompt of their own."""

    def _with_prompt(self, sequence: Encoded, length: int, control: list[int]) -> Encoded:
        """Truncate the first `length` tokens on the left, and put the control tokens before the first target."""
        ids, first = sequence.ids, max(length, sequence.spans[0][0])
        removed = max(0, length - (self.max_prompt_length or length))
        if removed or control:
            prompt = truncated_on_the_left(ids[:length].tolist(), length - removed, self.bos)
            ids = array("i", prompt) + ids[length:first] + array("i", control) + ids[first:]
        elif first == sequence.spans[0][0] < sequence.spans[0][1]:
            return sequence
        shift = len(control) - removed
        return Encoded(
            ids, [(max(start, first) + shift, end + shift) for start, end in sequence.spans if end > max(start, first)]
        )

    def _truncated(self, answer: Answer, cuts: Counter[str]) -> Answer:
        """Leave out the turns that do not fit. Only if none fits is the first one truncated."""
        limit, answer = self.max_length, [sequence for sequence in answer if sequence.spans]
        if not answer:
            raise Dropped("empty_answer")
        if all(spans[-1][1] <= limit for _, spans in answer):
            return [Encoded(ids[:limit] if len(ids) > limit else ids, spans) for ids, spans in answer]
        fitting = [Encoded(ids, [span for span in spans if span[1] <= limit]) for ids, spans in answer]
        if self.per_turn and any(spans for _, spans in fitting):
            kept = [Encoded(ids[: spans[-1][1]], spans) for ids, spans in fitting if spans]
            cuts["turns_dropped"] += max(len(one.ids) for one in answer) - max(len(one.ids) for one in kept)
            return kept
        if answer[0].spans[0][0] >= limit:
            raise Dropped("too_long")
        cuts["answer_cut"] += max(len(one.ids) for one in answer) - limit
        return [Encoded(answer[0].ids[:limit], answer[0].spans)]

    def pieces(self, document: Encoded) -> list[Encoded]:
        """A document in consecutive pieces. Each begins with the last token of the one before, unlearned."""
        starts = range(0, len(document.ids) - 1, self.max_length - 1)
        return [Encoded(ids := document.ids[start : start + self.max_length], [(0, len(ids))]) for start in starts]

    def fit_prompt(self, ids: list[int], record: bytes, cuts: Counter[str]) -> Example:
        """An example that is only a prompt."""
        if self.max_prompt_length and len(ids) > self.max_prompt_length:
            cuts["prompt_cut"] += len(ids) - self.max_prompt_length
            ids = truncated_on_the_left(ids, self.max_prompt_length, self.bos)
        if len(ids) > self.max_length:
            raise Dropped("long_prompt")
        return Example((TokenSequence(np.array(ids, np.int32), np.zeros(len(ids), bool)),), len(ids), record=record)

    def fit(self, answers: list[Answer], label: bool | None, control: list[int], cuts: Counter[str]) -> Example:
        """One example with the sequences of all answers.

        The `control` tokens go between the prompt and the answer. `cuts` counts the truncated tokens by their remark.
        """
        is_pair = len(answers) == 2
        if not all(answer and answer[0].spans for answer in answers):
            raise Dropped("all_masked")
        if is_pair and answers[0] == answers[1]:
            raise Dropped("identical_pair")
        every = [sequence for answer in answers for sequence in answer]
        length = max(1, min(sequence.spans[0][0] for sequence in every))  # Nothing can predict the very first token.
        if not self.per_turn or length == 1:
            # The chat template may have written the end of the prompt differently for different answers.
            length = _shared_length(every, length)
        if length == 0:
            raise Dropped("no_prompt")
        if self.max_prompt_length and length > self.max_prompt_length:
            cuts["prompt_cut"] += length - self.max_prompt_length
        answers = [
            self._truncated([self._with_prompt(one, length, control) for one in answer], cuts) for answer in answers
        ]
        if is_pair and [one.ids for one in answers[0]] == [one.ids for one in answers[1]]:
            raise Dropped("identical_once_cut")
        sides = zip(answers, (CHOSEN, REJECTED) if is_pair else [""] * len(answers), strict=True)
        every = [sequence for answer in answers for sequence in answer]
        prompt_length = _shared_length(every, min(length, self.max_prompt_length or length) + len(control))
        return Example(tuple(_as_arrays(one, side) for answer, side in sides for one in answer), prompt_length, label)
