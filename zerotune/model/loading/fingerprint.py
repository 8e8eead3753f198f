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

_CHUNK = 1 << 20
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksum(values: Tensor, start: int) -> Tensor:
    """The sum of each element's bits times an odd number for its index, modulo 2^64. The shards' sums add up."""
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for at in range(0, len(values), _CHUNK):
        bits = values[at : at + _CHUNK].view(_BITS[values.element_size()])
        factors = torch.arange(2 * (start + at) + 1, 2 * (start + at + len(bits)), 2, device=values.device)
        total += (factors * bits).sum()
    return total


def _weights_digest(model: nn.Module, ranks: Ranks, skips_adapted: bool) -> str:
    named = (item for item in model.named_parameters() if not (skips_adapted and ".base_layer." in item[0]))
    names, parameters = zip(*named, strict=True)
    mine = [int(_checksum(*local_part(parameter, ranks.is_first))) for parameter in parameters]
    sums = [sum(parts) % 2**64 for parts in zip(*ranks.gather(mine), strict=True)]
    return xxhash.xxh3_64_hexdigest(repr(sorted(zip(names, sums, strict=True))).encode())


def config_digest(config: PreTrainedConfig, adapter_scale: object = None) -> str:
    """A digest of what in the config affects the model's outputs."""
    ignored = ("transformers_version", "_name_or_path", "dtype", "use_cache")
    values = {key: value for key, value in config.to_diff_dict().items() if key not in ignored}
    return xxhash.xxh3_64_hexdigest(json.dumps([values, adapter_scale], sort_keys=True, default=str).encode())


def starting_fingerprint(
    model: nn.Module, config: PreTrainedConfig, adapter: Adapter | None, ranks: Ranks, rules: LoadingRules
) -> str:
    """A digest of the weights and the config. Checkpoints and stored reference log-probs record it."""
    scale = adapter and (adapter.config.lora_alpha, adapter.config.use_rslora)
    # The last bits of a weight that PiSSA has decomposed depend on the machine, and a run must resume on another.
    skips_adapted = adapter is not None and rewrites_base(adapter.config) and not rules.fingerprints_rewritten_weights
    return _weights_digest(model, ranks, skips_adapted) + config_digest(config, scale)
