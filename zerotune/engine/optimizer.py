"""The optimizer, and the learning rate as a pure function of the step."""

import math
from collections.abc import Callable, Iterable

import torch

from zerotune.distributed.parameters import shape_of
from zerotune.distributed.zero_engine import scheduler_as_function
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.options.deepspeed_json import JsonClass
from zerotune.options.resolved import OptimizerSpec


def make_optimizer(parameters: Iterable[torch.Tensor], spec: OptimizerSpec) -> torch.optim.Optimizer:
    """PyTorch's own optimizer. Its fused Adam needs no compiler, and also runs on the CPU, where offloading puts it."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": members, "weight_decay": spec.weight_decay if is_matrix else 0.0}
        for is_matrix in (True, False)
        if (members := [parameter for parameter in trained if (len(shape_of(parameter)) > 1) == is_matrix])
    ]
    name = spec.optimizer.name
    arguments: Json = {"lr": spec.learning_rate, **spec.optimizer.params}
    if name != "SGD":
        arguments["eps"] = spec.eps
    if "Adam" in name:
        arguments["betas"] = spec.betas
    if name == "AdamW8bit":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(groups, **arguments)
    if name in ("Adam", "AdamW"):
        arguments["fused"] = True
    try:
        return getattr(torch.optim, name)(groups, **arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{spec.json_file}: optimizer.params: {first_line(error)}") from None


def _deepspeed_schedule(scheduler: JsonClass, spec: OptimizerSpec, warmup: int, total: int) -> Callable[[int], float]:
    arguments: Json = {"warmup_num_steps": max(1, warmup)}
    if scheduler.name != "WarmupLR":
        arguments["total_num_steps"] = total
    if scheduler.name != "WarmupCosineLR":
        arguments["warmup_max_lr"] = spec.learning_rate
    try:
        return scheduler_as_function(scheduler.name, spec.learning_rate, arguments | scheduler.params)
    except (TypeError, ValueError) as error:
        raise UserError(f"{spec.json_file}: scheduler.params: {first_line(error)}") from None


def lr_schedule(spec: OptimizerSpec, total: int, starts_at_zero: bool = False) -> Callable[[int], float]:
    """The learning rate of each step, counted from 1, in a run of `total` steps.

    Warm-up reaches the peak on its last step, so that no step is wasted at a learning rate of 0. With
    `starts_at_zero` it is one step later, as in transformers' Trainer.
    """
    scheduler, peak = spec.scheduler, spec.learning_rate
    warmup = math.ceil(round(spec.warmup * total, 6)) if spec.warmup < 1 else int(spec.warmup)
    if isinstance(scheduler, JsonClass):
        return _deepspeed_schedule(scheduler, spec, warmup, total)

    def learning_rate(step: int) -> float:
        if step <= warmup:
            return peak * (step - starts_at_zero) / warmup
        progress = (step - 1 - warmup) / (total - warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return spec.min_lr + (peak - spec.min_lr) * factors[scheduler]

    return learning_rate
