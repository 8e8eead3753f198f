"""All that serves only the speed and the memory of CPU ranks. A run on GPUs uses none of it."""

import ctypes
import platform
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zerotune.distributed import patches
from zerotune.distributed.gloo import Group
from zerotune.hardware import HEAP_LIMIT

STAGE_3_DEFAULTS = {
    # Each weight goes straight from its shards to its place, where gathering several at once would add two copies.
    # DeepSpeed turns prefetching off in this mode.
    "stage3_allgather_sequential": True,
    # Contiguous gradients would add another copy.
    "contiguous_gradients": False,
}
PASSES_BEFORE_PACKING = 32
"""Packing a weight costs about as much as it saves in this many decoding passes."""
_TYPICAL_ROWS = 8
_LEAST_FOR_ONEDNN = 1 << 22
"""In multiplications. It compiles a kernel for each shape, which fewer do not repay."""
_ROWS_FOR_A_COPY = 64
_MOST_COPIED = 1 << 25
_CPU_INFO = Path("/proc/cpuinfo")
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_LONG_SEQUENCE = 8192
_HEAP_LIMIT_IF_LONG = 1 << 20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _mallopt(setting: int, value: int) -> None:
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(setting, value)


def keep_freed_memory() -> None:
    """Make malloc keep freed memory, which the next micro-batch would otherwise have to fault in again."""
    _mallopt(_M_MMAP_THRESHOLD, HEAP_LIMIT)
    _mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Give the system what `keep_freed_memory` has kept, and from now on do so as malloc's own thresholds would."""
    _mallopt(_M_TRIM_THRESHOLD, 2 * HEAP_LIMIT)
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def suit_heap_to(sequence_tokens: int) -> None:
    """Map a long sequence's tensors one by one. Beside its attention, faulting them in costs nothing, whereas the
    holes that they leave in the heap would nearly double the peak."""
    _mallopt(_M_MMAP_THRESHOLD, _HEAP_LIMIT_IF_LONG if sequence_tokens > _LONG_SEQUENCE else HEAP_LIMIT)


def use_direct_sends() -> None:
    """Make ZeRO's two large collectives send each part straight to the rank that needs it.

    Gloo gathers through a temporary copy of the whole result, and reduce-scatters by all-reducing a clone. Its threads
    take that time from the cores that compute.
    """
    patches.use_collectives(all_gather, reduce_scatter)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """oneDNN takes both operands with their summed dimension last, and copies one that is laid out otherwise."""
    if not (left.dtype == right.dtype == torch.float32 and left.dim() == right.dim() == 2):
        return False
    is_large = len(left) * right.numel() >= _LEAST_FOR_ONEDNN and left.shape[1] == len(right)
    repays_a_copy = len(left) >= _ROWS_FOR_A_COPY or right.T.is_contiguous()
    return is_large and repays_a_copy and max(left.numel(), right.numel()) <= _MOST_COPIED


def onednn_matmul(own: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    """The same result as PyTorch's `own` matmul, up to rounding."""
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return own(left, right)


def use_wide_matmuls() -> None:
    """MKL does not use AVX-512 on AMD's processors, where oneDNN's fp32 matmul is then twice as fast.

    The processor decides and not a timing, so that a resume on the same machine rounds alike.
    """
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in _CPU_INFO.read_text():
        patches.wrap_cpu_matmul(onednn_matmul)


class _Transfers:
    def __init__(self, works: list[dist.Work | None]) -> None:
        self.works = [work for work in works if work is not None]

    def wait(self) -> None:
        while self.works:  # A second wait on a finished send would never return.
            self.works.pop().wait()


def _exchange(outgoing: dict[int, Tensor], incoming: dict[int, Tensor], group: Group) -> _Transfers:
    """Both are keyed by the rank in the group. Messages between two ranks are matched in the order they are posted."""
    receives = [dist.irecv(part, group=group, group_src=peer) for peer, part in incoming.items()]
    sends = [dist.isend(part, group=group, group_dst=peer) for peer, part in outgoing.items()]
    return _Transfers(receives + sends)


def _parts(whole: Tensor, group: Group) -> tuple[Tensor, dict[int, Tensor]]:
    """This rank's part, and the others'."""
    count = dist.get_world_size(group)
    others = dict(enumerate(whole.detach().view(count, whole.numel() // count)))
    return others.pop(dist.get_rank(group)), others


def all_gather(output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False) -> _Transfers:
    """As `all_gather_into_tensor`, but each part is received straight into its place."""
    own, others = _parts(output_tensor, group)
    own.copy_(input_tensor.detach().reshape(-1))
    transfers = _exchange(dict.fromkeys(others, own), others, group)
    if not async_op:
        transfers.wait()
    return transfers


def reduce_scatter(
    output: Tensor, whole: Tensor, op: dist.ReduceOp, group: Group = None, async_op: bool = False
) -> dist.Work | None:
    """As `reduce_scatter_tensor`, but each rank is sent only the parts that it has to sum."""
    if op != dist.ReduceOp.SUM or async_op:
        return dist.reduce_scatter_tensor(output, whole, op, group, async_op)
    own, others = _parts(whole, group)
    received = {peer: torch.empty_like(own) for peer in others}
    _exchange(others, received, group).wait()
    # ZeRO passes this rank's own part as the output, in which case this copies nothing.
    total = output.view(-1).copy_(own)
    for part in received.values():
        total += part
    return None


class PackedLinear:
    """Stands in for `F.linear` in decoding, while the weights are whole and do not change.

    A CPU's matmul rearranges the whole weight in every call, which dominates with only a few rows. So a long rollout
    gets a copy of each weight in oneDNN's own layout.
    """

    def __init__(self) -> None:
        self.passes: Counter[Tensor] = Counter()
        self.packed: dict[Tensor, Tensor] = {}

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The same result as `F.linear`, up to rounding."""
        is_plain = type(weight) is nn.Parameter and weight.dim() == 2 and input.numel()
        if is_plain and weight.dtype == input.dtype == torch.float32:
            self.passes[weight] += 1
            if self.passes[weight] == PASSES_BEFORE_PACKING + 1 and torch.backends.mkldnn.is_available():
                self.packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.data, _TYPICAL_ROWS)
            if weight in self.packed:
                return torch.ops.mkldnn._linear_pointwise(input, self.packed[weight], bias, "none", [], "")
        return torch._C._nn.linear(input, weight, bias)
