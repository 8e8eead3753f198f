"""Run MLPs and experts on a few thousand tokens at a time, so that their wide activations never exist for a long row.

Only a module's inputs are saved, and the backward pass recomputes one tile after another. That takes the place of the
recomputation that gradient checkpointing would do, so a checkpointed layer does hardly more work.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import get_device_states, set_device_states
from transformers.pytorch_utils import Conv1D

from zerotune.distributed import patches
from zerotune.kernels.choice import close
from zerotune.model import layer_pass
from zerotune.model.structure.skeleton import decoder_layers, fused_weights

Forward = Callable[..., Any]
_CHECKED_TILE = 8


def _is_linear(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Linear | Conv1D)


def _is_experts(module: nn.Module) -> bool:
    """peft wraps the experts once for each adapted parameter."""
    while hasattr(module, "parameter_name"):
        module = module.get_submodule("base_layer")
    return bool(fused_weights(module))


def _takes_one_tensor(module: nn.Module) -> bool:
    """Whatever mixes tokens also takes a mask or a cache."""
    return len(inspect.signature(type(module).forward).parameters) == 2


def _is_dense_mlp(module: nn.Module) -> bool:
    for part in module.modules():
        # A convolution mixes tokens. An MoE's router stays outside the tiles, because transformers records its logits.
        if isinstance(part, nn.Conv1d | nn.ModuleList) or _is_experts(part):
            return False
    return _takes_one_tensor(module) and sum(map(_is_linear, module.children())) > 1


def mlps(layer: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules in the layer that are a dense MLP or an MoE's experts."""
    for module in layer.children():
        if _is_experts(module) or _is_dense_mlp(module):
            yield module
        elif not isinstance(module, nn.ModuleList):
            yield from mlps(module)


def _norms(layer: nn.Module) -> list[nn.Module]:
    """Unless a fused kernel takes its place, a norm makes several fp32 copies of the whole row in each pass."""
    return [module for module in layer.children() if "Norm" in type(module).__name__ and _takes_one_tensor(module)]


