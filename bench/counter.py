"""Count a simulated step's work, by part of the model and by kind of kernel."""

import bisect
import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx import GraphModule

from bench import costs
from bench.hollow import Hollow
from bench.inductor import fused_kernels
from zerotune.distributed import meters
from zerotune.engine.runner import Runner
from zerotune.hardware import Device
from zerotune.model.structure.skeleton import decoder_layers, weight_shape
from zerotune.model.transforms import checkpointing
from zerotune.model.transforms.linear import linear_modules, projection_of
from zerotune.training.step import Trainer

MATMUL_SHARE, ATTENTION_SHARE, BANDWIDTH_SHARE = 0.71, 0.35, 0.9
"""The assumed fractions of a GPU's rated speed that large matmuls, FlashAttention-2 and memory-bound kernels reach."""
SHORTEST_KERNEL = 2e-6
LINK_BYTES = {True: 300e9, False: 20e9}
"""Per second, with and without NVLink."""

BASE, ADAPTER, ATTENTION, OTHER, COMMUNICATION = "matmul", "adapter matmul", "attention", "other", "communication"
ATTENTION_PROJECTIONS, MLP_PROJECTIONS = "attention projections", "MLP projections"
LAYER, GRADIENTS, OPTIMIZER, REST = (
    "norms and residuals",
    "gradient accumulation",
    "optimizer step",
    "embedding and loss",
)


@dataclass
class Count:
    kernels: int = 0
    synchronizations: int = 0
    bytes: float = 0.0
    gathered_bytes: float = 0.0
    flops: float = 0.0
    seconds: float = 0.0

    def __add__(self, other: "Count") -> "Count":
        return Count(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))


def _tokens(inputs: list[Any]) -> int:
    """A compiled graph's first tensor has the tokens as its first dimension."""
    return int(next(value for value in inputs if isinstance(value, Tensor)).shape[0])


