"""Take the training state out of a running model, and put it back.

DeepSpeed's own checkpoints are not used. They are pickles tied to one number of ranks, and its universal format knows
only Adam's state and mixes up two parameter groups.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from zerotune.checkpoint.carried import Carried
from zerotune.checkpoint.shards import Buffer, Reader
from zerotune.distributed import experts
from zerotune.distributed.optimizer_state import Flat, OptimizerState
from zerotune.distributed.parameters import Fragment, local_part, shape_of, stored_tensors
from zerotune.engine.runner import Runner
from zerotune.formats import OptimizerEntry, TensorEntry


class LiveState:
    """What a checkpoint takes from a model that is training."""

    def __init__(self, runner: Runner, with_frozen: bool, with_optimizer: bool, carried: Carried) -> None:
        self.is_first_rank = runner.ranks.is_first
        self.with_optimizer = with_optimizer
        self.optimizer = OptimizerState(runner.training_engine)
        stored = stored_tensors(runner.model, with_frozen)
        self.frozen = {name: tensor for name, tensor in stored.items() if not tensor.requires_grad}
        self.tensors: dict[str, TensorEntry] = {}
        for name, tensor in stored.items():
            # Expert parallelism renames and splits some tensors. A checkpoint has them as the model itself does.
            stored_name, shape = experts.own_form(runner.model, name, list(shape_of(tensor)))
            self.tensors[stored_name] = {"shape": shape, "dtype": str(tensor.dtype).removeprefix("torch.")}
        self.carried = carried.local_tensors
        self.tensors |= carried.entries

    def capture(self) -> tuple[list[Buffer], OptimizerEntry]:
        """Views of this rank's tensors, and the rest of the optimizer's state, which is the same on every rank."""
        buffers = []
        entry: OptimizerEntry = {"kinds": [], "scalars": {}}
        for master in self.optimizer.masters:
            tensors: dict[str, Flat] = {}
            scalars: dict[str, float] = {}
            if self.with_optimizer:
                tensors, scalars = self.optimizer.of(master)
            buffers.append(Buffer(master.fragments, {"weight": master.weights, **tensors}))
            entry = {"kinds": list(tensors), "scalars": scalars}
        loss_scaler = self.optimizer.loss_scaler()
        if loss_scaler:
            entry["loss_scaler"] = loss_scaler
        for name, tensor in self.frozen.items():
            # Every rank has all of an unsharded tensor, so only the first writes it.
            values, start = local_part(tensor, takes_unsharded=self.is_first_rank)
            fragment = Fragment(name, start, length=len(values), offset=0)
            buffers.append(Buffer([fragment], {"weight": values}))
        for name, tensor in self.carried.items():
            fragment = Fragment(name, start=0, length=tensor.numel(), offset=0)
            buffers.append(Buffer([fragment], {"weight": tensor.flatten()}))
        return buffers, entry

    @torch.no_grad()
    def first_not_finite(self, dtype: torch.dtype) -> str | None:
        """The name of a trained tensor that would hold NaN or infinity in this dtype, if there is one."""
        names = []
        extremes: list[Tensor] = []
        for weights, fragments in self.optimizer.masters:
            for name, _, length, offset in fragments:
                if length:
                    names.append(name)
                    # A NaN or an overflow shows in the minimum or the maximum, so only these two need to be cast.
                    extremes.extend(weights[offset : offset + length].aminmax())
        if not names:
            return None
        # They are read together, so that the host waits for the device only once.
        finite_extremes = torch.stack(extremes).to(dtype).isfinite().view(-1, 2)  # [fragments, 2]
        are_finite = finite_extremes.all(1).tolist()
        for name, is_finite in zip(names, are_finite, strict=True):
            if not is_finite:
                return name
        return None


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
