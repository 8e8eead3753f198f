"""The process groups in which ranks exchange activations in the middle of a pass."""

import functools

import torch.distributed as dist

from zerotune.distributed import gloo


@functools.cache
def of_size(size: int) -> dist.ProcessGroup:
    """The `size` consecutive ranks that this one is among. The first call for a size is a collective of all ranks.

    Even all ranks get a group of their own, because in the default one an exchange would wait behind ZeRO-3's
    prefetches. Consecutive ranks are on one node, where the links are fastest.
    """
    from deepspeed.constants import default_pg_timeout

    if dist.get_backend() != "gloo":
        return dist.new_subgroups(size, timeout=default_pg_timeout)[0]
    with gloo.native_output_hidden():
        return dist.new_subgroups(size, timeout=gloo.TIMEOUT)[0]
