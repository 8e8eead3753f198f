"""How often a model makes the tool calls that the eval data expects.

The turns are read from the examples' tokens, since a stored run's data file may be gone. Each learned span is one
assistant turn, and the tokens before it are the prompt that the turn is served with.
"""

import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zerotune import console
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.corpus import Corpus
from zerotune.data.example import REJECTED, Example
from zerotune.data.images.record import ImageSpan
from zerotune.data.needs import Sampling
from zerotune.data.prefixes import Ids
from zerotune.episodes.turn import Completion, TurnRequest
from zerotune.formats import Json
from zerotune.inference.sampler import ModelSampler
from zerotune.model.loading.load import positions

_TIMES_THE_EXPECTED = 2
_SPARE_TOKENS = 64
_SOME_TOOLS = ({"type": "function", "function": {"name": ""}},)
"""The tokens do not keep a row's schemas, and calls that are written as plain JSON are parsed only if there are any."""


class ExpectedTurn(NamedTuple):
    """An assistant turn of the data that has tool calls."""

    prompt: Ids
    length: int
    calls: list[Json]
    images: tuple[ImageSpan, ...] = ()


def _learned_turns(example: Example) -> Iterator[tuple[Ids, Ids, tuple[ImageSpan, ...]]]:
    """The prompt, the tokens and the prompt's images of each turn that the data holds up as right."""
    if example.label is False:
        return
    for sequence in example.sequences:
        if sequence.side == REJECTED:
            continue
        edges = np.flatnonzero(np.diff(sequence.loss_mask, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            yield sequence.input_ids[:start], sequence.input_ids[start:end], sequence.images_before(start)


def expected_turns(corpus: Corpus, stop_ids: Sequence[int]) -> list[ExpectedTurn]:
    """The eval turns that have calls. One that has lost its end to --max_length is left out."""
    if not corpus.has_chats or corpus.spec.needs.sampling or corpus.spec.needs.is_scored:
        return []
    parser = ResponseParser(corpus.pipeline.encoder.chat, stop_ids)
    obstacle = None
    if parser.chat.rules.sequences != "per_turn":
        obstacle = "it needs the served prompts, which --chat_sequences per_turn gives"
    elif not parser.reads_calls:
        obstacle = "the calls that this chat template writes cannot be parsed"
    if obstacle:
        if corpus.has_tools:
            console.notice(f"tool-call accuracy is not measured, because {obstacle}")
        return []
    turns = []
    for key in corpus.eval:
        for prompt, ids, images in _learned_turns(corpus.pool[key]):
            if len(prompt) and ids[-1] in stop_ids:
                calls = parser.parse(prompt.tolist(), ids.tolist(), _SOME_TOOLS).get("tool_calls")
                if calls:
                    turns.append(ExpectedTurn(prompt, len(ids), calls, images))
    return turns


def _comparable(value: object) -> Hashable:
    """Equal for equal JSON values: 1 is 1.0, but it is not true, as it would be in Python."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(member)) for key, member in value.items())
    if isinstance(value, list):
        return "array", *map(_comparable, value)
    return isinstance(value, bool), value


def have_same_names(made: Sequence[Json], expected: Sequence[Json]) -> bool:
    """Whether each tool is called as often, in any order."""
    return Counter(call["function"]["name"] for call in made) == Counter(call["function"]["name"] for call in expected)


def are_same_calls(made: Sequence[Json], expected: Sequence[Json]) -> bool:
    """Whether the names and the arguments are the same, in any order of the calls."""

    def counted(calls: Sequence[Json]) -> Counter[Hashable]:
        return Counter((call["function"]["name"], _comparable(call["function"]["arguments"])) for call in calls)

    return counted(made) == counted(expected)


def _calls_made(parser: ResponseParser, request: TurnRequest, completion: Completion) -> list[Json]:
    """A turn that was truncated, or that also has a malformed call, is never right."""
    message = parser.parse(request.prompt, completion.ids, _SOME_TOOLS)
    if completion.is_truncated or parser.has_broken_call(message):
        return []
    return message.get("tool_calls") or []


def call_accuracy(
    sampler: ModelSampler, corpus: Corpus, turns: Sequence[ExpectedTurn], max_new_tokens: int | None, name: str
) -> dict[str, float]:
    """Generate each turn greedily, and compare its calls. All ranks call this. `name` is the model's, for a notice."""
    longest = sampler.room.cached_tokens
    longest = min(longest, positions(sampler.runner.model.model.config) or longest)
    requests = []
    for turn in turns:
        wanted = max_new_tokens or _TIMES_THE_EXPECTED * turn.length + _SPARE_TOKENS
        room = max(turn.length, longest - len(turn.prompt))
        requests.append(TurnRequest(turn.prompt.tolist(), 0, min(wanted, room), turn.images))
    most_tokens = max(request.max_new_tokens for request in requests)
    completions = sampler.sample(requests, Sampling(1, most_tokens, temperature=0))

    truncated = sum(completion.is_truncated for completion in completions)
    if truncated:
        console.notice(
            f"{name}: {truncated:,} of {console.counted(len(turns), 'turn')} reached the token limit, and count as "
            "wrong calls (see --tool_call_max_new_tokens)"
        )
    parser = ResponseParser(corpus.pipeline.encoder.chat, sampler.stops.ids)
    made = [_calls_made(parser, *pair) for pair in zip(requests, completions, strict=True)]
    expected = [turn.calls for turn in turns]
    return {
        "eval_tool_call_accuracy": statistics.fmean(map(are_same_calls, made, expected)),
        "eval_tool_name_accuracy": statistics.fmean(map(have_same_names, made, expected)),
    }
