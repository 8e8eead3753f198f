"""Which runs' eval metrics can be compared, and the metric to rank them by.

A DPO loss at another beta, or any loss on other eval examples, is on another scale. The lower one is not the better.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from zerotune.checkpoint.identity import TRAINING_DATA
from zerotune.formats import Json, RunRecord
from zerotune.hooks.rewards import EVAL_REWARD
from zerotune.objectives.base import CODE_OF
from zerotune.options.fields import OnResume
from zerotune.settings import Settings, schema

EVAL_LOSS = "eval_loss"
EVAL_ACCURACY = "eval_accuracy"
EVAL_SET = "the eval set"
_REFERENCE = "the reference model"
_PROMPTS = "--sample_prompts"
_OF_ANSWERS = {"score": "score", "sample_reward": "sample reward"}
"""The metrics that `zerotune evaluate` computes from generated answers, and only on request."""
_TITLES = _OF_ANSWERS | {EVAL_REWARD: "eval reward", EVAL_LOSS: "eval loss", EVAL_ACCURACY: "eval accuracy"}
_DEFINE_A_REWARD = ("reward_funcs", "reward_weights", "reward_model", "tools", "environment")
_CHANGE_THE_EPISODES = ("temperature", "top_p", "top_k", "max_completion_length", "max_tool_calling_iterations")
_DIGITS = 9
"""Equal accuracies and rewards differ in their last bits if they were summed in another order."""
_CHOOSE_THE_EVAL_SET = ("eval_dataset", "eval_split", "max_eval_examples")


def _reference(settings: Settings) -> object:
    """The reference model by its name, since a fingerprint would differ between two ranks of LoRA."""
    needs = settings.needs
    if not (needs and needs.reference):
        return None
    if needs.reference_model:
        return needs.reference_model
    if settings.model.random_init:
        return [settings.model.model_name, settings.general.seed]
    return settings.adapters.load_lora_from or settings.model.model_name


@dataclass(frozen=True)
class Yardstick:
    """What a run's eval metrics depend on, apart from its weights. Each value is keyed by its name in a message."""

    eval_set: object
    prompts: str | None
    loss: Json
    accuracy: Json
    reward: Json
    sampling: Json
    """How eval episodes are sampled. That changes how well a model does, but not what a reward means."""

    @classmethod
    def of(cls, settings: Settings, identity: Json, eval_set: object) -> Self:
        """`identity` is the run's or the objective's. It knows the user's code by its content."""
        options = settings.as_json()
        own_options = settings.make_objective().Options.model_fields
        reference = _reference(settings)
        shared = {"--objective": settings.objective_name, _REFERENCE: reference}

        loss = dict(shared)
        for name in schema.names_with(OnResume.FIXED, OnResume.SAME_WEIGHTS):
            if name in own_options and name != "ref_model":
                loss[f"--{name}"] = identity.get(f"--{name}", options[name])
        # With a reference, every loss ranks the answers by their log-ratios. Without one, each has its own rule.
        accuracy = dict(shared)
        if reference is None:
            accuracy["--loss"] = loss.get("--loss")
        reward = {f"--{name}": options[name] for name in _DEFINE_A_REWARD}
        reward |= {key: digests for key, digests in identity.items() if key.startswith(CODE_OF)}
        sampling = {f"--{name}": options[name] for name in _CHANGE_THE_EPISODES}
        return cls(eval_set, settings.samples.sample_prompts, loss, accuracy, reward, sampling)

    def scale(self, metric: str) -> Json:
        """Two values of the metric can be compared if this is the same for both."""
        if metric in _OF_ANSWERS:
            return {_PROMPTS: self.prompts}
        by_metric = {EVAL_LOSS: self.loss, EVAL_ACCURACY: self.accuracy, EVAL_REWARD: self.reward}
        return {EVAL_SET: self.eval_set} | by_metric[metric]


def recorded_yardsticks(records: Sequence[RunRecord]) -> list[Yardstick]:
    """Those of stored runs."""
    have_digests = all("eval_digest" in record["data"] for record in records)
    yardsticks = []
    for record in records:
        eval_set: object = record["data"].get("eval_digest")
        if not have_digests:  # Earlier releases recorded none. The same training examples imply the same split.
            choices = [record["options"][name] for name in _CHOOSE_THE_EVAL_SET]
            eval_set = [record["identity"].get(TRAINING_DATA), record["data"]["held_out_examples"], *choices]
        yardsticks.append(Yardstick.of(Settings.recorded(record), record["identity"], eval_set))
    return yardsticks


