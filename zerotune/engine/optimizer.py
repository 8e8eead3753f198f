"""The optimizer, and its learning rate as a pure function of the step."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from zerotune.errors import UserError, first_line
from zerotune.model.shape import shape_of
from zerotune.options import Settings


def make_optimizer(parameters: Iterable[torch.Tensor], settings: Settings) -> torch.optim.Optimizer:
    """PyTorch's own, whose fused Adam needs no compiler and also runs on the CPU, where offloading puts it."""
    options = settings.options
    trained = [each for each in parameters if each.requires_grad]
    groups = [
        {"params": members, "weight_decay": options.weight_decay if is_matrix else 0.0}
        for is_matrix in (True, False)
        if (members := [each for each in trained if (len(shape_of(each)) > 1) == is_matrix])
    ]
    name, extras = settings.deepspeed.optimizer or (
        {"adamw": "AdamW", "rmsprop": "RMSprop"}.get(options.optimizer, "AdamW8bit"),
        {},
    )
    arguments: dict[str, Any] = {"lr": options.learning_rate, **extras}
    if name != "SGD":
        arguments["eps"] = options.adam_eps
    if "Adam" in name:
        arguments["betas"] = options.adam_betas
    if name == "AdamW8bit":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(groups, **arguments)
    if name in ("Adam", "AdamW"):
        arguments["fused"] = True
    try:
        return getattr(torch.optim, name)(groups, **arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{settings.deepspeed.file}: optimizer.params: {first_line(error)}") from None


def warmup_steps(warmup: float, total: int) -> int:
    return math.ceil(round(warmup * total, 6)) if warmup < 1 else int(warmup)


def _deepspeed_rate(settings: Settings, total: int) -> Callable[[int], float]:
    from deepspeed.runtime import lr_schedules

    assert settings.deepspeed.scheduler is not None and settings.options.learning_rate is not None
    name, params = settings.deepspeed.scheduler
    arguments: dict[str, Any] = {"warmup_num_steps": max(1, warmup_steps(settings.options.warmup, total))}
    arguments |= {} if name == "WarmupLR" else {"total_num_steps": total}
    arguments |= {} if name == "WarmupCosineLR" else {"warmup_max_lr": settings.options.learning_rate}
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=settings.options.learning_rate)
    try:
        scheduler = getattr(lr_schedules, name)(stand_in, **arguments | params)
    except (TypeError, ValueError) as error:
        raise UserError(f"{settings.deepspeed.file}: scheduler.params: {first_line(error)}") from None

    def rate(step: int) -> float:
        scheduler.step(step - 2)  # DeepSpeed counts from -1, and moves on after each step
        return float(scheduler.get_last_lr()[0])

    return rate


def learning_rate(settings: Settings, total: int) -> Callable[[int], float]:
    """Step, from 1 -> rate. Warm-up reaches the peak on its last step, so no step is spent at a rate of 0."""
    if settings.deepspeed.scheduler:
        return _deepspeed_rate(settings, total)
    options = settings.options
    assert options.learning_rate is not None
    peak, warmup = options.learning_rate, warmup_steps(options.warmup, total)

    def rate(step: int) -> float:
        if step <= warmup:
            return peak * step / warmup
        done = (step - 1 - warmup) / (total - warmup)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[options.lr_scheduler]
        return options.min_lr + (peak - options.min_lr) * left

    return rate
