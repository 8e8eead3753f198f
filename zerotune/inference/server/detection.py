"""Find out which server is at an address."""

from zerotune.errors import UserError
from zerotune.inference.server.connection import Connection
from zerotune.inference.server.dialect import Dialect, ServedModel, served_models
from zerotune.inference.server.llama_cpp import LlamaCpp
from zerotune.inference.server.sglang import Sglang
from zerotune.inference.server.vllm import Vllm

_BY_OWNER: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}


async def base_model(connection: Connection) -> ServedModel:
    """The model that the server was started with. This waits for a server that is still starting."""
    models = await connection.retrying(lambda: served_models(connection))
    return models[0]


def dialect_of(connection: Connection, base: ServedModel) -> Dialect:
    """Each server names itself as the owner of its models."""
    if base.owned_by not in _BY_OWNER:
        raise UserError(
            f"the server at {connection.address} calls itself '{base.owned_by}'. --sampler_url must be the address "
            "of vLLM, SGLang or llama.cpp's server itself, since others do not take and return token ids."
        )
    return _BY_OWNER[base.owned_by](connection, base)
