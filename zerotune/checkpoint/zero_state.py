"""Take the training state out of a DeepSpeed engine, and put it back.

DeepSpeed's own checkpoints are not used: they are pickles tied to a rank count, and its universal format knows only
Adam's state and mixes up two parameter groups.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zerotune.checkpoint import experts
from zerotune.checkpoint.shards import Buffer, Flat, Fragment, Reader
from zerotune.engine.runner import Runner
from zerotune.engine.weights import local_part
from zerotune.model.shape import shape_of

_LOSS_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_QUANTIZED = {"state1": ("absmax1", "qmap1"), "state2": ("absmax2", "qmap2")}
_BLOCK = 256  # of bitsandbytes' 8-bit state


def _masters(runner: Runner) -> Iterator[tuple[Tensor, list[Fragment]]]:
    """The flat fp32 tensors that this rank's optimizer steps, and what lies in each."""
    zero, names = runner.engine.optimizer, {id(each): name for name, each in runner.scorer.named_parameters()}
    if runner.engine.zero_optimization_stage() == 3:
        for flat, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            fragments: list[Fragment] = []
            offset = 0
            for parameter in parameters:
                values, start = local_part(parameter, runner.ranks)
                whole = Fragment(names[id(parameter)], start, len(values), offset)
                fragments += experts.own_fragments(runner.scorer, whole, list(parameter.ds_shape))
                offset += parameter.partition_numel()
            yield flat, fragments
        return
    groups = zero.bit16_groups if hasattr(zero, "bit16_groups") else zero.bf16_groups
    for group, parameters in zip(zero.optimizer.param_groups, groups, strict=True):
        held = [(names[id(each)], each._hp_mapping) for each in parameters if each._hp_mapping is not None]
        yield (
            group["params"][0],
            [
                Fragment(name, at.lp_fragment_address.start, at.lp_fragment_address.numel, at.hp_fragment_address.start)
                for name, at in held
            ],
        )


@dataclass(frozen=True)
class _Dequantized:
    """An 8-bit moment as fp32, computed one slice at a time. A slice must start at the start of a block."""

    values: Tensor
    scales: Tensor
    code: Tensor
    dtype: torch.dtype = torch.float32

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, span: slice) -> Tensor:
        from bitsandbytes.functional import dequantize_blockwise

        scales = self.scales[span.start // _BLOCK : math.ceil(span.stop / _BLOCK)]
        return dequantize_blockwise(self.values[span], absmax=scales, code=self.code, blocksize=_BLOCK).float()


def _split_state(state: dict[str, Any]) -> tuple[dict[str, Flat], dict[str, float]]:
    """The optimizer's tensors for one buffer, and its scalars, such as the step count."""
    if "qmap1" in state:  # 8-bit blocks follow the rank's buffer, not the parameters, so they are saved as fp32.
        return {
            key: _Dequantized(state[key], state[scales], state[code]) for key, (scales, code) in _QUANTIZED.items()
        }, {"step": float(state["step"])}
    tensors: dict[str, Flat] = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.dim()}
    return tensors, {key: float(value) for key, value in state.items() if key not in tensors}


def _set_quantized(optimizer: Any, flat: Tensor, plain: dict[str, Any]) -> None:
    from bitsandbytes.functional import quantize_blockwise

    group = optimizer.param_groups[0]
    held, group["params"] = group["params"], [flat]  # bitsandbytes looks it up there, and ZeRO-3 keeps that list empty
    optimizer.init_state(group, flat, 0, 0)
    group["params"] = held
    state = optimizer.state[flat]
    for key, (scales, code) in _QUANTIZED.items() if "qmap1" in state else ():
        plain[key], quantization = quantize_blockwise(plain[key], code=state[code], blocksize=_BLOCK)
        plain[scales] = quantization.absmax
    state.update(plain)


