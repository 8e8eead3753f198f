"""Ask Inductor how it would fuse a graph for an H100, on a machine without one.

The graph is traced on the CPU, and moved to fake CUDA tensors. It then goes through Inductor's own passes, lowering and
scheduler, which stop before any code is generated. So neither a GPU nor Triton is needed.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._inductor import config, scheduler
from torch._inductor.compile_fx import _recursive_joint_graph_passes, _recursive_post_grad_passes, view_to_reshape
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._pytree import tree_map_only

from zerotune.kernels.compiled import INDUCTOR_OPTIONS

_GPU = torch.device("cuda", 0)
_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)
_CACHED_ROW = 16384
"""A kernel may loop over a row several times. A row of up to this many values is still in the cache the next time."""


class FusedKernel(NamedTuple):
    """One launch."""

    bytes: int
    """Read from and written to the device's memory."""
    passes: int
    """How often it reads its widest input."""


@contextlib.contextmanager
def _with_an_h100() -> Iterator[None]:
    with (
        config.patch(INDUCTOR_OPTIONS),
        patch.object(DeviceProperties, "create", lambda _: _H100),
        patch.object(scheduler, "has_triton", lambda: True),
        patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)),
    ):
        yield


def _move_to_gpu(graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Change the graph's device, and return its new inputs."""
    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, lambda _: _GPU, (node.args, node.kwargs))
    graph.recompile()

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_GPU)

    return tree_map_only(torch.Tensor, moved, list(inputs))


def _sizes() -> dict[Any, int]:
    """The value of each symbolic size when the graph was traced."""
    return V.graph.sizevars.backed_var_to_val


def _passes(node: Any) -> int:
    """A kernel needs another loop over a row for each reduction that must be finished first."""
    reductions = [inner for inner in node.get_nodes() if inner.is_reduction()]
    if not reductions or reductions[0].group[1][1].subs(_sizes()) <= _CACHED_ROW:
        return 1
    names = {inner.get_name() for inner in reductions}
    rows = reductions[0].group[1][0]
    over_rows = [inner for inner in node.get_nodes() if inner.is_reduction() or inner.group[1][0] != rows]
    return len({len(names & set(inner.ancestors)) for inner in over_rows})


def _kernel(node: Any) -> FusedKernel:
    passes = _passes(node)
    size = node.get_read_write_buffers_sizes() + (passes - 1) * node.get_read_buffer_sizes()
    return FusedKernel(size, passes)


def fused_kernels(graph: GraphModule, inputs: Sequence[Any]) -> list[FusedKernel]:
    """The kernels of one of AOTAutograd's graphs, at the sizes that it was traced with."""
    fake_mode = torch._guards.detect_fake_mode(inputs)
    assert fake_mode is not None
    with _with_an_h100(), V.set_fake_mode(fake_mode), V.set_debug_handler(DebugContext()), torch.no_grad():
        # These passes fold constants by computing them, so they run while the graph is still on the CPU.
        graph = GraphModule(graph, copy.deepcopy(graph.graph))
        _recursive_joint_graph_passes(graph)
        with fake_mode:
            inputs = _move_to_gpu(graph, inputs)
            FakeTensorProp(graph, fake_mode).propagate_dont_convert_inputs(*inputs)
        view_to_reshape(graph)
        _recursive_post_grad_passes(graph, is_inference=True)
        lowering = GraphLowering(graph, inputs, fake_mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowering):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            nodes = scheduler.Scheduler(lowering.operations).nodes
            return [_kernel(node) for node in nodes if not isinstance(node, scheduler.NopKernelSchedulerNode)]
