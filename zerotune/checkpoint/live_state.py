"""Take the training state out of a running model, and put it back.

DeepSpeed's own checkpoints are not used. They are pickles tied to one number of ranks, and its universal format knows
only Adam's state and mixes up two parameter groups.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from zerotune.checkpoint.carried import Carried
from zerotune.checkpoint.shards import Buffer, Reader
from zerotune.distributed import experts
from zerotune.distributed.optimizer_state import OptimizerState
from zerotune.distributed.parameters import Fragment, local_part, shape_of
from zerotune.engine.runner import Runner
from zerotune.formats import OptimizerEntry, TensorEntry


def stored_tensors(model: nn.Module, with_frozen: bool) -> dict[str, Tensor]:
    """The parameters that train and, `with_frozen`, the other parameters and the persistent buffers too."""
    if not with_frozen:
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    persistent = model.state_dict(keep_vars=True)
    return dict(model.named_parameters()) | {
        name: buffer for name, buffer in model.named_buffers() if name in persistent
    }


class LiveState:
    """What a checkpoint takes from a model that is training."""

    def __init__(self, runner: Runner, with_frozen: bool, with_optimizer: bool, carried: Carried) -> None:
        self.is_first_rank, self.with_optimizer = runner.ranks.is_first, with_optimizer
        self.optimizer = OptimizerState(runner.training_engine)
        stored = stored_tensors(runner.model, with_frozen)
        self.frozen = {name: tensor for name, tensor in stored.items() if not tensor.requires_grad}
        self.tensors: dict[str, TensorEntry] = {}
        for name, tensor in stored.items():
            own_name, shape = experts.own_form(runner.model, name, list(shape_of(tensor)))
            self.tensors[own_name] = {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch.")}
        self.carried = carried.mine
        self.tensors |= carried.entries

    def capture(self) -> tuple[list[Buffer], OptimizerEntry]:
        """Views of this rank's tensors, and the rest of the optimizer's state, which is the same on every rank."""
        buffers = []
        entry: OptimizerEntry = {"kinds": [], "scalars": {}}
        for master in self.optimizer.masters:
            tensors, scalars = self.optimizer.of(master) if self.with_optimizer else ({}, {})
            buffers.append(Buffer(master.fragments, {"weight": master.weights, **tensors}))
            entry = {"kinds": list(tensors), "scalars": scalars}
        if loss_scaler := self.optimizer.loss_scaler():
            entry["loss_scaler"] = loss_scaler
        for name, tensor in self.frozen.items():
            values, start = local_part(tensor, takes_unsharded=self.is_first_rank)
            buffers.append(Buffer([Fragment(name, start, len(values), 0)], {"weight": values}))
        for name, tensor in self.carried.items():
            buffers.append(Buffer([Fragment(name, 0, tensor.numel(), 0)], {"weight": tensor.flatten()}))
        return buffers, entry

    @torch.no_grad()
    def first_not_finite(self, dtype: torch.dtype) -> str | None:
        """The name of a trained tensor that would hold NaN or infinity in this dtype, if there is one."""
        parts = [
            (name, weights[offset : offset + length])
            for weights, fragments in self.optimizer.masters
            for name, _, length, offset in fragments
            if length
        ]
        if not parts:
            return None
        extremes = torch.stack([extreme for _, values in parts for extreme in values.aminmax()])
        are_finite = extremes.to(dtype).isfinite().view(-1, 2).all(1).tolist()
        return next((name for (name, _), is_finite in zip(parts, are_finite, strict=True) if not is_finite), None)


def restore(runner: Runner, reader: Reader, optimizer: OptimizerEntry) -> None:
    """Load a checkpoint's weights and optimizer state into a model that trains."""
    OptimizerState(runner.training_engine).restore(optimizer, reader.read_into)


@torch.no_grad()
def load_weights(runner: Runner, reader: Reader, names: Collection[str]) -> None:
    """Load these parameters of a checkpoint into a model that has no optimizer, for evaluation."""
    if runner.engine:
        runner.engine.release_gathered()
    for name, parameter in runner.model.named_parameters():
        if name in names:
            values, start = local_part(parameter, takes_unsharded=True)
            reader.read_into(values, name, "weight", start)
