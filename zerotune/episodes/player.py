"""Play one episode: sample a turn, let the tools or the environment answer it, and go on until one of them ends."""

import functools
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import xxhash

from zerotune.data.chat.encoder import ChatEncoder
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.chat.template import TemplateLimit
from zerotune.data.encode import Encoder
from zerotune.data.example import Example
from zerotune.data.images import unmark
from zerotune.data.images.record import ImageSpan, locate
from zerotune.data.prompt_rows import NO_PROMPT
from zerotune.episodes.environment import ToolResult, Workplace, malformed_call
from zerotune.episodes.episode import Episode, EpisodeRules, Trace
from zerotune.episodes.transcript import Transcript
from zerotune.episodes.turn import Completion, Generate, TurnRequest
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.preprocess.fields import TEMPLATE_KWARGS
from zerotune.preprocess.images import image_mark
from zerotune.preprocess.shapes import ParsedRow

_MOST_CHARACTERS_PER_TOKEN = 256


class EpisodeStart(NamedTuple):
    """All that decides an episode, apart from the weights and the environment."""

    example: Example
    prompt_ids: list[int]
    seed: int


class Channel(NamedTuple):
    """An episode's way to the sampler."""

    generate: Generate
    outside: Callable[[], AbstractContextManager[None]]
    """It wraps the user's code."""


def with_observation(prompt: str | list[Json], observation: str) -> str | list[Json]:
    """The prompt with the text of an environment's `reset` appended to its last message."""
    if isinstance(prompt, str):
        return prompt + observation
    *earlier, last = prompt
    content = last["content"]
    if isinstance(content, list):
        return [*earlier, last | {"content": [*content, {"type": "text", "text": observation}]}]
    return [*earlier, last | {"content": content + observation}]


def _seed_of_turn(seed: int, turn: int) -> int:
    if not turn:
        return seed
    return xxhash.xxh3_64_intdigest(str(turn).encode(), seed)


def _add_tokens(episode: Episode, request: TurnRequest, completion: Completion) -> None:
    """A turn continues the last sequence if its prompt does, and otherwise begins another."""
    prompt = request.prompt
    spans = []
    if episode.traces and list(prompt[: len(episode.traces[-1].ids)]) == episode.traces[-1].ids:
        spans = episode.traces.pop().spans
    ids = [*prompt, *completion.ids]
    episode.traces.append(Trace(ids, [*spans, (len(prompt), len(ids))], request.images))
    episode.completion_ids += completion.ids
    episode.logps += completion.logps
    episode.entropy += completion.entropy


