"""Short convolutions, gated delta nets and Mamba2 on a prefix tree.

transformers computes each through a function of a standard name, which runs the fla, causal-conv1d or mamba-ssm package
where one is installed. Only these functions mix tokens, so they are wrapped, and the projections around them still run
once on the whole row.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerotune.attention.interface import Packing
from zerotune.distributed import patches
from zerotune.model.delta_rule import gated_delta_rule
from zerotune.model.skeleton import decoder_layers, recurrent_modules
from zerotune.packing.schedule import Schedule

Function = Callable[..., Any]


def _whole_row(schedule: Schedule, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Add the other ranks' pieces of the trunk to [tokens, ...] tensors, in one exchange."""
    if not schedule.piece:
        return list(tensors)
    flat = [tensor.flatten(1) for tensor in tensors]
    parts = schedule.piece.whole(torch.cat(flat, 1)).split([tensor.shape[1] for tensor in flat], 1)
    return [part.unflatten(1, like.shape[1:]).to(like.dtype) for part, like in zip(parts, tensors, strict=True)]


def _own_tokens(schedule: Schedule, row: Tensor) -> Tensor:
    piece = schedule.piece
    return torch.cat([row[piece.start : piece.end], row[piece.trunk :]]) if piece else row


def _convolve(own: Function, hidden: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (packing := kwargs.pop("packing", None)) is None:
        return own(hidden, weight, *args, **kwargs)
    schedule = packing.schedule
    gather = schedule.with_context((weight.shape[-1] - 1) * kwargs.get("dilation", 1))
    spread = gather.spread(*_whole_row(schedule, [hidden[0].T]))
    return _own_tokens(schedule, gather.collect(own(spread.T[None], weight, *args, **kwargs)[0].T)).T[None]


def _scan(packing: Packing, run: Function, tensors: Sequence[Tensor]) -> Tensor:
    """`run` maps [nodes, tokens, ...] tensors and initial states to outputs and final states.

    A token whose inputs are all zero must leave the state as it is, because that is how nodes are padded.
    """
    schedule, scan = packing.schedule, packing.schedule.scan
    sizes = [batch.count * batch.width for level in scan.levels for batch in level]
    rows = _whole_row(schedule, [tensor[0] for tensor in tensors])
    inputs = zip(*(scan.gather.spread(row).split(sizes) for row in rows), strict=True)
    outputs, finals = [], list[Tensor]()
    for level in scan.levels:
        before, finals = torch.cat(finals) if finals else None, []
        for batch in level:
            initial = None if before is None or batch.parents is None else before.index_select(0, batch.parents)
            output, final = run(*(part.unflatten(0, (batch.count, batch.width)) for part in next(inputs)), initial)
            outputs.append(output.flatten(0, 1))
            finals.append(final)
    return _own_tokens(schedule, scan.gather.collect(torch.cat(outputs)))[None]


def _delta_rule(own: Function, *args: Tensor, packing: Packing | None = None, **kwargs: Any) -> object:
    if packing is None:
        return own(*args, **kwargs)

    def run(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None) -> object:
        changed = {"g": decay, "beta": beta, "initial_state": state, "output_final_state": True}
        return own(query, key, value, **kwargs | changed)

    return _scan(packing, run, [*args, kwargs["g"], kwargs["beta"]]), None


def _gated_delta_rule(own: Function, *args: Tensor, packing: Packing | None = None, **kwargs: Any) -> object:
    if packing is None or not kwargs.get("use_qk_l2norm_in_kernel") or (args[0].is_cuda and _has_fla()):
        return _delta_rule(own, *args, packing=packing, **kwargs)
    return _scan(packing, gated_delta_rule, [*args, kwargs["g"], kwargs["beta"]]), None


@functools.cache
def _has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def _mamba2(own: Function, *args: Tensor, packing: Packing | None = None, **kwargs: Any) -> object:
    if packing is None:
        return own(*args, **kwargs)
    hidden, step, rate, *projections = args
    # The step size is finished here, so that padding gets a step of zero.
    step = step.float() if (bias := kwargs.pop("dt_bias", None)) is None else step.float() + bias
    step = F.softplus(step) if kwargs.pop("dt_softplus", False) else step
    step = step.clamp(*kwargs.pop("dt_limit", (0.0, None)))

    def run(hidden: Tensor, step: Tensor, into: Tensor, out_of: Tensor, state: Tensor | None) -> object:
        return own(hidden, step, rate, into, out_of, **kwargs | {"initial_states": state, "return_final_states": True})

    return _scan(packing, run, [hidden, step, *projections])


def _not_fused(*_: object, **__: object) -> None:
    """Mamba2's kernel for a whole mixer knows no trees, and would bypass an adapter. None makes the mixer go on."""


_WRAPPERS: dict[str, Function] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _not_fused,
}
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
        return args, kwargs | {"packing": self.packing} if self.packing else kwargs


def _modeling_files(model: nn.Module) -> set[Any]:
    return {sys.modules[type(module).__module__] for module in recurrent_modules(model)}


def follow_trees(model: nn.Module) -> None:
    """Wrap the functions that the model's recurrent layers call. The self-check decides whether that is enough."""
    for modeling in _modeling_files(model):
        for name, wrapper in _WRAPPERS.items():
            patches.wrap_function(modeling, name, wrapper)
    recurrent, relay = set(recurrent_modules(model)), _Relay()
    for layer in decoder_layers(model):
        if modules := recurrent.intersection(layer.modules()):
            patches.replace_forward(layer, relay.take, layer.forward)
            for module in modules - {layer}:
                module.register_forward_pre_hook(relay.give, with_kwargs=True)


def kernel_packages(model: nn.Module) -> dict[str, str]:
    """The packages with GPU kernels for the model's recurrent layers, as their import and installation names."""
    files = _modeling_files(model)
    return dict(package for name, package in _PACKAGES.items() if any(hasattr(file, name) for file in files))
