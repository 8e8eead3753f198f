"""The HTTP interface of llama.cpp's server, as of build 9222."""

import json
import math

from pydantic import BaseModel

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.inference.server.dialect import Dialect, Query, ServerReply

_RANDOM_SEED = 2**32 - 1
_PARSES_NOTHING = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
"""The default parser fails the whole request if the text is not valid UTF-8, which sampled tokens need not be."""


class _Probability(BaseModel):
    id: int
    prob: float


class _Response(BaseModel):
    tokens: list[int]
    completion_probabilities: list[_Probability] = []
    truncated: bool


def _body(query: Query) -> Json:
    return {
        "prompt": list(query.prompt),
        "seed": query.seed % _RANDOM_SEED,
        "n_predict": query.max_new_tokens,
        # Only the samplers that are listed run. By default the temperature would come last.
        "samplers": ["temperature", "top_k", "top_p"],
        "temperature": query.temperature,
        "top_p": query.top_p,
        "top_k": query.top_k,
        "dynatemp_range": 0.0,
        "mirostat": 0,
        "ignore_eos": False,  # It would keep the model from sampling its stop tokens.
        "stop": list(query.stop_strings),
        "n_probs": 1,
        "post_sampling_probs": True,  # The others are before the temperature.
        "return_tokens": True,
        "chat_parser": _PARSES_NOTHING,
    }


def _aligned(ids: list[int], probabilities: list[_Probability]) -> list[float]:
    """The server leaves out the tokens that end inside a character, and those of a stop string."""
    remaining = iter(probabilities)
    upcoming = next(remaining, None)
    logps = []
    for token in ids:
        if upcoming and upcoming.id == token:
            logps.append(math.log(upcoming.prob))
            upcoming = next(remaining, None)
        else:
            logps.append(math.nan)
    return logps


class LlamaCpp(Dialect):
    """It samples through /completion. It takes no stop token ids, so it may sample past one that is not its own."""

    name = "llama.cpp"
    context_flag = "--ctx-size"
    text_field = "content"
    is_read_only = True
    omits_logps = True
    is_usually_quantized = True

    async def sample(self, query: Query, adapter: str | None) -> ServerReply:
        """See `Dialect`."""
        response = await self.connection.send("/completion", _body(query))
        self._check_sampled(response)
        answer = self.connection.read(response, _Response, self._for_refused_queries)
        if answer.truncated:
            raise UserError(f"{self} ran out of context. Raise its {self.context_flag}.")
        return ServerReply(answer.tokens, _aligned(answer.tokens, answer.completion_probabilities))