class Player:
    """Plays the episodes of one run."""

    def __init__(
        self, encoder: Encoder, stop_ids: Sequence[int], rules: EpisodeRules, max_new_tokens: int, longest: int
    ) -> None:
        """No sequence that an environment has added to gets more than `longest` tokens."""
        self.encoder = encoder
        self.stop_ids = stop_ids
        self.rules = rules
        self.max_new_tokens = max_new_tokens
        self.longest = longest
        self.check_prompt: Callable[[Sequence[int]], None] = lambda prompt: None
        """It may refuse the tokens that a tool or an environment has added."""

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        """It is made only for conversations. What a model or a tool has written is never refused as a row would be."""
        return ChatEncoder(self.encoder.text, replace(self.encoder.rules, checks_messages=False))

    @functools.cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser(self.encoder.chat, self.stop_ids)

    def _add_turn(self, episode: Episode, request: TurnRequest, completion: Completion) -> Json:
        _add_tokens(episode, request, completion)
        ids = completion.ids[:-1] if completion.ids[-1] in self.stop_ids else completion.ids
        text = self.encoder.tokenizer.decode(ids)
        if not self.rules.parses_completions:
            whole_text = text
            text = self.encoder.tokenizer.decode(ids, skip_special_tokens=True)
            episode.has_lost_special_tokens |= text != whole_text
        message = {"role": "assistant", "content": text}
        if self.rules.parses_completions and isinstance(episode.opening, list):
            message = self.parser.parse(request.prompt, completion.ids, episode.tools)
        episode.texts.append(text)
        episode.messages.append(message)
        if completion.is_truncated:
            episode.ending = "length"
        return message

    async def _replies(self, episode: Episode, message: Json, workplace: Workplace, rounds: int) -> list[Json]:
        """What answers a turn. `rounds` is the number of earlier turns that had calls."""
        calls = message.get("tool_calls") or []
        is_malformed = bool(episode.tools) and self.parser.has_broken_call(message)
        if not calls and not is_malformed:
            return await workplace.respond(message)
        if rounds == self.rules.most_call_rounds:
            episode.ending = "call_limit"
            return []
        results: list[ToolResult] = await workplace.run(calls)
        if is_malformed:
            results.append(malformed_call())
        failures = [result.failure for result in results if result.failure]
        episode.calls += len(results)
        episode.failures += len(failures)
        episode.first_failure = episode.first_failure or next(iter(failures), "")
        return [result.message for result in results]

    def _control_token_in(self, replies: list[Json]) -> str:
        text = "\n".join(reply["content"] for reply in replies)
        return next((token for token in self.chat.template.control_tokens if token in text), "")

    def _images_in(self, prompt: Sequence[int], row: ParsedRow, episode: Episode) -> tuple[ImageSpan, ...]:
        """The row's images, where they lie in this turn's prompt. A template may have moved them."""
        if self.encoder.images is None:
            return ()
        try:
            return locate(prompt, self.encoder.images.placeholder, self.chat.images_of(row, []))
        except ValueError:
            raise UserError(
                f"on {episode.origin}, a result or a reply holds {self.encoder.images.placeholder_token}, which stands "
                "for an image. Remove that string from the text in your tool."
            ) from None

    def _room(self, episode: Episode, prompt: Sequence[int], added: int = 0) -> int:
        """The most tokens that the next turn may have."""
        return min(self.max_new_tokens - len(episode.completion_ids) - added, self.longest - len(prompt))

    async def _converse(
        self, episode: Episode, start: EpisodeStart, record: Json, workplace: Workplace, channel: Channel
    ) -> None:
        with channel.outside():
            observation = await workplace.reset(episode.columns | {"prompt": episode.prompt})
        episode.prompt = with_observation(episode.prompt, observation) if observation else episode.prompt
        episode.opening = with_observation(episode.opening, observation)
        if episode.opening_messages[-1] == NO_PROMPT:
            raise UserError(
                f"{episode.origin} has no prompt, and the environment's reset has returned no text. Return the task "
                "from reset, or name its column with --columns prompt=COLUMN."
            )
        row = ParsedRow("single", episode.opening, [], episode.tools, template_kwargs=record.get(TEMPLATE_KWARGS))
        if processor := self.encoder.images:
            images = start.example.images
            row = row._replace(images={image_mark(image.digest): processor.in_a_row(image) for image in images})
        transcript = Transcript(self.chat, row)
        prompt = transcript.opening_ids() if observation else start.prompt_ids
        longest_prompt = min(self.encoder.rules.max_length or self.longest, self.longest - 1)
        if len(prompt) > longest_prompt:
            raise UserError(
                f"on {episode.origin}, the prompt has {len(prompt):,} tokens with the text of the environment's "
                f"reset. --max_length and the model's context allow {longest_prompt:,}. Shorten it, or raise that flag."
            )

        rounds = 0
        while True:
            self.check_prompt(prompt)
            seed = _seed_of_turn(start.seed, len(episode.texts))
            request = TurnRequest(prompt, seed, self._room(episode, prompt), self._images_in(prompt, row, episode))
            completion = await channel.generate(request)
            message = self._add_turn(episode, request, completion)
            if completion.is_truncated:
                return
            calls_before = episode.calls
            with channel.outside():
                replies = await self._replies(episode, message, workplace, rounds)
            if not replies:
                return
            rounds += episode.calls > calls_before
            characters = sum(len(reply["content"]) for reply in replies)
            if characters > _MOST_CHARACTERS_PER_TOKEN * self.max_new_tokens:  # This spares tokenizing a huge result.
                episode.ending = "no_room"
                return
            prompt, added = transcript.extend(prompt, completion.ids, message, replies)
            if self._room(episode, prompt, len(added)) < 1:
                episode.ending = "no_room"  # As in TRL, the replies are left out.
                return
            episode.spelled_control_token = episode.spelled_control_token or self._control_token_in(replies)
            episode.messages += replies
            episode.completion_ids += added

    async def play(self, start: EpisodeStart, workplace: Workplace | None, channel: Channel) -> Episode:
        """Without a workplace, nothing answers the first turn."""
        example = start.example
        record = json.loads(example.record)
        episode = Episode(
            source=example.origin.removesuffix(f" row {example.row}"),
            row=example.row,
            columns=record["columns"],
            tools=record["tools"],
            prompt=record["as_written"],
            opening=record["prompt"],
            is_conversation=workplace is not None or isinstance(record["as_written"], list),
        )
        if self.encoder.images:
            episode.columns = unmark.without_marks(episode.columns)
            episode.images = unmark.in_order(episode.opening_messages, example.images)
        if workplace is None:
            request = TurnRequest(start.prompt_ids, start.seed, self.max_new_tokens, example.sequences[0].images)
            self._add_turn(episode, request, await channel.generate(request))
            return episode

        workplace.origin = episode.origin
        try:
            await self._converse(episode, start, record, workplace, channel)
        except TemplateLimit as error:
            raise UserError(f"in an episode of {episode.origin}, {error}. {error.advice}.") from None
        with channel.outside():
            episode.environment_reward = await workplace.reward()
        if workplace.kind:
            episode.environment = workplace.kind.kind.__name__
        return episode
