"""Check that a server has the trainer's policy, and that its log-probs mean what the trainer's do."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zerotune import console
from zerotune.data.example import Example
from zerotune.engine.build import ModelSetup
from zerotune.engine.runner import Runner
from zerotune.errors import UserError
from zerotune.inference.server.context import scaling_advice
from zerotune.inference.server.dialect import Query, ServerReply
from zerotune.inference.server.turns import TurnSampler

# Many tokens can follow each of these. Where only one can, all models would agree.
_TEXTS = (
    "The first thing that she noticed was",
    "Here is a list of",
    "One reason for this is that",
    "In the last ten years,",
    "My favorite way to spend a day is",
    "The program reads a file and",
    "Nobody in the village knew why",
    "To solve this problem, we",
)
_NEW_TOKENS = 16

# These are limits on the mean absolute difference between the server's and the trainer's log-probs, in nats.
# docs/servers.md has the differences that rounding makes.
_TOLERANCE = 0.35
_TOLERANCE_IN_4_BITS = 0.8
_HEADROOM = 2

_LEAST_MOVEMENT = 1e-3
"""A change of the trainer's log-probs below this, or below twice the difference from the server's, may be rounding."""
_STILL = 0.25
"""A server has ignored an update if its log-probs have changed by less than this share of the trainer's change."""
_FEWEST_COMMON_TOKENS = 16

_COLD = 0.5
_HOT = 2.0
"""vLLM accepts no higher temperature."""
_ONLY_THE_LIKELIEST = 1e-6
"""A top-p. With a top-k of 1, SGLang would take its greedy path, which ignores the temperature."""
_LEAST_EFFECT_OF_TEMPERATURE = 0.2
_CERTAIN = -1e-5


class _Scored(NamedTuple):
    """The probe's completions, with the server's log-probs in the replies and the trainer's beside them."""

    replies: list[ServerReply]
    trainer_logps: list[np.ndarray]

    @property
    def difference(self) -> float:
        server_logps = np.concatenate([reply.logps for reply in self.replies])
        return float(np.nanmean(np.abs(server_logps - np.concatenate(self.trainer_logps))))


def _common_length(first: ServerReply, second: ServerReply) -> int:
    """The log-probs of two replies to one prompt can be compared only as far as their tokens are the same."""
    length = 0
    for token, other in zip(first.ids, second.ids, strict=False):
        if token != other:
            break
        length += 1
    return length