def _tiles_of(size: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each tile's part of these [tokens, ...] tensors."""
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


class _Replay:
    """One call of a module, which can be repeated with the same kernels and the same dropout masks."""

    def __init__(self, run: Callable[[Sequence[Tensor]], Tensor], size: int, like: Tensor) -> None:
        self.run = run
        self.size = size
        self.device = like.device
        self.layer_pass = layer_pass.current()
        self.host_state = torch.get_rng_state()
        self.devices, self.device_states = get_device_states(like)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """In this block, tiles that run in their first order give their first results."""
        with torch.random.fork_rng(self.devices), layer_pass.running(self.layer_pass), torch.enable_grad():
            torch.set_rng_state(self.host_state)
            if self.devices:
                set_device_states(self.devices, self.device_states, device_type=self.device.type)
            yield


def _add_in_fp32(totals: list[Tensor | None], gradients: Sequence[Tensor | None]) -> None:
    for index, gradient in enumerate(gradients):
        total = totals[index]
        if gradient is None:  # No token of the tile was routed through this parameter.
            continue
        if total is None:
            totals[index] = gradient.to(torch.float32, copy=True)
        else:
            total.add_(gradient)


class _Tiled(torch.autograd.Function):
    """The forward pass only saves the inputs and allocates the output, which `_in_tiles` then fills.

    Gradient checkpointing stops recomputing once the last tensor has been saved, so it usually skips the filling.
    Each parameter gets one gradient, however many tiles there are, so ZeRO's ranks need not agree on their number.
    """

    @staticmethod
    def forward(ctx: Any, replay: _Replay, input_count: int, *tensors: Tensor) -> Tensor:
        ctx.replay = replay
        # ZeRO-3 gathers the parameters again for the backward pass, so they are kept as they are, and not saved.
        ctx.parameters = tensors[input_count:]
        ctx.save_for_backward(*tensors[:input_count])
        return torch.empty_like(tensors[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        replay = ctx.replay
        inputs = ctx.saved_tensors
        wanted = [index for index in range(len(inputs)) if ctx.needs_input_grad[2 + index]]
        to_inputs = {index: torch.empty_like(inputs[index]) for index in wanted}
        to_parameters: list[Tensor | None] = [None] * len(ctx.parameters)

        def add_tile(tile_upstream: Tensor, tile_inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
            leaves = [tensor.detach() for tensor in tile_inputs]
            variables = [leaves[index].requires_grad_() for index in wanted]
            gradients = torch.autograd.grad(
                replay.run(leaves), [*variables, *ctx.parameters], tile_upstream, allow_unused=True
            )
            for result, gradient in zip(results, gradients[: len(wanted)], strict=True):
                result.copy_(gradient)
            _add_in_fp32(to_parameters, gradients[len(wanted) :])

        with replay.restored():
            for tile_upstream, *parts in _tiles_of(replay.size, upstream, *inputs, *to_inputs.values()):
                add_tile(tile_upstream, parts[: len(inputs)], parts[len(inputs) :])
        # Autograd rounds each parameter's total to the parameter's own dtype.
        return None, None, *map(to_inputs.get, range(len(inputs))), *to_parameters


def _in_tiles(module: nn.Module, size: int, forward: Forward, args: object, kwargs: object) -> Tensor:
    """All arguments are [..., width] tensors for the same tokens, and the result is like the first of them."""
    tensors, structure = tree_flatten((args, kwargs))
    shape = tensors[0].shape
    rows = [tensor.flatten(0, -2) for tensor in tensors]  # [tokens, width] each

    def run(tile: Sequence[Tensor]) -> Tensor:
        if len(shape) > 2:
            tile = [tensor[None] for tensor in tile]  # The module expects a batch dimension.
        tile_args, tile_kwargs = tree_unflatten(tile, structure)
        return forward(*tile_args, **tile_kwargs).flatten(0, -2)

    if torch.is_grad_enabled():
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        output = _Tiled.apply(_Replay(run, size, rows[0]), len(rows), *rows, *trained)
    else:
        output = torch.empty_like(rows[0])
    with torch.no_grad():
        for result, *tile in _tiles_of(size, output.detach(), *rows):
            result.copy_(run(tile))
    return output.view(shape)


@dataclass
class Tiling:
    """Which of a model's modules run in tiles, and in tiles of how many tokens."""

    modules: set[nn.Module] = field(default_factory=set)
    tokens: int = 0
    """With 0, every module runs whole."""
    _unchecked: set[nn.Module] = field(default_factory=set)

    def install(self, model: nn.Module) -> None:
        """Wrap the layers' MLPs and norms. They run as before until `tokens` is set."""
        for layer in decoder_layers(model):
            for module in (*mlps(layer), *_norms(layer)):
                self.modules.add(module)
                patches.wrap_forward(module, self._forward, module)

    def has_mlps(self, model: nn.Module) -> bool:
        """Whether any of the model's MLPs can run in tiles."""
        return any(self.modules.intersection(mlps(layer)) for layer in decoder_layers(model))

    def check(self, run_model: Callable[[], object]) -> None:
        """Compare each module with its tiled form, in one pass. Only those that it has shown to agree remain."""
        self._unchecked = self.modules
        self.modules = set()
        run_model()
        self._unchecked = set()

    def _checked(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> object:
        self._unchecked.remove(module)
        tiled = None
        with contextlib.suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            tiled = _in_tiles(module, _CHECKED_TILE, forward, args, kwargs)
        whole = forward(*args, **kwargs)
        if tiled is not None and tiled.dtype == whole.dtype and close(tiled, whole):
            self.modules.add(module)
        return whole

    def _forward(self, module: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> object:
        if module in self._unchecked:
            return self._checked(module, forward, args, kwargs)
        if self.tokens and module in self.modules:
            hidden, *_ = *args, *kwargs.values()
            if hidden.shape[:-1].numel() > self.tokens:
                return _in_tiles(module, self.tokens, forward, args, kwargs)
        return forward(*args, **kwargs)
