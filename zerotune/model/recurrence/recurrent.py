"""Short convolutions, gated delta nets and Mamba2 on a prefix tree.

transformers computes each through a function of a standard name, which runs the fla, causal-conv1d or mamba-ssm package
where one is installed. Only these functions mix tokens, so they are wrapped, and the projections around them still run
once on the whole row.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerotune.attention.interface import Packing
from zerotune.distributed import patches
from zerotune.kernels.choice import Chooser
from zerotune.model.recurrence import delta_kernels, scans
from zerotune.model.structure.skeleton import decoder_layers, recurrent_modules

Function = Callable[..., Any]


def _of_heads(parameter: Tensor | None, heads: slice) -> Tensor | None:
    return None if parameter is None else parameter[heads]


def _convolve(
    original: Function, hidden: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """A causal convolution of a [1, channels, tokens] row, in which each branch looks back along its path."""
    packing = kwargs.pop("packing", None)
    if packing is None:
        return original(hidden, weight, bias, *args, **kwargs)
    context = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    gather = packing.schedule.with_context(context)

    def convolve(rows: Sequence[Tensor], channels: slice) -> Tensor:
        spread = gather.spread(rows[0])  # [places, channels]
        output = original(spread.T[None], weight[channels], _of_heads(bias, channels), *args, **kwargs)
        return gather.collect(output[0].T)  # [tokens, channels]

    # The convolution is depthwise, so each channel counts as a head.
    return packing.schedule.mixed(convolve, [hidden[0].T]).T[None]


def _mamba2(original: Function, *args: Tensor, packing: Packing | None = None, **kwargs: Any) -> object:
    if packing is None:
        return original(*args, **kwargs)
    # In Mamba2's notation these are x, dt, A, and then B and C, which map into the state and out of it.
    hidden, step, rate, *projections = args
    # The step size is finished here, so that padding gets a step of zero.
    bias = kwargs.pop("dt_bias", None)
    step = step.float()
    if bias is not None:
        step = step + bias
    if kwargs.pop("dt_softplus", False):
        step = F.softplus(step)
    step = step.clamp(*kwargs.pop("dt_limit", (0.0, None)))

    def run(heads: slice, hidden: Tensor, step: Tensor, into: Tensor, out_of: Tensor, state: Tensor | None) -> object:
        changed = {"D": _of_heads(kwargs.get("D"), heads), "initial_states": state, "return_final_states": True}
        return original(hidden, step, rate[heads], into, out_of, **kwargs | changed)

    def scan(rows: Sequence[Tensor], heads: slice) -> Tensor:
        return scans.in_batches(packing.schedule, functools.partial(run, heads), rows)

    return packing.schedule.mixed(scan, [tensor[0] for tensor in (hidden, step, *projections)])[None]


def _not_fused(*_: object, **__: object) -> None:
    """Mamba2's kernel for a whole mixer knows no trees, and would bypass an adapter. None makes the mixer go on."""


_WRAPPERS: dict[str, Function] = {
    "causal_conv1d_fn": _convolve,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _not_fused,
}
_DELTA_RULES = {"torch_chunk_gated_delta_rule": False, "chunk_kimi_delta_attention": True}
"""For each, whether every channel of a key has its own decay."""
_PACKAGES = {
    "causal_conv1d_fn": ("causal_conv1d", "causal-conv1d"),
    "torch_chunk_gated_delta_rule": ("fla", "flash-linear-attention"),
    "chunk_kimi_delta_attention": ("fla", "flash-linear-attention"),
    "mamba2_chunk_scan": ("mamba_ssm", "mamba-ssm"),
}


class _Relay:
    """Hands a layer's packing to its recurrent modules, because not every layer passes its keyword arguments on."""

    packing: Packing | None = None

    def take(self, forward: Function, *args: Any, **kwargs: Any) -> object:
        self.packing = kwargs.get("packing")
        return forward(*args, **kwargs)

    def give(self, _: nn.Module, args: object, kwargs: dict[str, object]) -> tuple[object, dict[str, object]]:
        if self.packing:
            return args, kwargs | {"packing": self.packing}
        return args, kwargs


def _modeling_files(model: nn.Module) -> list[Any]:
    names = {type(module).__module__ for module in recurrent_modules(model)}
    # A file's kernel trials have collectives, so every rank must take the files in the same order.
    return [sys.modules[name] for name in sorted(names)]


def _delta_heads(model: nn.Module) -> tuple[int, tuple[int, int]]:
    """The number of heads in the model's first recurrent module, and the sizes of their keys and values."""
    attributes = vars(recurrent_modules(model)[0])
    heads = attributes.get("num_v_heads") or attributes.get("num_heads") or 4
    key_size = attributes.get("head_k_dim") or attributes.get("head_dim") or 64
    return heads, (key_size, attributes.get("head_v_dim") or key_size)


def follow_trees(model: nn.Module, device: torch.device, dtype: torch.dtype, chooser: Chooser) -> None:
    """Wrap the functions that the model's recurrent layers call. The self-check decides whether that is enough."""
    for modeling in _modeling_files(model):
        for name, wrapper in _WRAPPERS.items():
            patches.wrap_function(modeling, name, wrapper)
        for name, decays_by_channel in _DELTA_RULES.items():
            if hasattr(modeling, name):
                original = patches.own_function(modeling, name)
                heads, sizes = _delta_heads(model)
                wrapper = delta_kernels.choose(original, heads, sizes, decays_by_channel, device, dtype, chooser)
                patches.wrap_function(modeling, name, wrapper)

    recurrent = set(recurrent_modules(model))
    relay = _Relay()
    for layer in decoder_layers(model):
        modules = recurrent.intersection(layer.modules())
        if modules:
            patches.wrap_forward(layer, relay.take)
            for module in modules - {layer}:
                module.register_forward_pre_hook(relay.give, with_kwargs=True)


def kernel_packages(model: nn.Module) -> dict[str, str]:
    """The packages with GPU kernels for the model's recurrent layers, as their import and installation names."""
    files = _modeling_files(model)
    packages = {}
    for function_name, (import_name, installation_name) in _PACKAGES.items():
        if any(hasattr(file, function_name) for file in files):
            packages[import_name] = installation_name
    return packages