def title_of(metric: str) -> str:
    """The metric's name in a sentence."""
    return _TITLES[metric]


def as_cost(metric: str, value: float) -> float:
    """The value with the sign that makes the lowest the best."""
    if metric == EVAL_LOSS:
        return value
    return -round(value, _DIGITS)


class Entrant(NamedTuple):
    """The eval metrics of one model, and what they were measured with."""

    metrics: Mapping[str, float | None]
    yardstick: Yardstick


def _beats(one: Entrant, other: Entrant, metric: str) -> bool:
    value = one.metrics.get(metric)
    other_value = other.metrics.get(metric)
    if value is None or other_value is None:
        return False
    cost = as_cost(metric, value)
    other_cost = as_cost(metric, other_value)
    # Accuracies often tie. The loss then decides, but only between two that have it on one scale.
    if metric == EVAL_ACCURACY and cost == other_cost and one.yardstick.loss == other.yardstick.loss:
        return _beats(one, other, EVAL_LOSS)
    return cost < other_cost


def ranks_of(entrants: Sequence[Entrant], metric: str) -> list[int]:
    """For each of one group, one more than the number of those that beat it."""
    return [1 + sum(_beats(other, entrant, metric) for other in entrants) for entrant in entrants]


def _differences(scales: Sequence[Json]) -> list[str]:
    """The names of what is not the same in all."""
    names: dict[str, None] = {}
    for scale in scales:
        names |= dict.fromkeys(scale)
    differing = [name for name in names if any(scale.get(name) != scales[0].get(name) for scale in scales)]
    if "--objective" in differing:  # Their own options then differ as a matter of course.
        return [name for name in differing if name in (EVAL_SET, "--objective")]
    return differing


class Basis(NamedTuple):
    """How some runs or checkpoints are compared."""

    metrics: list[str]
    """The metric that each is ranked by."""
    groups: list[int]
    """The group of each, from 0 on. Only those of one group can be compared."""
    notes: list[str]


def _grouped(metrics: list[str], yardsticks: Sequence[Yardstick]) -> list[int]:
    seen: list[tuple[str, Json]] = []
    groups = []
    for metric, yardstick in zip(metrics, yardsticks, strict=True):
        scale = (metric, yardstick.scale(metric))
        if scale not in seen:
            seen.append(scale)
        groups.append(seen.index(scale))
    return groups


def _own_metric(available: Collection[str]) -> str:
    for metric in (*_OF_ANSWERS, EVAL_REWARD):
        if metric in available:
            return metric
    return EVAL_LOSS


def why_apart(metrics: list[str], yardsticks: Sequence[Yardstick]) -> list[str]:
    """What keeps the runs from being compared, if each is ranked by its one of these metrics."""
    scales = [yardstick.scale(metric) for metric, yardstick in zip(metrics, yardsticks, strict=True)]
    if len(set(metrics)) > 1:
        return ["what they are evaluated by"]
    return _differences(scales)


def choose_basis(yardsticks: Sequence[Yardstick], available: Sequence[Collection[str]]) -> Basis:
    """Rank by the reward or the loss, or by the accuracy if that lets more of them be compared.

    `available` has the names of each one's metrics.
    """
    metrics = [_own_metric(names) for names in available]
    groups = _grouped(metrics, yardsticks)
    notes = []
    if set(metrics) == {EVAL_LOSS} and all(EVAL_ACCURACY in names for names in available):
        accuracies = [EVAL_ACCURACY] * len(metrics)
        groups_by_accuracy = _grouped(accuracies, yardsticks)
        if max(groups_by_accuracy) < max(groups):
            scaling = " and ".join(_differences([yardstick.loss for yardstick in yardsticks]))
            notes.append(f"The eval loss changes its scale with {scaling}, so the ranking is by eval accuracy.")
            metrics = accuracies
            groups = groups_by_accuracy
    if len(set(groups)) > 1:
        causes = why_apart(metrics, yardsticks)
        notes.append(f"The runs differ in {' and '.join(causes)}, so only those of one group can be compared.")
        if EVAL_SET in causes:
            notes.append(
                "The eval set follows from the data, the tokenizer, the template and the length limits, and a "
                "held-out one from --seed too. `zerotune evaluate` with --eval_dataset FILE gives all the same rows."
            )
    if set(metrics) == {EVAL_REWARD}:
        causes = _differences([yardstick.sampling for yardstick in yardsticks])
        if causes:
            notes.append(f"Each run samples its eval episodes with its own {' and '.join(causes)}.")
    return Basis(metrics, groups, notes)
