"""GRPO (Shao et al. 2024): sample a group of episodes for each prompt, and reinforce the better ones."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np
from pydantic import TypeAdapter

from zerotune import console, toolbox
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.example import Example
from zerotune.data.fit import NO_LIMIT
from zerotune.data.needs import DataNeeds
from zerotune.episodes.episode import EpisodeRules
from zerotune.formats import Json, LoggedRollout
from zerotune.objectives.base import CODE_OF, MEAN_REWARD, Mean, Models, Needs, Objective, Unused, Update
from zerotune.objectives.grpo_loss import PolicyLoss
from zerotune.objectives.grpo_options import GRPOOptions
from zerotune.objectives.grpo_rewards import (
    RewardSet,
    ScoredEpisode,
    ScoredGroup,
    ScoredRound,
    or_none,
    weighted_names,
)
from zerotune.objectives.sampling import as_example, completion_measures, logged_rollout

if TYPE_CHECKING:
    from zerotune.data.corpus import Corpus

_LOGGED_GROUPS = 2
_OF_TOOLS = ("max_tool_calling_iterations", "tool_timeout", "concurrent_tools")


@dataclasses.dataclass
class _Cycle:
    """A round of sampling, and the steps that train on it."""

    first_step: int
    steps: int
    batch_ends: list[int]
    """The groups are divided into batches, which the steps take in turn."""
    sampled: ScoredRound

    def batch(self, step: int) -> list[ScoredGroup]:
        index = (step - self.first_step) % len(self.batch_ends)
        return self.sampled.groups[[0, *self.batch_ends][index] : self.batch_ends[index]]


def _logged(groups: Sequence[ScoredGroup]) -> list[LoggedRollout]:
    """The best and the worst episode of the first groups."""
    logged = []
    for group in groups[:_LOGGED_GROUPS]:
        best_first = np.argsort([-scored.reward for scored in group], kind="stable")  # NaN sorts last.
        for scored in (group[best_first[0]], group[best_first[-1]]):
            logged.append(logged_rollout(scored.episode, or_none(scored.reward)))
    return logged


def _has_signal(group: ScoredGroup) -> bool:
    return any(scored.advantage for scored in group)


def _tokens(episodes: Sequence[ScoredEpisode]) -> int:
    return sum(scored.episode.sampled_tokens for scored in episodes)


def _with_logps(
    groups: Sequence[ScoredGroup], logps_of: Callable[[Sequence[Example]], list[np.ndarray]]
) -> Iterator[tuple[ScoredEpisode, list[float]]]:
    """Each episode with a model's log-probs of its sampled tokens."""
    examples = [as_example([scored.episode for scored in group]) for group in groups]
    for group, logps in zip(groups, logps_of(examples), strict=True):
        ends = np.cumsum([scored.episode.sampled_tokens for scored in group])
        for scored, part in zip(group, np.split(logps, ends[:-1]), strict=True):
            yield scored, part.tolist()


