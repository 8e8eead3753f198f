"""SGLang's HTTP interface, as of version 1.0.1."""

from http import HTTPStatus
from pathlib import Path

from pydantic import BaseModel

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.inference.server.connection import Unavailable
from zerotune.inference.server.dialect import Dialect, PolicyLost, Query, ServerReply, WeightSpan

_MOST_STOP_STRINGS = 32
_SIGNS_OF_NO_ADAPTER = ("has never been loaded", "adapters are not loaded", "Failed to implicitly load")
_FOR_ADAPTERS = (
    "Start SGLang with --enable-lora, --lora-target-modules all and a --max-lora-rank of at least the adapter's. "
    "It must see sampler_weights/ under the same path as zerotune."
)
_FOR_WEIGHTS = "SGLang must serve the model that trains, and must see sampler_weights/ under the same path as zerotune."


class _FinishReason(BaseModel):
    type: str
    matched: object = None


class _MetaInfo(BaseModel):
    finish_reason: _FinishReason
    prompt_tokens: int = 0
    output_token_logprobs: list[tuple[float, int, str | None]] = []
    """The log-prob, the id and the text of each token. An aborted request may have none."""
    weight_version: str | None = None
    weight_versions: list[WeightSpan] = []


class _Response(BaseModel):
    output_ids: list[int] = []
    meta_info: _MetaInfo


class _ModelInfo(BaseModel):
    weight_version: str | None


def _body(query: Query, adapter: str | None) -> Json:
    """SGLang takes any sampling parameter that is left out from its --preferred-sampling-params."""
    parameters = {
        "sampling_seed": query.seed % 2**63,  # It is a signed 64-bit integer.
        "max_new_tokens": query.max_new_tokens,
        "min_new_tokens": 0,
        "n": 1,
        "temperature": query.temperature,
        "top_p": query.top_p,
        "top_k": query.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermark": {"enabled": False},
        "ignore_eos": False,  # It would turn off our stop tokens along with the model's own.
        "stop_token_ids": list(query.stop_ids),
        "stop": list(query.stop_strings[:_MOST_STOP_STRINGS]),
        "skip_special_tokens": False,
        "no_stop_trim": True,
    }
    return {
        "input_ids": list(query.prompt),
        "sampling_params": parameters,
        "return_logprob": True,
        "lora_path": adapter,  # Despite its name, this field takes the adapter's name.
    }


class Sglang(Dialect):
    """It samples through /generate. Its log-probs are after the temperature and before top-k and top-p."""

    name = "SGLang"
    context_flag = "--context-length"
    config_flag = "--json-model-override-args"
    text_field = "text"
    for_tempered_logps = "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB"

    async def sample(self, query: Query, adapter: str | None) -> ServerReply:
        """See `Dialect`."""
        response = await self.connection.send("/generate", _body(query, adapter))
        self._check_sampled(response)
        is_refused = response.status_code == HTTPStatus.BAD_REQUEST
        if is_refused and any(sign in response.text for sign in _SIGNS_OF_NO_ADAPTER):
            raise PolicyLost(f"it does not have the adapter {adapter}")
        answer = self.connection.read(response, _Response, self._for_refused_queries)
        meta = answer.meta_info
        if meta.finish_reason.type not in ("stop", "length"):
            raise Unavailable(f"a request ended with '{meta.finish_reason.type}'")
        # SGLang replaces a token that it could not sample with a stop token, and reports a stop string.
        if meta.finish_reason.matched == "NaN happened":
            raise UserError(f"{self} computed NaN. Check its --dtype, and whether the training has diverged.")
        if meta.prompt_tokens != len(query.prompt):
            raise UserError(
                f"{self} read {meta.prompt_tokens} of a prompt's {len(query.prompt)} tokens. "
                f"Start it without --allow-auto-truncate, and raise its {self.context_flag}."
            )
        logps = [logp for logp, _, _ in meta.output_token_logprobs]
        labels = [span.version for span in meta.weight_versions]
        if meta.weight_version:
            labels.append(meta.weight_version)
        return ServerReply(answer.output_ids, logps, labels)

    async def load_adapter(self, name: str, folder: Path) -> None:
        """The prefix cache is kept by adapter, so a new name never meets the entries of an old one."""
        response = await self.connection.send("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        if "already loaded" not in response.text:
            self.connection.require_success(response, _FOR_ADAPTERS)

    async def unload_adapter(self, name: str) -> None:
        """See `Dialect`."""
        await self.connection.send("/unload_lora_adapter", {"lora_name": name})

    async def weights_label(self) -> str | None:
        """See `Dialect`."""
        info = self.connection.read(await self.connection.send("/model_info"), _ModelInfo, _FOR_WEIGHTS)
        return info.weight_version or ""

    async def _post(self, path: str, body: Json) -> None:
        self.connection.require_success(await self.connection.send(path, body), _FOR_WEIGHTS)

    async def load_weights(self, label: str, folder: Path) -> None:
        """See `Dialect`."""
        # The default mode would abort the running requests, and without a pause the update would wait for them.
        await self._post("/pause_generation", {"mode": "retract"})
        try:
            update = {"model_path": str(folder), "weight_version": label, "flush_cache": True}
            await self._post("/update_weights_from_disk", update)
        finally:
            await self.resume()

    async def resume(self) -> None:
        """See `Dialect`."""
        await self._post("/continue_generation", {})