class PolicyProbe:
    """Short completions of fixed prompts, with fixed seeds. The first rank samples them, and all ranks score them."""

    def __init__(self, turns: TurnSampler, setup: ModelSetup, trains: bool) -> None:
        self.turns = turns
        self.dialect = turns.policy.dialect
        self.setup = setup
        self.trains = trains
        self.prompts = [setup.tokenizer.encode(text)[: setup.longest // 2] for text in _TEXTS]
        self.new_tokens = min(_NEW_TOKENS, setup.longest // 2)
        self.tolerance = _TOLERANCE
        if setup.spec.load_in_4bit or self.dialect.is_usually_quantized:
            self.tolerance = _TOLERANCE_IN_4_BITS
        self.baseline: _Scored | None = None
        """The latest probe at which the server was seen to follow the trainer."""
        self.told_of_entropy = False

    async def check_tokenizer(self) -> None:
        """The same ids must be the same text on both sides."""
        tokenizer = self.setup.tokenizer
        ids = tokenizer.encode(" ".join(_TEXTS), add_special_tokens=False)
        ids = [token for token in ids if token not in tokenizer.all_special_ids]
        served = await self.dialect.connection.retrying(lambda: self.dialect.detokenize(ids))
        own = tokenizer.decode(ids)
        # Implementations of one tokenizer differ in the spaces that they restore.
        if served is not None and "".join(served.split()) != "".join(own.split()):
            raise UserError(
                f"{self.dialect} has another tokenizer than this run: it reads the tokens of {own[:30]!r} as "
                f"{served[:30]!r}. It serves {self.dialect.base.id}. Start it with {self.setup.spec.name}."
            )

    async def _replies(self, new_tokens: int, temperature: float, top_p: float = 1.0) -> list[ServerReply]:
        queries = [Query(prompt, seed, new_tokens, temperature, top_p) for seed, prompt in enumerate(self.prompts)]
        return await asyncio.gather(*map(self.turns.reply_to, queries))

    async def _check_meaning_of_logps(self) -> None:
        """Compare the server with itself, because a temperature of 0.9 changes the log-probs less than 4 bits do.

        It is asked for its likeliest tokens at two temperatures. If it reports log-probs after top-p, they are all
        zero. If it reports them before the temperature, they are the same both times.
        """
        sampling = self.turns.sampling
        needs_temperature = sampling.temperature != 1
        truncates = sampling.top_p < 1 or sampling.top_k > 0
        if not needs_temperature and not truncates:
            return
        cold_replies, hot_replies = await asyncio.gather(
            self._replies(2, _COLD, _ONLY_THE_LIKELIEST), self._replies(2, _HOT, _ONLY_THE_LIKELIEST)
        )
        cold_logps = []
        hot_logps = []
        for cold, hot in zip(cold_replies, hot_replies, strict=True):
            length = _common_length(cold, hot)
            cold_logps += cold.logps[:length]
            hot_logps += hot.logps[:length]
        if np.nanmedian(hot_logps) > _CERTAIN:
            if truncates:
                self._object_to_truncated_logps()
            return
        effect = np.nanmedian(np.subtract(cold_logps, hot_logps))
        if needs_temperature and effect < _LEAST_EFFECT_OF_TEMPERATURE:
            way_out = f"{self.dialect.for_tempered_logps}, or use --temperature 1."
            if truncates and self.trains and self.dialect.for_whole_logps:
                way_out += " With that flag, leave out --top_p and --top_k."
            raise UserError(
                f"{self.dialect} reports log-probs before the temperature, and this run samples at "
                f"{sampling.temperature:g}. {way_out}"
            )

    def _object_to_truncated_logps(self) -> None:
        found = f"{self.dialect} reports log-probs after top-p and top-k"
        if self.trains:
            raise UserError(
                f"{found}, which would bias the importance correction. Leave out --top_p and --top_k, or use "
                f"--temperature 1 and {self.dialect.for_whole_logps}, or use SGLang."
            )
        if not self.told_of_entropy:
            console.notice(f"{found}, so the entropy is that of the truncated distribution")
            self.told_of_entropy = True

    async def sample(self) -> list[ServerReply]:
        """The server's part of the probe. The first check is repeated, since a restart may change its flags."""
        _, replies = await asyncio.gather(
            self._check_meaning_of_logps(), self._replies(self.new_tokens, self.turns.sampling.temperature)
        )
        return replies

    def _score(self, replies: list[ServerReply], runner: Runner) -> _Scored:
        examples = []
        for prompt, reply in zip(self.prompts, replies, strict=True):
            examples.append(Example.of(np.array(prompt, np.int32), np.array(reply.ids, np.int32)))
        return _Scored(replies, [outputs["logps"] for outputs in runner.infer(examples)])

    def compare(self, replies: list[ServerReply], runner: Runner) -> None:
        """The trainer's part of the probe. All ranks call this with the same replies."""
        scored = self._score(replies, runner)
        with runner.ranks.together():
            if self.baseline:
                self._check_movement(self.baseline, scored)
            if not scored.difference <= self.tolerance:  # It may be NaN.
                raise UserError(
                    f"{self.dialect} does not have the policy: its log-probs differ from the trainer's by "
                    f"{scored.difference:.2f} per token, and rounding explains at most {self.tolerance:.2f}. It "
                    f"serves {self.dialect.base.id}. Restart it with {self.setup.spec.name}, in at least 8 bits."
                    f"{scaling_advice(self.dialect, self.setup)}"
                )
        if self.baseline is None:
            self.baseline = scored
            # The difference varies from probe to probe, which must not stop a run that began near the limit.
            self.tolerance = max(self.tolerance, _HEADROOM * scored.difference)

    def _check_movement(self, before: _Scored, after: _Scored) -> None:
        """One update changes the log-probs by far less than the tolerance, so the changes themselves are compared.

        A server that has not changed samples the baseline's tokens again. The baseline is kept until the trainer has
        moved by more than rounding explains, so that small updates add up.
        """
        server_changes: list[float] = []
        trainer_changes: list[float] = []
        for index, (old, new) in enumerate(zip(before.replies, after.replies, strict=True)):
            length = _common_length(old, new)
            server_changes += _changes(old.logps, new.logps, length)
            trainer_changes += _changes(before.trainer_logps[index], after.trainer_logps[index], length)
        if len(server_changes) >= _FEWEST_COMMON_TOKENS:
            server_movement = np.mean(server_changes)
            trainer_movement = np.mean(trainer_changes)
            if trainer_movement < max(_LEAST_MOVEMENT, 2 * before.difference):
                return
            if server_movement < _STILL * trainer_movement:
                raise UserError(
                    f"{self.dialect} has ignored an update: the trainer's log-probs have changed by "
                    f"{trainer_movement:.2g} per token, and the server's by {server_movement:.2g}. Look in its log "
                    "for tensors that it skipped, and check that the URL leads to one server and not to several."
                )
        self.baseline = after


def _changes(before: Sequence[float] | np.ndarray, after: Sequence[float] | np.ndarray, length: int) -> list[float]:
    return list(np.abs(np.subtract(after[:length], before[:length])))
