"""Encoded answers -> one example that fits the length limits, or the reason why there is none."""

from dataclasses import dataclass
from typing import NamedTuple

from zerotune.data.encode import Encoded
from zerotune.preprocess.shapes import Sample, as_turns


class Dropped(Exception):
    """A readable row that would teach nothing. The argument is a key of `counts.DROPS`."""


class Tokens(NamedTuple):
    """An example as it is stored: the context, then each continuation, end to end."""

    ids: list[int]
    learned: bytearray
    context: int
    first: int
    """The length of the first continuation. What remains after it is the second."""
    label: bool | None


def check_answers(sample: Sample) -> None:
    for answer in sample.answers:
        turns = as_turns(answer, "assistant")
        said = [turn["content"].strip() or turn.get("tool_calls") for turn in turns if turn["role"] == "assistant"]
        if not any(said):
            raise Dropped("empty_answer")


@dataclass(frozen=True)
class Limits:
    max_length: int
    max_prompt_length: int | None
    bos: int | None

    def fit(self, sides: list[Encoded], label: bool | None, control: int | None, remarks: set[str]) -> Tokens:
        """`control` is conditional SFT's token, which goes between the prompt and the answer."""
        if len(sides) == 2 and sides[0] == sides[1]:
            raise Dropped("identical_pair")
        if not all(side.spans for side in sides):
            raise Dropped("empty_answer")
        start = max(1, min(side.spans[0][0] for side in sides))  # nothing predicts the very first token
        while sides[0].ids[:start] != sides[-1].ids[:start]:  # the template wrote the prompt differently for the two
            start -= 1
        if start == 0:
            raise Dropped("no_prompt")
        context = sides[0].ids[:start]
        if self.max_prompt_length and start > self.max_prompt_length:
            kept = context[:1] if context[0] == self.bos and self.max_prompt_length > 1 else []
            context = kept + context[start - self.max_prompt_length + len(kept) :]
            remarks.add("prompt_cut")
        context += [] if control is None else [control]

        stop = start + max(0, self.max_length - len(context))
        continuations, masks = [side.ids[start:stop] for side in sides], []
        for side in sides:
            mask = bytearray(len(side.ids))
            for a, b in side.spans:
                mask[a:b] = b"\1" * (b - a)
            if 1 not in mask[start:stop]:
                raise Dropped("too_long" if 1 in mask[stop:] else "empty_answer")
            if 1 in mask[stop:]:
                remarks.add("answer_cut")
            masks.append(mask[start:stop])
        if len(sides) == 2 and continuations[0] == continuations[1]:
            raise Dropped("identical_once_cut")
        ids = context + [token for each in continuations for token in each]
        return Tokens(ids, bytearray(len(context)) + b"".join(masks), len(context), len(continuations[0]), label)
