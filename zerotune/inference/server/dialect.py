"""What zerotune asks of a server, whichever it is. Each server's own requests are in a file with its name."""

from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import ClassVar, NamedTuple

import httpx2
from pydantic import BaseModel, Field

from zerotune.inference.server.connection import MODELS, Connection, Unavailable

_NOT_A_SERVER = "--sampler_url must be the address of vLLM, SGLang or llama.cpp's server."


class PolicyLost(Unavailable):
    """The server does not have the adapter or the weights that it was given, as after a restart."""


class Query(NamedTuple):
    """One request for tokens, with everything that decides them."""

    prompt: Sequence[int]
    seed: int
    """It has 64 bits, of which a server takes as many as it can."""
    max_new_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()


class ServerReply(NamedTuple):
    """What a server has sampled. It may have stopped earlier or later than the query asked."""

    ids: list[int]
    logps: list[float]
    labels: Sequence[str] = ()
    """The labels of the weights that sampled the tokens, if the server reports them."""


class WeightSpan(BaseModel):
    """How vLLM and SGLang report the weights that sampled a range of tokens."""

    version: str


class ServedModel(BaseModel):
    """An entry of /v1/models. The first is the base model, and any others are adapters or aliases."""

    id: str
    owned_by: str = ""
    root: str | None = None
    max_model_len: int | None = None


class _ModelList(BaseModel):
    data: list[ServedModel] = Field(min_length=1)


async def served_models(connection: Connection) -> list[ServedModel]:
    """The server's base model, and then its adapters."""
    return connection.read(await connection.send(MODELS), _ModelList, _NOT_A_SERVER).data


class Dialect:
    """One kind of server. Each coroutine makes one attempt, and raises `Unavailable` if another might succeed."""

    name: ClassVar[str]
    context_flag: ClassVar[str]
    """The server's flag for its context length."""
    config_flag: ClassVar[str] = ""
    """Its flag for a JSON object that overrides values of the model's config."""
    text_field: ClassVar[str]
    """The field of /detokenize's response that has the text."""
    for_tempered_logps: ClassVar[str] = ""
    """How to make the server apply the temperature to its log-probs."""
    for_whole_logps: ClassVar[str] = ""
    """How to make it report them before top-k and top-p, at a temperature of 1."""
    for_weight_updates: ClassVar[str] = ""
    """How to make it accept new weights."""
    is_read_only: ClassVar[bool] = False
    """Whether it can only sample from the model that it was started with."""
    omits_logps: ClassVar[bool] = False
    """Whether it has no log-prob for some tokens. Those are NaN in a reply."""
    is_usually_quantized: ClassVar[bool] = False
    reads_rank_patterns: ClassVar[bool] = False
    """Whether an adapter's rank and alpha may differ between modules."""

    def __init__(self, connection: Connection, base: ServedModel) -> None:
        self.connection = connection
        self.base = base

    def __str__(self) -> str:
        return f"{self.name} at {self.connection.address}"

    async def sample(self, query: Query, adapter: str | None) -> ServerReply:
        """Raises `PolicyLost` if the server does not have the adapter."""
        raise NotImplementedError

    async def load_adapter(self, name: str, folder: Path) -> None:
        """It is no error if the server has the adapter already, since a response may have been lost."""
        raise NotImplementedError

    async def unload_adapter(self, name: str) -> None:
        """It is no error if the server does not have the adapter."""
        raise NotImplementedError

    async def weights_label(self) -> str | None:
        """The label of the server's present weights, or None if they cannot be replaced."""
        return None

    async def load_weights(self, label: str, folder: Path) -> None:
        """Replace the weights and drop the prefix cache. Running requests continue with the new weights."""
        raise NotImplementedError

    async def resume(self) -> None:
        """End the pause of a weight update, if there is one."""

    async def detokenize(self, ids: Sequence[int]) -> str | None:
        """The text of these tokens, or None if the server runs without a tokenizer."""
        response = await self.connection.send("/detokenize", {"tokens": list(ids)})
        if not response.is_success:
            return None
        return str(response.json()[self.text_field])

    def _check_sampled(self, response: httpx2.Response) -> None:
        """An internal error while sampling is not the request's fault, and so is worth another attempt."""
        if response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
            raise Unavailable(self.connection.quote(response))

    @property
    def _for_refused_queries(self) -> str:
        return f"If the prompt is too long for it, raise its {self.context_flag}."
