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


def _parameter_groups(parameters: Iterable[torch.Tensor], weight_decay: float) -> list[Json]:
    """Weight decay applies to the matrices that train, and not to biases or the weights of norms."""
    matrices = []
    vectors = []
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        # A parameter that ZeRO-3 has sharded no longer has its own shape.
        if len(shape_of(parameter)) > 1:
            matrices.append(parameter)
        else:
            vectors.append(parameter)
    groups: list[Json] = []
    if matrices:
        groups.append({"params": matrices, "weight_decay": weight_decay})
    if vectors:
        groups.append({"params": vectors, "weight_decay": 0.0})
    return groups


def make_optimizer(parameters: Iterable[torch.Tensor], spec: OptimizerSpec) -> torch.optim.Optimizer:
    """PyTorch's own optimizer. Its fused Adam needs no compiler, and also runs on the CPU, where offloading puts it."""
    groups = _parameter_groups(parameters, spec.weight_decay)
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


def _warmup_steps(warmup: float, total: int) -> int:
    """A warm-up below 1 is a fraction of the run, and any other is a number of steps."""
    if warmup >= 1:
        return int(warmup)
    # In floating point, 0.07 * 100 is just above 7, which without the rounding would become 8 steps.
    return math.ceil(round(warmup * total, 6))


def lr_schedule(spec: OptimizerSpec, total: int, starts_at_zero: bool = False) -> Callable[[int], float]:
    """The learning rate of each step, counted from 1, in a run of `total` steps.

    Warm-up reaches the peak on its last step, so that no step is wasted at a learning rate of 0. With
    `starts_at_zero` it is one step later, as in transformers' Trainer.
    """
    scheduler = spec.scheduler
    peak = spec.learning_rate
    warmup = _warmup_steps(spec.warmup, total)
    if isinstance(scheduler, JsonClass):
        return _deepspeed_schedule(scheduler, spec, warmup, total)

    def learning_rate(step: int) -> float:
        if step <= warmup:
            warmed_steps = step - 1 if starts_at_zero else step
            return peak * warmed_steps / warmup
        progress = (step - 1 - warmup) / (total - warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return spec.min_lr + (peak - spec.min_lr) * factors[scheduler]

    return learning_rate
