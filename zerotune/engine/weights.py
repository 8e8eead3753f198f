"""A model's true weights: each rank's part of them, and a fingerprint that is the same on any number of ranks."""

import torch
import xxhash
from torch import Tensor, nn

from zerotune.engine.ranks import Ranks

_CHUNK = 1 << 20
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def local_part(parameter: Tensor, ranks: Ranks) -> tuple[Tensor, int]:
    """This rank's elements of the flattened parameter, and where they start. An unsharded one is the first rank's."""
    if (shard := getattr(parameter, "ds_tensor", None)) is None:
        return parameter.data.flatten()[: None if ranks.is_first else 0], 0
    # An expert is sharded only among the ranks that hold it.
    start = torch.distributed.get_rank(getattr(parameter, "ds_process_group", None)) * shard.numel()
    return shard.data[: max(0, parameter.ds_numel - start)], start  # type: ignore[attr-defined]


def _checksum(values: Tensor, start: int) -> Tensor:
    """Each element's bits times an odd number for its place, modulo 2^64: sums of parts add up to the whole's."""
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for at in range(0, len(values), _CHUNK):
        bits = values[at : at + _CHUNK].view(_BITS[values.element_size()])
        places = torch.arange(2 * (start + at) + 1, 2 * (start + at + len(bits)), 2, device=values.device)
        total += (places * bits).sum()
    return total


def fingerprint(model: nn.Module, ranks: Ranks) -> str:
    """Neither the path nor, under ZeRO-3, the parameters' own tensors would do: those are empty."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    mine = [int(_checksum(*local_part(parameter, ranks))) for parameter in parameters]
    sums = [sum(parts) % 2**64 for parts in zip(*ranks.gather(mine), strict=True)]
    return xxhash.xxh3_64_hexdigest(repr(sorted(zip(names, sums, strict=True))).encode())
