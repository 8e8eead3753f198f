"""A model after the product's own transforms and self-check, in this process and without an engine."""

from dataclasses import replace

import torch

from zerotune.distributed.ranks import Ranks
from zerotune.kernels.choice import MeasuringChooser
from zerotune.model.selfcheck import choose_path
from zerotune.model.transforms.order import Placement, transform
from zerotune.options.resolved import Execution

CPU = torch.device("cpu")
ONE_RANK = Ranks(0, 1, CPU, None)


def chooser(*allowed, is_timed=False, **others):
    return MeasuringChooser(ONE_RANK, torch.float32, allowed, is_timed, **others)


def transformed(model, longest=32, kernels=None, layers_to_checkpoint=None, **changes):
    """Returns the model's path. `kernels` is a chooser, and `changes` are fields of `Execution`."""
    kernels = kernels or chooser()
    execution = replace(Execution("fp32", 64, checkpointed_layers=0, kernels=frozenset(kernels.allowed)), **changes)

    def self_check(model):
        return choose_path(model, execution.layouts, ("sdpa", "eager"), CPU, longest, lambda verdict: verdict)

    return transform(
        model, execution, Placement(CPU, longest, layers_to_checkpoint=layers_to_checkpoint), kernels, self_check
    )
