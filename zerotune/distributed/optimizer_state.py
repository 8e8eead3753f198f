"""Read and write the fp32 master weights and the optimizer state that ZeRO keeps on this rank."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from zerotune.distributed import experts, patches
from zerotune.distributed.parameters import Fragment, local_part, shape_of
from zerotune.distributed.zero_engine import ZeroEngine
from zerotune.formats import OptimizerEntry

_LOSS_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_QUANTIZED = {"state1": ("absmax1", "qmap1"), "state2": ("absmax2", "qmap2")}
_BLOCK = 256  # bitsandbytes quantizes its 8-bit state in blocks of this many values.


class Flat(Protocol):
    """A one-dimensional tensor, or something that computes one a slice at a time."""

    @property
    def dtype(self) -> torch.dtype: ...
    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> Tensor: ...


class Master(NamedTuple):
    """A flat fp32 tensor that this rank's optimizer updates, and the ranges of parameters that lie in it."""

    weights: Tensor
    fragments: list[Fragment]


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


def _masters(engine: ZeroEngine) -> Iterator[Master]:
    zero, names = engine.zero, {id(parameter): name for name, parameter in engine.module.named_parameters()}
    if engine.stage == 3:
        for flat, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            fragments: list[Fragment] = []
            offset = 0
            for parameter in parameters:
                values, start = local_part(parameter, takes_unsharded=False)
                whole = Fragment(names[id(parameter)], start, len(values), offset)
                fragments += experts.own_fragments(engine.module, whole, list(shape_of(parameter)))
                offset += parameter.partition_numel()
            yield Master(flat, fragments)
        return
    groups = zero.bit16_groups if hasattr(zero, "bit16_groups") else zero.bf16_groups
    for group, parameters in zip(zero.optimizer.param_groups, groups, strict=True):
        fragments = []
        for parameter in parameters:
            mapping = parameter._hp_mapping
            if mapping is not None:  # This rank holds a part of it.
                source = mapping.lp_fragment_address
                target = mapping.hp_fragment_address
                fragments.append(Fragment(names[id(parameter)], source.start, source.numel, target.start))
        yield Master(group["params"][0], fragments)


class OptimizerState:
    """This rank's master weights and optimizer state. Their layout is computed once, and not at every save."""

    def __init__(self, engine: ZeroEngine) -> None:
        self.engine = engine
        self.optimizer = engine.zero.optimizer
        self.masters = list(_masters(engine))

    def of(self, master: Master) -> tuple[dict[str, Flat], dict[str, float]]:
        """The optimizer's tensors for one buffer, and its scalars, such as the step count."""
        state = self.optimizer.state.get(master.weights, {})
        tensors: dict[str, Flat] = {}
        if "qmap1" in state:  # 8-bit blocks follow the rank's buffer and not the parameters, so they are saved as fp32.
            for key, (scales, code) in _QUANTIZED.items():
                tensors[key] = _Dequantized(state[key], state[scales], state[code])
            return tensors, {"step": float(state["step"])}
        scalars = {}
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dim():
                tensors[key] = value
            else:
                scalars[key] = float(value)
        return tensors, scalars

    def loss_scaler(self) -> dict[str, float]:
        """The state of fp16's loss scaling. It is empty in other precisions."""
        if not self.engine.uses_fp16:
            return {}
        scaler = self.engine.zero.loss_scaler
        return {key: getattr(scaler, key) for key in _LOSS_SCALER if hasattr(scaler, key)}

    def _set_quantized(self, weights: Tensor, tensors: dict[str, Tensor], step: int) -> None:
        from bitsandbytes.functional import quantize_blockwise

        with patches.only_parameter(self.optimizer, weights):
            self.optimizer.init_state(self.optimizer.param_groups[0], weights, 0, 0)
        state = self.optimizer.state[weights]
        state.update(tensors, step=step)
        if "qmap1" not in state:  # Small buffers stay in fp32.
            return
        for key, (scales, code) in _QUANTIZED.items():
            state[key], quantization = quantize_blockwise(tensors[key], code=state[code], blocksize=_BLOCK)
            state[scales] = quantization.absmax

    @torch.no_grad()
    def restore(self, stored: OptimizerEntry, read_into: Callable[[Tensor, str, str, int], None]) -> None:
        """Load a checkpoint's state. `read_into(target, name, kind, start)` fills a tensor from its files."""
        for weights, fragments in self.masters:
            tensors = {kind: torch.zeros_like(weights) for kind in stored["kinds"]}
            for kind, tensor in {"weight": weights, **tensors}.items():
                for name, start, length, offset in fragments:
                    read_into(tensor[offset : offset + length], name, kind, start)
            if "state1" in tensors:
                self._set_quantized(weights, tensors, int(stored["scalars"]["step"]))
            elif tensors or stored["scalars"]:
                # Each buffer counts its own steps, in a tensor that a fused optimizer needs on the buffer's device.
                device = weights.device if self.optimizer.defaults.get("fused") else "cpu"
                scalars = {key: torch.tensor(value, device=device) for key, value in stored["scalars"].items()}
                self.optimizer.state[weights] = tensors | scalars
        for key, value in stored.get("loss_scaler", {}).items():
            setattr(self.engine.zero.loss_scaler, key, value)
        self._refresh_model()

    def _refresh_model(self) -> None:
        """The model's weights are copies of the masters, and under ZeRO-3 some are still gathered from before."""
        zero = self.engine.zero
        if self.engine.stage != 3:
            zero.update_lp_params()
            return
        zero.checkpoint_event_prologue()
        for index in range(len(self.masters)):
            zero._reassign_or_swap_out_partitioned_parameters(index)
        zero.checkpoint_event_epilogue()
        # That has gathered the small parameters. A new engine has them sharded, and only if it finds one missing in the
        # first pass does it learn which module reads another's weights, as tied trainable token rows do.
        zero.parameter_offload.partition_all_parameters()
