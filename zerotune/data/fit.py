"""Truncate a row's tokens to the length limits and make an example of them, or say why the row is dropped."""

from dataclasses import dataclass

import numpy as np

from zerotune.data.encode import Encoded
from zerotune.data.example import CHOSEN, REJECTED, Example, TokenSequence
from zerotune.preprocess.shapes import ParsedRow, as_turns


class Dropped(Exception):
    """A readable row that would teach nothing. The argument is a key of `counts.DROPS`."""


def check_answers(sample: ParsedRow) -> None:
    """Raise `Dropped` if one of the row's answers is empty."""
    for answer in sample.answers:
        turns = as_turns(answer, "assistant")
        said = [turn["content"].strip() or turn.get("tool_calls") for turn in turns if turn["role"] == "assistant"]
        if not any(said):
            raise Dropped("empty_answer")


def truncated_on_the_left(ids: list[int], limit: int, bos: int | None) -> list[int]:
    """The last tokens, at most `limit` of them. A BOS token at the start is kept."""
    kept = ids[:1] if ids[0] == bos and limit > 1 else []
    return ids if len(ids) <= limit else kept + ids[len(ids) - limit + len(kept) :]


@dataclass(frozen=True)
class Limits:
    """The limits on an example's length, in tokens."""

    max_length: int
    max_prompt_length: int | None
    bos: int | None

    def _prompt(self, answers: list[Encoded], remarks: set[str]) -> tuple[list[int], int]:
        """The prompt after truncation, and its length before that."""
        length = max(1, min(answer.spans[0][0] for answer in answers))  # Nothing can predict the very first token.
        # The chat template may have written the end of the prompt differently for different answers.
        while any(answer.ids[:length] != answers[0].ids[:length] for answer in answers[1:]):
            length -= 1
        if length == 0:
            raise Dropped("no_prompt")
        prompt = answers[0].ids[:length]
        if self.max_prompt_length and length > self.max_prompt_length:
            remarks.add("prompt_cut")
            return truncated_on_the_left(prompt, self.max_prompt_length, self.bos), length
        return prompt, length

    def fit(self, answers: list[Encoded], label: bool | None, control: list[int], remarks: set[str]) -> Example:
        """One example with a sequence for each answer. The `control` tokens go between the prompt and the answer."""
        is_pair = len(answers) == 2
        if is_pair and answers[0] == answers[1]:
            raise Dropped("identical_pair")
        if not all(answer.spans for answer in answers):
            raise Dropped("empty_answer")
        prompt, start = self._prompt(answers, remarks)
        prompt += control
        stop = start + max(0, self.max_length - len(prompt))
        sequences = []
        for answer, side in zip(answers, (CHOSEN, REJECTED) if is_pair else [""] * len(answers), strict=True):
            mask = bytearray(len(answer.ids))
            for first, end in answer.spans:
                mask[first:end] = b"\1" * (end - first)
            if 1 not in mask[start:stop]:
                raise Dropped("too_long" if 1 in mask[stop:] else "empty_answer")
            if 1 in mask[stop:]:
                remarks.add("answer_cut")
            loss_mask = np.frombuffer(bytearray(len(prompt)) + mask[start:stop], bool)
            sequences.append(TokenSequence(np.array(prompt + answer.ids[start:stop], np.int32), loss_mask, side))
        if is_pair and answers[0].ids[start:stop] == answers[1].ids[start:stop]:
            raise Dropped("identical_once_cut")
        return Example(tuple(sequences), len(prompt), label)
