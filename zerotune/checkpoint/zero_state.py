"""Take the training state out of a DeepSpeed engine, and put it back.

DeepSpeed's own checkpoints are not used: they are pickles tied to a rank count, and its universal format knows only
Adam's state and mixes up two parameter groups.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from zerotune.checkpoint import experts
from zerotune.checkpoint.shards import Buffer, Fragment, Reader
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


def _unquantized(state: dict[str, Any]) -> dict[str, Any]:
    """8-bit blocks follow the rank's buffer, not the parameters, so they are saved plain, from the host."""
    if "qmap1" not in state:
        return state
    from bitsandbytes.functional import dequantize_blockwise

    moments = {
        key: dequantize_blockwise(state[key], absmax=state[scales], code=state[code], blocksize=_BLOCK).float().cpu()
        for key, (scales, code) in _QUANTIZED.items()
    }
    return {"step": state["step"], **moments}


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


def capture(runner: Runner, with_frozen: bool) -> tuple[list[Buffer], dict[str, Any]]:
    """This rank's tensors, and a description of the rest, which is the same on every rank."""
    zero, buffers = runner.engine.optimizer, []
    description: dict[str, Any] = {}
    for flat, fragments in _masters(runner):
        state = _unquantized(zero.optimizer.state.get(flat, {}))
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.dim()}
        buffers.append(Buffer(fragments, {"weight": flat, **tensors}))
        scalars = {key: value for key, value in state.items() if key not in tensors}  # such as the step count
        description = {"kinds": list(tensors), "scalars": {key: float(value) for key, value in scalars.items()}}
    if runner.engine.fp16_enabled():
        description["loss_scaler"] = {
            key: getattr(zero.loss_scaler, key) for key in _LOSS_SCALER if hasattr(zero.loss_scaler, key)
        }
    for name, tensor in _stored_tensors(runner, with_frozen).items():
        if not tensor.requires_grad:
            values, start = local_part(tensor, runner.ranks)
            buffers.append(Buffer([Fragment(name, start, len(values), 0)], {"weight": values.to("cpu", copy=True)}))
    return buffers, description


def describe_tensors(runner: Runner, with_frozen: bool) -> dict[str, dict[str, Any]]:
    described = {}
    for name, tensor in _stored_tensors(runner, with_frozen).items():
        own_name, shape = experts.own_form(runner.scorer, name, list(shape_of(tensor)))
        described[own_name] = {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch.")}
    return described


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
