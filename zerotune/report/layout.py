"""Which metrics share a chart, and the charts' titles and order."""

from collections.abc import Sequence

from zerotune.hooks.rewards import EVAL_LOSS_OF_SOURCE, EVAL_REWARD, EVAL_REWARD_OF_SOURCE
from zerotune.objectives.base import MEAN_REWARD

EVAL = "eval_"
MOST_LABELS = 4
_LONGEST_LABEL = 24
_NAMED_REWARD = "rewards_"
_LOGGED = "logged_"
_IMPLICIT_REWARDS = ("reward_chosen", "reward_rejected", "reward_desirable", "reward_undesirable")
_BY_SOURCE = {EVAL_LOSS_OF_SOURCE: "Eval loss by source", EVAL_REWARD_OF_SOURCE: "Eval reward by source"}
# In a run with rewards these explain why the reward moved, and so they follow it, in this order.
_EPISODE_TITLES = {
    "reward_std": "Standard deviation of the reward",
    "equal_rewards_share": "Share of groups with equal rewards",
    "turns": "Turns per episode",
    "tool_calls": "Tool calls per episode",
    "tool_failures": "Failed tool calls per episode",
    "completion_length": "Completion length",
    "truncated_share": "Share of truncated episodes",
    "unfinished_share": "Share of unfinished episodes",
    "entropy": "Entropy",
    "clipped_share": "Share of clipped tokens",
    "sampler_mismatch": "Log-prob mismatch with the sampler",
    "staleness": "Staleness",
}
# These come next, or first in any other run.
_MAIN_TITLES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
}
_ACRONYMS = ("SFT", "KL", "NLL", "F1")


def _title(name: str) -> str:
    """The title of a metric's chart. A name that the user has chosen keeps its spelling."""
    known = _EPISODE_TITLES | _MAIN_TITLES
    if name in known:
        return known[name]
    if name.startswith(_NAMED_REWARD):
        return f"Reward: {name.removeprefix(_NAMED_REWARD)}"
    if name.startswith(_LOGGED):
        return f"Logged: {name.removeprefix(_LOGGED)}"
    words = [word.upper() if word.upper() in _ACRONYMS else word for word in name.split("_")]
    title = " ".join(words)
    return title[:1].upper() + title[1:]


def _place(key: str, keys: Sequence[str]) -> tuple[str, str]:
    """The title of the metric's chart, and its label there."""
    for prefix, title in _BY_SOURCE.items():
        if key.startswith(prefix):
            sources = [other for other in keys if other.startswith(prefix)]
            page = sources.index(key) // MOST_LABELS
            suffix = f" ({page + 1})" if page else ""
            return title + suffix, key.removeprefix(prefix)[:_LONGEST_LABEL]
    name = key.removeprefix(EVAL)
    label = "eval" if key.startswith(EVAL) else "training"
    if name in _IMPLICIT_REWARDS:
        return "Rewards", f"{name.removeprefix('reward_')}, {label}"
    if name in keys or name in _MAIN_TITLES or name == MEAN_REWARD:
        return _title(name), label
    return _title(key), label  # A metric that only the evaluation has keeps "Eval" in its title.


def _in_order(keys: Sequence[str]) -> list[str]:
    """The metrics in the order of their charts. Training comes before evaluation within each."""
    leading = []
    if MEAN_REWARD in keys or EVAL_REWARD in keys:
        leading.append(MEAN_REWARD)
        for prefix in (EVAL_REWARD_OF_SOURCE, _NAMED_REWARD, _LOGGED):
            leading += [key for key in keys if key.startswith(prefix)]
        leading += _EPISODE_TITLES
    leading += _MAIN_TITLES
    ordered = []
    for name in leading:
        ordered += [key for key in (name, EVAL + name) if key in keys]
    ordered += sorted(keys, key=lambda key: key.startswith(EVAL))
    return list(dict.fromkeys(ordered))


def _eval_charts(keys: Sequence[str]) -> dict[str, dict[str, str]]:
    """A chart for each eval metric. Those that rank the runs come first."""
    leading = [key for key in (EVAL_REWARD, "eval_loss", "eval_accuracy") if key in keys]
    charts: dict[str, dict[str, str]] = {}
    for key in dict.fromkeys([*leading, *_in_order(keys)]):
        if not key.startswith(EVAL):
            continue
        title, label = _place(key, keys)
        if not title.startswith("Eval "):
            first_word = title.partition(" ")[0]
            title = "Eval " + (title if first_word in _ACRONYMS else title[:1].lower() + title[1:])
        charts.setdefault(title, {})[key] = label.removesuffix(", eval")
    return charts


def arrange(keys: Sequence[str], run_count: int) -> dict[str, dict[str, str]]:
    """For each chart's title, the labels of its metrics.

    In one run's report, a metric shares its chart with its eval counterpart. Several runs are compared by their eval
    curves, which would be hard to read among the noisy training curves, and so come first, on axes of their own.
    """
    charts: dict[str, dict[str, str]] = {}
    if run_count > 1:
        charts = _eval_charts(keys)
        keys = [key for key in keys if not key.startswith(EVAL)]
    for key in _in_order(keys):
        title, label = _place(key, keys)
        if run_count > 1:
            label = label.removesuffix(", training")
        charts.setdefault(title, {})[key] = label
    return charts
