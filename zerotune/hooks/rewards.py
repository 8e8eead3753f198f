"""Show an evaluation by rewards as rewards.

Such an evaluation logs minus the mean reward as `eval_loss`, so that the best checkpoint has the lowest in every run.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from zerotune import console
from zerotune.formats import Json
from zerotune.objectives.base import MEAN_REWARD

EVAL_REWARD = f"eval_{MEAN_REWARD}"
EVAL_LOSS_OF_SOURCE = "eval_loss_"
EVAL_REWARD_OF_SOURCE = "eval_reward_on_"


def is_judged_by_reward(lines: Iterable[Json]) -> bool:
    """Whether the eval loss in these lines of metrics.jsonl stands for a reward."""
    return any(EVAL_REWARD in line for line in lines)


def in_reward_terms(line: Mapping[str, Any]) -> Json:
    """A line of metrics without the losses that stand for rewards. Each source's loss becomes its reward."""
    if EVAL_REWARD not in line:
        return dict(line)
    shown = {}
    for key, value in line.items():
        if key.startswith(EVAL_LOSS_OF_SOURCE):
            source = key.removeprefix(EVAL_LOSS_OF_SOURCE)
            shown[EVAL_REWARD_OF_SOURCE + source] = None if value is None else -value
        elif key != "eval_loss":
            shown[key] = value
    return shown


def eval_result(eval_loss: float, is_reward: bool) -> str:
    """As in "eval loss 1.2500" and "eval reward 0.7500"."""
    if is_reward:
        return f"eval reward {console.metric(-eval_loss)}"
    return f"eval loss {console.metric(eval_loss)}"