class GRPO(Objective):
    """Every sampled token of an episode has the episode's advantage."""

    name = "grpo"
    Options = GRPOOptions
    implied_by = ("reward_funcs", "environment", "tools")
    options: GRPOOptions
    _cycle: _Cycle | None = None

    @classmethod
    def demo(cls) -> Json:
        """Sums of two small numbers, to be answered with the number alone."""
        folder = resources.files("zerotune.demo")
        return {
            "dataset_name": str(folder / "sums.jsonl"),
            "reward_funcs": f"{folder / 'sums.py'}:is_exact",
            "max_completion_length": 8,
            "batch_size": 6,
            "max_steps": 48,
            "eval_steps": 8,
            "num_generations_eval": 4,
            "learning_rate": 1e-5,
            "lr_scheduler": "constant",
        }

    @property
    def needs(self) -> Needs:
        options = self.options
        sampling = options.sampling(options.num_generations)._replace(
            steps_per_generation=options.steps_per_generation, iterations=options.num_iterations
        )
        rules = EpisodeRules(
            parses_completions=options.parse_completions,
            most_call_rounds=options.max_tool_calling_iterations,
            tool_timeout=options.tool_timeout,
            has_concurrent_tools=options.concurrent_tools,
        )
        return Needs(
            DataNeeds(answers="sampled", sampling=sampling, agent=options.agent),
            outputs=("logps",),
            learning_rate=1e-6,
            reference=options.beta > 0,
            reference_model=options.ref_model,
            reward_model=options.reward_model,
            episodes=rules,
            sampler_url=options.sampler_url,
            sampler_timeout=options.sampler_timeout,
            max_staleness=options.max_staleness,
            sums_over_sequences=True,
            temperature=options.temperature,
        )

    def problems(self) -> Iterator[str]:
        """There must be a reward, and a weight for each if there are weights."""
        options = self.options
        yield from options.size_problems(options.num_generations)
        names = weighted_names(options)
        if not names and not options.environment:
            yield (
                "--objective grpo needs a reward: --reward_funcs FILE.py:FUNCTION, --reward_model MODEL, or an "
                "--environment with a method get_reward."
            )
        elif len(options.reward_weights) not in (0, len(names)):
            yield (
                f"--reward_weights has {len(options.reward_weights)} weights for the rewards "
                f"{', '.join(names) or 'of --reward_funcs'}. An environment's own reward always has a weight of 1."
            )
        if options.agent and not options.parse_completions:
            yield "--tools and --environment read the model's messages, so they need --parse_completions."
        if not options.has_usable_url:  # It is not quoted, because it may hold a password.
            yield (
                "--sampler_url must look like http://HOST:PORT, and cannot have a query. "
                "Put an API key in the environment variable ZEROTUNE_SAMPLER_API_KEY."
            )
        if options.vllm_importance_sampling_clip_min > options.vllm_importance_sampling_clip_max:
            yield "--vllm_importance_sampling_clip_min is above --vllm_importance_sampling_clip_max."

    def start(self, corpus: Corpus, seed: int, max_length: int) -> None:
        """Load the user's code, and check that the template's calls can be read."""
        self.toolbox = toolbox.load(self.options.agent)
        self.rewards = RewardSet(self.options, corpus, self.toolbox)
        if corpus.has_tools and self.options.parse_completions:
            ResponseParser(corpus.pipeline.encoder.chat, stop_ids=()).require_calls()
        offered = itertools.chain.from_iterable(self.toolbox.all_schemas())
        names = dict.fromkeys(schema["function"]["name"] for schema in offered)
        if names:
            console.say(f"Tools: {', '.join(names)}")
        elif corpus.has_tools:
            console.notice(
                "the rows offer tools, but no call is run and only one turn is sampled. For whole episodes, pass "
                "--tools FILE.py:FUNCTION or --environment FILE.py:CLASS"
            )

    def longest_sequence(self, corpus: Corpus) -> int:
        """An environment may add any text to a prompt."""
        return NO_LIMIT if self.options.environment else corpus.longest

    def _learned(self, group: ScoredGroup) -> ScoredGroup:
        if self.options.mask_truncated_completions:
            return [scored for scored in group if not scored.episode.is_truncated]
        return group

    def _trained(self, groups: Sequence[ScoredGroup]) -> tuple[list[ScoredGroup], list[ScoredGroup]]:
        """The groups with a gradient, and the others. The KL term has one even where the advantages are zero."""
        trained = []
        idle = []
        for group in filter(None, map(self._learned, groups)):
            if self.options.beta or _has_signal(group):
                trained.append(group)
            else:
                idle.append(group)
        return trained, idle

    def _sample_cycle(self, models: Models) -> _Cycle:
        options = self.options
        together = models.sampled_together()
        batches = together.batches()
        sampled = self.rewards.play(sum(batches, []), options.num_generations, models)
        batch_ends = list(itertools.accumulate(map(len, batches)))
        cycle = _Cycle(together.first_step, together.steps, batch_ends, sampled)

        if options.beta:
            trained, _ = self._trained(sampled.groups)
            for scored, logps in _with_logps(trained, models.reference_logps_of):
                scored.reference_logps = logps
        # A batch that is trained on only by the present weights needs no pass for the old policy.
        later_steps = range(models.step + 1, together.first_step + together.steps)
        later_groups = []
        for step in later_steps[: len(batches)]:
            later_groups += self._trained(cycle.batch(step))[0]
        for scored, logps in _with_logps(later_groups, models.current_logps):
            scored.old_logps = logps
        return cycle

    def _averaging(self, cycle: _Cycle, groups: Sequence[ScoredGroup]) -> tuple[Callable[[int], float], int]:
        """The weight of each token of an episode of some length, and the divisor of their weighted sum."""
        episodes = sum(map(len, groups))
        if self.options.loss == "grpo":  # Every episode counts the same, whatever its length.
            return lambda length: 1 / length, episodes
        if self.options.loss == "dr_grpo":  # The divisor does not depend on the lengths that were sampled.
            return lambda length: 1.0, episodes * self.options.max_completion_length
        # Otherwise every token that was sampled together counts the same, in whichever of the steps it is.
        tokens = sum(_tokens(self._learned(group)) for group in cycle.sampled.groups)
        return lambda length: float(len(cycle.batch_ends)), max(1, tokens)

    def _examples(
        self, groups: Sequence[ScoredGroup], weight_of: Callable[[int], float], has_old: bool
    ) -> list[Example]:
        """An example for each group, with the extras that `PolicyLoss` reads."""
        examples = []
        first = 0
        for group in groups:
            lengths = np.array([scored.episode.sampled_tokens for scored in group])
            extras = {
                "advantage": np.repeat([scored.advantage for scored in group], lengths),
                "weight": np.repeat(list(map(weight_of, lengths)), lengths),
                "length": np.repeat(lengths, lengths),
                "episode": np.repeat(np.arange(first, first + len(group)), lengths),
                "sampler": np.concatenate([scored.episode.logps for scored in group]),
            }
            if has_old:  # An idle group has none, and no gradient that would depend on them.
                extras["old"] = np.concatenate([scored.old_logps or scored.episode.logps for scored in group])
            if self.options.beta:
                extras["reference"] = np.concatenate([scored.reference_logps for scored in group])
            examples.append(as_example([scored.episode for scored in group]).with_extras(**extras))
            first += len(group)
        return examples

    def _measures(self, sampled: ScoredRound, groups: Sequence[ScoredGroup]) -> dict[str, Mean]:
        episodes = [[scored.episode for scored in group] for group in groups]
        return self.rewards.measures(groups) | sampled.logged | completion_measures(episodes, bool(self.options.agent))

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Sample and score the episodes, unless an earlier step has. A group without a gradient is not trained on."""
        cycle = self._cycle
        if cycle is None or not cycle.first_step < models.step < cycle.first_step + cycle.steps:
            cycle = self._sample_cycle(models)
            self._cycle = cycle
        groups = cycle.batch(models.step)
        trained, idle = self._trained(groups)
        weight_of, divisor = self._averaging(cycle, groups)
        has_old = any(group[0].old_logps for group in trained)
        prepared = self._examples([*trained, *idle], weight_of, has_old)

        learned = sum([*trained, *idle], [])
        with_signal = [scored for scored in learned if scored.advantage]
        loss = PolicyLoss(self.options, len(learned), divisor, _tokens(learned), _tokens(with_signal))
        measures = self._measures(cycle.sampled, groups)
        measures["equal_rewards_share"] = Mean(sum(not _has_signal(group) for group in groups), len(groups))
        if self.options.sampler_url and self.options.max_staleness:
            measures["staleness"] = Mean(cycle.sampled.staleness, 1)
        saved = self.rewards.saved(groups, is_trained_on=True)
        return Update(prepared[: len(trained)], loss, measures, prepared[len(trained) :], _logged(groups), saved)

    def evaluate(self, examples: Sequence[Example], models: Models) -> Update:
        """Only sample and score. The eval loss is minus the mean reward, so the best model is the most rewarded."""
        count = self.options.num_generations_eval or self.options.num_generations
        sampled = self.rewards.play(examples, count, models)
        measures = self._measures(sampled, sampled.groups)
        # Every eval source counts towards the whole.
        measures.setdefault("unscored_share", Mean(0, count * len(examples)))
        loss = Mean(-measures[MEAN_REWARD].total, measures[MEAN_REWARD].divisor)
        saved = self.rewards.saved(sampled.groups, is_trained_on=False)
        return Update([], lambda outputs: {}, {"loss": loss} | measures, episodes=saved)

    def carried_over(self, step: int) -> bytes | None:
        """The episodes, if later steps train on them. Other weights could not sample them again."""
        cycle = self._cycle
        if cycle is None or not cycle.first_step <= step < cycle.first_step + cycle.steps - 1:
            return None
        return json.dumps(cycle, default=vars).encode()

    def take_over(self, carried: bytes) -> None:
        """See `carried_over`."""
        self._cycle = TypeAdapter(_Cycle).validate_python(json.loads(carried))

    def unused_options(self) -> dict[str, Unused]:
        """A reference model is only for the KL term, and some options are only for tools or for a server."""
        options = self.options
        unused = {}
        if not options.beta:
            unused["ref_model"] = Unused("needs a KL term. Add --beta 0.04", "error")
        if not options.agent:
            unused |= dict.fromkeys(_OF_TOOLS, Unused("needs --tools or --environment", "error"))
        if not options.sampler_url:
            unused["sampler_timeout"] = Unused("needs --sampler_url", "error")
            unused["max_staleness"] = Unused("needs a server that samples meanwhile. Add --sampler_url URL", "error")
        return unused

    def identity(self) -> dict[str, object]:
        """The user's code may change, since a run that it has stopped must be able to resume once it is fixed."""
        code = [function.digest for function in self.rewards.functions]
        identity: dict[str, object] = {"the rewards": self.rewards.names, f"{CODE_OF}--reward_funcs": code}
        if self.options.agent:
            identity[f"{CODE_OF}--tools and --environment"] = list(self.toolbox.digests)
        return identity

    def __str__(self) -> str:
        return f"{self.name} ({self.options.loss})"