class Counter(Hollow):
    """Each kernel takes the longest of its FLOPs' time, its bytes' time and `SHORTEST_KERNEL`. None overlap."""

    def __init__(self, gpu: Device, ranks: int) -> None:
        super().__init__()
        self.gpu = gpu
        self.ranks = ranks
        self.counts: dict[tuple[str, str], Count] = defaultdict(Count)
        self.is_recording = False
        self.has_adapter = False
        self.base_shapes: set[frozenset[int]] = set()
        self.parts = [OPTIMIZER]
        # Autograd numbers its nodes as the forward pass creates them. These lists say which part created which.
        self.first_nodes: list[int] = []
        self.node_parts: list[str] = []

    def _note_part(self) -> None:
        self.first_nodes.append(torch.autograd._get_sequence_nr())
        self.node_parts.append(self.parts[-1])

    def _enter(self, part: str, *_: object) -> None:
        self.parts.append(part)
        self._note_part()

    def _leave(self, *_: object) -> None:
        self.parts.pop()
        self._note_part()

    def within(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> object:
            self._enter(part)
            try:
                return function(*args, **kwargs)
            finally:
                self._leave()

        return call

    def _part(self) -> str:
        node = torch._C._current_autograd_node()
        is_in_backward = self.parts[-1] == GRADIENTS and self.parts.count(GRADIENTS) == 1
        if not is_in_backward or node is None or node.name().endswith("AccumulateGrad"):
            return self.parts[-1]
        return self.node_parts[bisect.bisect_right(self.first_nodes, node._sequence_nr()) - 1]

    def _label(self, module: nn.Module, part: str) -> None:
        module.register_forward_pre_hook(functools.partial(self._enter, part), prepend=True)
        module.register_forward_hook(self._leave, always_call=True)

    def follow(self, runner: Runner) -> None:
        """Label the model's parts."""
        self.has_adapter = runner.sizes.adapter > 0
        if runner.model.head:
            self._label(runner.model.head, "LM head")
        self._label_layers(runner.model.model)

    def _label_layers(self, model: nn.Module) -> None:
        for layer in decoder_layers(model):
            self._label(layer, LAYER)
            for name, block in layer.named_children():
                if "norm" in name:
                    continue
                is_mixer = any(word in name for word in ("attn", "attention", "mixer"))
                self._label(block, "attention and rotary" if is_mixer else "MLP gate or experts")
                for module in linear_modules(block):
                    self._label(module, ATTENTION_PROJECTIONS if is_mixer else MLP_PROJECTIONS)
                    self.base_shapes.add(frozenset(weight_shape(projection_of(module).weight)))

    def _add(self, kind: str, size: float, flops: float = 0.0, rate: float = 1.0) -> None:
        seconds = max(flops / rate, size / (BANDWIDTH_SHARE * self.gpu.memory_bandwidth), SHORTEST_KERNEL)
        self.counts[self._part(), kind] += Count(kernels=1, bytes=size, flops=flops, seconds=seconds)

    def _add_wait(self) -> None:
        if self.is_recording and self.is_counting:
            self.counts[self._part(), OTHER].synchronizations += 1

    def _add_collective(self, name: str, args: Any) -> None:
        # The first argument is the whole tensor, except in a reduce-scatter. An all-reduce is both of the others.
        size = costs.size_of(args[1] if "reduce_scatter" in name else args[0]) * (self.ranks - 1) / self.ranks
        seconds = size * (2 if "allreduce" in name else 1) / LINK_BYTES[self.gpu.has_nvlink]
        if self.ranks > 1:
            gathered = size if "allgather" in name else 0.0
            self.counts[self._part(), COMMUNICATION] += Count(kernels=1, gathered_bytes=gathered, seconds=seconds)

    def _matmul_kind(self, shape: costs.MatmulShape) -> str:
        if not self.has_adapter or self._part() not in (ATTENTION_PROJECTIONS, MLP_PROJECTIONS):
            return BASE
        return BASE if frozenset((shape.inner, shape.columns)) in self.base_shapes else ADAPTER

    def _record(self, operator: OpOverload, args: Any, kwargs: dict[str, Any], results: object) -> None:
        rated = self.gpu.flops or 1.0
        if costs.makes_the_host_wait(operator, args, kwargs):
            self._add_wait()
        if operator.namespace == "c10d":
            self._add_collective(costs.name_of(operator), args)
        elif costs.launches_a_kernel(operator):
            size = costs.bytes_moved(operator, args, kwargs, results)
            if shape := costs.matmul_shape(operator, args):
                self._add(
                    self._matmul_kind(shape), size, shape.flops, MATMUL_SHARE * rated * (2 if shape.is_fp8 else 1)
                )
            elif flops := costs.attention_flops(operator, args, kwargs):
                self._add(ATTENTION, size, flops, ATTENTION_SHARE * rated)
            elif size:
                self._add(OTHER, size)

    def __torch_dispatch__(self, operator: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        results = super().__torch_dispatch__(operator, types, args, kwargs)
        if self.is_recording and self.is_counting:
            self._record(operator, args, kwargs or {}, results)
        return results

    def as_compiled(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """Its kernels are those of Inductor. Their bytes are in proportion to the tokens."""
        kernels = fused_kernels(graph, inputs)
        traced_tokens = next(value for value in inputs if isinstance(value, Tensor)).shape[0].node.hint  # type: ignore[attr-defined]
        run = super().as_compiled(graph, inputs)

        def counted(inputs: list[Any]) -> Any:
            for kernel in kernels if self.is_recording else ():
                self._add(OTHER, kernel.bytes * _tokens(inputs) / traced_tokens)
            return run(inputs)

        counted._boxed_call = True  # type: ignore[attr-defined]
        return counted

    @contextlib.contextmanager
    def _counting(self, *more_waits: tuple[object, str]) -> Iterator[None]:
        """Count what this block does. Each of `more_waits` names a function that waits for the device."""

        def waiting(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: object, **kwargs: object) -> object:
                if torch._C._len_torch_dispatch_stack():  # Otherwise it is another thread, or this counter itself.
                    self._add_wait()
                return function(*args, **kwargs)

            return call

        # These wait for the device without going through PyTorch's dispatcher.
        waits = [(Tensor, "tolist"), (Tensor, "cpu"), (meters, "synchronize"), *more_waits]
        with contextlib.ExitStack() as stack:
            for owner, name in waits:
                stack.enter_context(patch.object(owner, name, waiting(getattr(owner, name))))
            stack.enter_context(patch.object(self, "is_recording", True))
            yield

    @contextlib.contextmanager
    def recording(self, runner: Runner) -> Iterator[None]:
        """Count a training step. Whatever is outside a micro-batch belongs to the optimizer step."""
        from deepspeed.accelerator import get_accelerator

        def checkpoint(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
            return torch.utils.checkpoint.checkpoint(self.within(LAYER, layer), *args, **kwargs)

        engine = runner.training_engine
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch.object(Trainer, "_accumulate", self.within(REST, Trainer._accumulate)))
            stack.enter_context(patch.object(engine, "backward", self.within(GRADIENTS, engine.backward)))
            if engine.stage == 3:  # It reduces gradients in hooks, which would count as the work of a layer.
                reduce = self.within(GRADIENTS, engine.zero.reduce_ready_partitions_and_remove_grads)
                stack.enter_context(patch.object(engine.zero, "reduce_ready_partitions_and_remove_grads", reduce))
            stack.enter_context(patch.object(checkpointing, "checkpoint", checkpoint))
            stack.enter_context(self._counting((get_accelerator(), "synchronize")))
            yield
