"""The `TrainerState` of transformers, which TRL gives to reward functions."""

import math
from collections.abc import Mapping

from transformers import TrainerState
from typing_extensions import override

from zerotune.data.order import DataOrder
from zerotune.formats import Json
from zerotune.hooks.base import Hook, StepReport


def state_at(step: int, order: DataOrder, is_first_rank: bool, log_history: list[Json]) -> TrainerState:
    """The state once this many steps are finished."""
    return TrainerState(
        epoch=step / order.steps_per_epoch,
        global_step=step,
        max_steps=order.total,
        logging_steps=1,
        train_batch_size=order.batch_size,
        num_train_epochs=math.ceil(order.total / order.steps_per_epoch),
        log_history=log_history,
        is_local_process_zero=is_first_rank,
        is_world_process_zero=is_first_rank,
    )


class StateKeeper(Hook):
    """Keeps a state up to date, on every rank. Its `log_history` has the lines of metrics.jsonl."""

    def __init__(self, state: TrainerState) -> None:
        self.state = state

    @override
    def after_step(self, report: StepReport) -> None:
        self.state.global_step = report.step
        self.state.epoch = report.epoch
        self.state.log_history.append(dict(report.as_line()))

    @override
    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.state.log_history.append({"step": step, **metrics})
