"""From a server's replies to a turn that ends exactly where the built-in sampler's would."""

import math
from dataclasses import dataclass

import xxhash

from zerotune.data.needs import Sampling
from zerotune.episodes.turn import Completion, StopRule, TurnRequest
from zerotune.errors import UserError
from zerotune.inference.server.dialect import Query, ServerReply
from zerotune.inference.server.policy import ServedPolicy

_LOWEST_LOGP = -9999.0
"""vLLM writes this in place of minus infinity."""
_HIGHEST_LOGP = 1e-3
"""Rounding may lift the log-prob of a certain token just above zero."""


@dataclass(frozen=True)
class TurnSampler:
    """Samples turns from the served policy, and trusts no reply."""

    policy: ServedPolicy
    sampling: Sampling
    stops: StopRule
    vocabulary: int

    def _fault(self, query: Query, reply: ServerReply) -> str | None:
        if not 0 < len(reply.ids) <= query.max_new_tokens:
            return f"{len(reply.ids)} tokens, where 1 to {query.max_new_tokens} were asked for"
        if len(reply.logps) != len(reply.ids):
            return f"{len(reply.logps)} log-probs for {len(reply.ids)} tokens"
        for token, logp in zip(reply.ids, reply.logps, strict=True):
            if not 0 <= token < self.vocabulary:
                return f"the token id {token}, but the model has only {self.vocabulary} tokens"
            is_omitted = math.isnan(logp) and self.policy.dialect.omits_logps
            if not is_omitted and not _LOWEST_LOGP < logp < _HIGHEST_LOGP:
                return f"{logp} as the log-prob of a sampled token"
        return None

    async def reply_to(self, query: Query) -> ServerReply:
        """One reply, with at least one token and a log-prob for each."""
        reply = await self.policy.sample(query)
        fault = self._fault(query, reply)
        if fault:
            raise UserError(
                f"{self.policy.dialect} returned {fault}. Check that it serves this run's model, and that it was "
                "started as docs/servers.md says."
            )
        return reply

    def _query(self, request: TurnRequest, sampled: list[int]) -> Query:
        seed = request.seed
        if sampled:  # With the same seed, the continuation would repeat the random numbers of the turn's start.
            seed = xxhash.xxh3_64_intdigest(str(len(sampled)).encode(), seed)
        return Query(
            prompt=[*request.prompt, *sampled],
            seed=seed,
            max_new_tokens=request.max_new_tokens - len(sampled),
            temperature=self.sampling.temperature,
            top_p=self.sampling.top_p,
            top_k=self.sampling.top_k,
            stop_ids=self.stops.ids,
            stop_strings=self.stops.strings,
        )

    async def complete(self, request: TurnRequest) -> Completion:
        """Only the stop rule ends a turn. The server is told of it to save work, but has its own rules too.

        Tokens past the end are dropped. If the server stops early, as at the model's own end-of-text token, the
        turn continues in another request.
        """
        ids: list[int] = []
        logps: list[float] = []
        has_ended = False
        while not has_ended and len(ids) < request.max_new_tokens:
            reply = await self.reply_to(self._query(request, ids))
            for token, logp in zip(reply.ids, reply.logps, strict=True):
                ids.append(token)
                logps.append(0.0 if math.isnan(logp) else logp)
                has_ended = self.stops.has_ended(ids)
                if has_ended:
                    break
        # A sampled token's negative log-prob is an unbiased estimate of its distribution's entropy.
        return Completion(ids, logps, entropy=-sum(logps), is_truncated=not has_ended)