class LiveState:
    """What a checkpoint takes from an engine. The layout is worked out once, so a save does not walk the model."""

    def __init__(self, runner: Runner, with_frozen: bool, with_optimizer: bool) -> None:
        self.runner, self.with_optimizer = runner, with_optimizer
        self.masters = list(_masters(runner))
        stored = _stored_tensors(runner, with_frozen)
        self.frozen = {name: tensor for name, tensor in stored.items() if not tensor.requires_grad}
        self.tensors: dict[str, dict[str, Any]] = {}
        """The shape and dtype of each of the model's tensors that is stored."""
        for name, tensor in stored.items():
            own_name, shape = experts.own_form(runner.scorer, name, list(shape_of(tensor)))
            self.tensors[own_name] = {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch.")}

    def capture(self) -> tuple[list[Buffer], dict[str, Any]]:
        """Views of this rank's tensors, and a description of the optimizer, which is the same on every rank."""
        engine, buffers = self.runner.engine, []
        description: dict[str, Any] = {}
        for flat, fragments in self.masters:
            state = engine.optimizer.optimizer.state.get(flat, {}) if self.with_optimizer else {}
            tensors, scalars = _split_state(state)
            buffers.append(Buffer(fragments, {"weight": flat, **tensors}))
            description = {"kinds": list(tensors), "scalars": scalars}
        if engine.fp16_enabled():
            scaler = engine.optimizer.loss_scaler
            description["loss_scaler"] = {key: getattr(scaler, key) for key in _LOSS_SCALER if hasattr(scaler, key)}
        for name, tensor in self.frozen.items():
            values, start = local_part(tensor, self.runner.ranks)
            buffers.append(Buffer([Fragment(name, start, len(values), 0)], {"weight": values}))
        return buffers, description

    @torch.no_grad()
    def first_not_finite(self, dtype: torch.dtype) -> str | None:
        """The name of a trained tensor that would hold NaN or infinity in this dtype. Padding is not looked at."""
        parts = [
            (name, flat[offset : offset + length])
            for flat, fragments in self.masters
            for name, _, length, offset in fragments
            if length
        ]
        if not parts:
            return None
        extremes = torch.stack([extreme for _, values in parts for extreme in values.aminmax()])
        are_finite = extremes.to(dtype).isfinite().view(-1, 2).all(1).tolist()
        return next((name for (name, _), is_finite in zip(parts, are_finite, strict=True) if not is_finite), None)


def _stored_tensors(runner: Runner, with_frozen: bool) -> dict[str, Tensor]:
    """What a checkpoint holds, by name: all that trains, and unless that is an adapter, the rest of the model too."""
    parameters = {name: each for name, each in runner.scorer.named_parameters() if with_frozen or each.requires_grad}
    persistent = runner.scorer.state_dict(keep_vars=True)
    return parameters | {
        name: each for name, each in runner.scorer.named_buffers() if with_frozen and name in persistent
    }


@torch.no_grad()
def restore(runner: Runner, reader: Reader, description: dict[str, Any]) -> None:
    engine, zero = runner.engine, runner.engine.optimizer
    optimizer, stage = zero.optimizer, engine.zero_optimization_stage()
    for flat, fragments in _masters(runner):
        state: dict[str, Any] = {kind: torch.zeros_like(flat) for kind in description["kinds"]}
        for kind, tensor in {"weight": flat, **state}.items():
            for name, start, length, offset in fragments:
                reader.read_into(tensor[offset : offset + length], name, kind, start)
        if "state1" in state:
            _set_quantized(optimizer, flat, state | {"step": int(description["scalars"]["step"])})
        elif state or description["scalars"]:
            # Each buffer counts its own steps, in a tensor that a fused optimizer wants beside it.
            home = flat.device if optimizer.defaults.get("fused") else "cpu"
            optimizer.state[flat] = state | {
                key: torch.tensor(value, device=home) for key, value in description["scalars"].items()
            }
    for key, value in description.get("loss_scaler", {}).items():
        setattr(zero.loss_scaler, key, value)

    # The live weights are copies of the masters, and under ZeRO-3 some are still gathered from before.
    if stage == 3:
        zero.checkpoint_event_prologue()
        for index in range(len(zero.fp32_partitioned_groups_flat)):
            zero._reassign_or_swap_out_partitioned_parameters(index)
        zero.checkpoint_event_epilogue()
    else:
        zero.update_lp_params()


@torch.no_grad()
def load_weights(runner: Runner, reader: Reader, names: Collection[str]) -> None:
    """Into a model that has no optimizer, for evaluating."""
    if runner.engine is not runner.scorer:
        runner.engine.optimizer.partition_all_parameters()  # what is still gathered would be stale
    for name, parameter in runner.scorer.named_parameters():
        if name in names:
            values, start = (
                local_part(parameter, runner.ranks) if hasattr(parameter, "ds_id") else (parameter.data.view(-1), 0)
            )
            reader.read_into(values, name, "weight", start)
