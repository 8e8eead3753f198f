"""vLLM's HTTP interface, as of version 0.36.0."""

from http import HTTPStatus
from pathlib import Path

from pydantic import BaseModel, Field

from zerotune.formats import Json
from zerotune.inference.server.connection import Unavailable
from zerotune.inference.server.dialect import Dialect, PolicyLost, Query, ServerReply, WeightSpan

_MOST_STOP_STRINGS = 4
_FOR_ADAPTERS = (
    "Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of at least the "
    "adapter's. It must see sampler_weights/ under the same path as zerotune."
)
_FOR_WEIGHTS = "vLLM must serve the model that trains, and must see sampler_weights/ under the same path as zerotune."


class _Logprobs(BaseModel):
    token_logprobs: list[float]


class _Choice(BaseModel):
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str
    weight_versions: list[WeightSpan] | None = None


class _Response(BaseModel):
    model: str
    choices: list[_Choice] = Field(min_length=1, max_length=1)


class _WeightInfo(BaseModel):
    weight_version: str


def _body(query: Query, model: str) -> Json:
    """vLLM takes any sampling parameter that is left out from the model's generation config."""
    return {
        "model": model,
        "prompt": list(query.prompt),
        "seed": query.seed % 2**63,  # It is a signed 64-bit integer, and -1 means no seed.
        "max_tokens": query.max_new_tokens,
        "temperature": query.temperature,
        "top_p": query.top_p,
        "top_k": query.top_k,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "ignore_eos": True,  # This turns off the model's own stop tokens, and leaves ours.
        "stop_token_ids": list(query.stop_ids),
        "stop": list(query.stop_strings[:_MOST_STOP_STRINGS]),
        "skip_special_tokens": False,  # A stop string may be a special token's text.
        "logprobs": 0,  # Only the sampled token's.
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }


class Vllm(Dialect):
    """It samples through /v1/completions. New weights need the endpoints of its development mode."""

    name = "vLLM"
    context_flag = "--max-model-len"
    config_flag = "--hf-overrides"
    text_field = "prompt"
    for_tempered_logps = "Start it with --logprobs-mode processed_logprobs"
    for_whole_logps = "start it with --logprobs-mode raw_logprobs"
    for_weight_updates = "Start it with VLLM_SERVER_DEV_MODE=1"
    reads_rank_patterns = True

    async def sample(self, query: Query, adapter: str | None) -> ServerReply:
        """See `Dialect`."""
        response = await self.connection.send("/v1/completions", _body(query, adapter or self.base.id))
        self._check_sampled(response)
        if adapter and response.status_code == HTTPStatus.NOT_FOUND:
            raise PolicyLost(f"it does not have the adapter {adapter}")
        answer = self.connection.read(response, _Response, self._for_refused_queries)
        # With VLLM_SKIP_MODEL_NAME_VALIDATION, the base model answers for an adapter that is not loaded.
        if adapter and answer.model != adapter:
            raise PolicyLost(f"it sampled from {answer.model}, and not from the adapter {adapter}")
        [choice] = answer.choices
        if choice.finish_reason not in ("stop", "length"):
            raise Unavailable(f"a request ended with '{choice.finish_reason}'")
        labels = [span.version for span in choice.weight_versions or ()]
        return ServerReply(choice.token_ids, choice.logprobs.token_logprobs, labels)

    async def load_adapter(self, name: str, folder: Path) -> None:
        """The prefix cache is kept by adapter, so a new name never meets the entries of an old one."""
        response = await self.connection.send("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        if "has already been loaded" not in response.text:
            self.connection.require_success(response, _FOR_ADAPTERS)

    async def unload_adapter(self, name: str) -> None:
        """See `Dialect`."""
        await self.connection.send("/v1/unload_lora_adapter", {"lora_name": name})

    async def weights_label(self) -> str | None:
        """See `Dialect`."""
        response = await self.connection.send("/weight_info")
        if response.status_code == HTTPStatus.NOT_FOUND:
            return None
        return self.connection.read(response, _WeightInfo, _FOR_WEIGHTS).weight_version

    async def _post(self, path: str, body: Json) -> None:
        self.connection.require_success(await self.connection.send(path, body), _FOR_WEIGHTS)

    async def load_weights(self, label: str, folder: Path) -> None:
        """See `Dialect`."""
        # The default mode would abort the running requests. Clearing the cache makes them compute their keys again.
        await self._post("/pause?mode=keep&clear_cache=true", {})
        try:
            await self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
            await self._post("/update_weight_version", {"new_version": label})
        finally:
            await self.resume()

    async def resume(self) -> None:
        """See `Dialect`."""
        await self._post("/resume", {})
