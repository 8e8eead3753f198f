"""A digest of a loaded model, which is the same on any number of ranks and wherever its files lie."""

import json

import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedConfig

from zerotune.distributed.parameters import local_part
from zerotune.distributed.ranks import Ranks
from zerotune.model.lora.adapters import Adapter
from zerotune.model.lora.stored_adapter import rewrites_base
from zerotune.options.resolved import LoadingRules

_CHUNK_ELEMENTS = 1 << 20
_INTEGER_TYPE_BY_BYTES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_IGNORED_CONFIG_KEYS = ("transformers_version", "_name_or_path", "dtype", "use_cache")


def _checksum(values: Tensor, start: int) -> Tensor:
    """The sum of each element's bits times an odd number for its index, modulo 2^64. The shards' sums add up."""
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    # The products are int64, so a whole shard at once could take several times its own memory.
    for offset in range(0, len(values), _CHUNK_ELEMENTS):
        bits = values[offset : offset + _CHUNK_ELEMENTS].view(_INTEGER_TYPE_BY_BYTES[values.element_size()])
        first_index = start + offset
        end_index = first_index + len(bits)
        factors = torch.arange(2 * first_index + 1, 2 * end_index, 2, device=values.device)
        total += (factors * bits).sum()
    return total


def _weights_digest(model: nn.Module, ranks: Ranks, skips_adapted: bool) -> str:
    parameters = dict(model.named_parameters())
    if skips_adapted:
        parameters = {name: parameter for name, parameter in parameters.items() if ".base_layer." not in name}
    return _parameters_digest(parameters, ranks)


def _parameters_digest(parameters: dict[str, nn.Parameter], ranks: Ranks) -> str:
    names = []
    local_sums = []
    for name, parameter in parameters.items():
        # Only the first rank counts a parameter that is not sharded, so that each element counts once.
        values, start = local_part(parameter, ranks.is_first)
        names.append(name)
        local_sums.append(int(_checksum(values, start)))
    # The ranks exchange one integer per parameter, so no weight has to be gathered.
    sums_by_rank = ranks.gather(local_sums)
    sums = [sum(parts) % 2**64 for parts in zip(*sums_by_rank, strict=True)]
    return xxhash.xxh3_64_hexdigest(repr(sorted(zip(names, sums, strict=True))).encode())


def tower_digest(tower: nn.Module, ranks: Ranks) -> str:
    """A digest of a frozen vision tower, which is no part of its model."""
    return _weights_digest(tower, ranks, skips_adapted=False)


def config_digest(config: PreTrainedConfig, adapter_scale: object = None) -> str:
    """A digest of what in the config affects the model's outputs."""
    values = {key: value for key, value in config.to_diff_dict().items() if key not in _IGNORED_CONFIG_KEYS}
    return xxhash.xxh3_64_hexdigest(json.dumps([values, adapter_scale], sort_keys=True, default=str).encode())


def digest_without_lora(model: nn.Module, config: PreTrainedConfig, ranks: Ranks) -> str:
    """A digest that leaves out LoRA's matrices. A new adapter changes no output, whatever its rank and its seed."""
    parameters = {}
    for name, parameter in model.named_parameters():
        if ".lora_" not in name:
            parameters[name.replace(".base_layer", "")] = parameter
    return _parameters_digest(parameters, ranks) + config_digest(config)


def starting_fingerprint(
    model: nn.Module, config: PreTrainedConfig, adapter: Adapter | None, ranks: Ranks, rules: LoadingRules
) -> str:
    """A digest of the weights and the config. Checkpoints and stored reference log-probs record it."""
    scale = None
    skips_adapted = False
    if adapter is not None:
        scale = (adapter.config.lora_alpha, adapter.config.use_rslora)
        # The last bits of a weight that PiSSA has decomposed depend on the machine, and a run must resume on another.
        skips_adapted = rewrites_base(adapter.config) and not rules.fingerprints_rewritten_weights
    return _weights_digest(model, ranks, skips_adapted) + config_digest(config, scale)
