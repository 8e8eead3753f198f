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

_SHORTENED_WARMUP = 0.1
_TIMESCALE_WITHOUT_WARMUP = 10_000
"""The inverse square root schedule counts steps in units of the warm-up, or as transformers does, of this."""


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
    arguments: Json = {}
    if scheduler.name != "WarmupLR":
        arguments["total_num_steps"] = total
    if scheduler.name != "WarmupCosineLR":
        arguments["warmup_max_lr"] = spec.learning_rate
    arguments |= scheduler.params | {"warmup_num_steps": max(1, warmup)}
    try:
        return scheduler_as_function(scheduler.name, spec.learning_rate, arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{spec.json_file}: scheduler.params: {first_line(error)}") from None


def _warmup_steps(warmup: float, total: int) -> int:
    """A warm-up below 1 is a fraction of the run, and any other is a number of steps."""
    if warmup >= 1:
        return int(warmup)
    # In floating point, 0.07 * 100 is just above 7, which without the rounding would become 8 steps.
    return math.ceil(round(warmup * total, 6))


def asked_warmup(spec: OptimizerSpec, total: int) -> int:
    """The steps of warm-up that the options or the DeepSpeed JSON's scheduler ask for."""
    if isinstance(spec.scheduler, JsonClass) and "warmup_num_steps" in spec.scheduler.params:
        steps = spec.scheduler.params["warmup_num_steps"]
        if not isinstance(steps, int) or steps < 0:
            raise UserError(
                f"{spec.json_file}: scheduler.params: warmup_num_steps is {steps!r}, not a number of steps."
            )
        return steps
    return _warmup_steps(spec.warmup, total)


def warmup_of_run(spec: OptimizerSpec, total: int) -> int:
    """The steps of warm-up. A run that ended inside it would never reach its learning rate."""
    asked = asked_warmup(spec, total)
    if asked > total and spec.shortens_warmup:
        return _warmup_steps(_SHORTENED_WARMUP, total)
    return asked


def lr_schedule(spec: OptimizerSpec, total: int, starts_at_zero: bool = False) -> Callable[[int], float]:
    """The learning rate of each step, counted from 1, in a run of `total` steps.

    Warm-up reaches the peak on its last step, so that no step is wasted at a learning rate of 0. With
    `starts_at_zero` it is one step later, as in transformers' Trainer.
    """
    scheduler = spec.scheduler
    peak = spec.learning_rate
    warmup = warmup_of_run(spec, total)
    if isinstance(scheduler, JsonClass):
        return _deepspeed_schedule(scheduler, spec, warmup, total)

    def learning_rate(step: int) -> float:
        if step <= warmup:
            warmed_steps = step - 1 if starts_at_zero else step
            return peak * warmed_steps / warmup
        if scheduler == "inverse_sqrt":
            timescale = warmup or _TIMESCALE_WITHOUT_WARMUP
            return max(spec.min_lr, peak / math.sqrt(1 + (step - 1 - warmup) / timescale))
        progress = (step - 1 - warmup) / (total - warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return spec.min_lr + (peak - spec.min_lr) * factors[scheduler]

    return learning_rate
