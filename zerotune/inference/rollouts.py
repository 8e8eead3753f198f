"""What an objective that samples needs beside the model that trains. These other models stay loaded."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from zerotune import console, toolbox
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.corpus import Corpus
from zerotune.data.encode import Encoder
from zerotune.data.example import Example
from zerotune.distributed.ranks import Ranks
from zerotune.engine.build import LoadedModel, ModelSetup
from zerotune.episodes.episode import Episode
from zerotune.episodes.player import Player
from zerotune.episodes.rounds import Workplaces
from zerotune.episodes.turn import StopRule
from zerotune.inference import other_models
from zerotune.inference.decoding import check_prompts
from zerotune.inference.drawing import counted_noise
from zerotune.inference.playing import Playground
from zerotune.inference.resident import REWARD, TEACHER, ResidentModels
from zerotune.inference.sampler import ModelSampler
from zerotune.inference.server.sampler import ServerSampler
from zerotune.migration.noise import HostNoise
from zerotune.model.description import stop_ids
from zerotune.model.outputs import Output
from zerotune.objectives.base import Needs
from zerotune.preprocess.fields import BadRow
from zerotune.preprocess.shapes import ParsedRow

_LONGER_FOR_REWARDS = 4
"""A reward model's tokenizer may need more tokens for the same text, but not this many times as many."""
# A notice is given when this fraction of the completions has been truncated for this many steps in a row.
_NEARLY_ALL = 0.9
_PATIENCE = 5
_STOP_TOKENS_SHOWN = 8


class RolloutSampler:
    """Samples completions, and computes what other models make of them. All ranks make the same calls."""

    def __init__(
        self,
        needs: Needs,
        setup: ModelSetup,
        others: other_models.Setups,
        corpus: Corpus,
        ranks: Ranks,
        batch_size: int,
    ) -> None:
        assert needs.data.sampling is not None
        self.needs = needs
        self.sampling = needs.data.sampling
        self.setup = setup
        self.others = others
        self.corpus = corpus
        self.ranks = ranks
        self.resident = ResidentModels(setup, ranks, needs.reference)
        self.truncated_steps = 0
        """For how many steps in a row nearly all completions have been truncated."""
        self.batch_size = batch_size
        self.told_of_removal = False
        self.told_of_failures = False
        self.told_of_spelling = False

    def load_others(self, on_loaded: Callable[[str, LoadedModel], None], trains: bool) -> None:
        """Load the other models. An evaluation needs no reference."""
        reference, reward, teacher = self.others
        wanted: dict[str, tuple[ModelSetup, Output]] = {}
        if reward:
            self.reward_length = min(reward.longest, _LONGER_FOR_REWARDS * self.setup.longest)
            date = self.corpus.spec.options.chat_template_date
            self.reward_encoder = Encoder(reward.tokenizer, ChatRules("scored", date))
            wanted[REWARD] = (replace(reward, longest=self.reward_length), "rewards")
        if teacher:
            wanted[TEACHER] = (teacher, "logits")
        if trains:
            wanted |= self.resident.reference_to_load(reference)
        self.resident.load(wanted, on_loaded)

    def attach(self, trained: LoadedModel, trains: bool, output: Path) -> None:
        """Take the model that trains, which must still have its starting weights. A server's weights go in `output`."""
        runner = trained.runner
        self.runner = runner
        teacher = self.resident.by_role.get(TEACHER)
        if teacher:
            runner.teacher = teacher.runner
            # The teacher runs on the student's micro-batches, so its limit holds for them too.
            if teacher.runner.model.path.runs_examples_alone:
                runner.examples_per_micro_batch = 1
        self.resident.attach(trained)
        # A model that reads the samples may have fewer padding rows.
        readers = [trained]
        for role, loaded in self.resident.by_role.items():
            if role != REWARD:  # A reward model reads the text, in its own tokens.
                readers.append(loaded)
        vocabulary = min(loaded.runner.model.model.config.get_text_config().vocab_size for loaded in readers)
        stops = stop_ids(runner.model.model, self.setup.tokenizer, self.corpus, self.setup.teacher_stops)
        self.stops = StopRule(stops, self.sampling.stop_strings, self.setup.tokenizer)
        noise = HostNoise() if self.setup.spec.loading.samples_on_the_host else counted_noise
        sampler = ModelSampler(runner, self.setup.execution.sampling_room, self.stops, vocabulary, noise)
        self.playground = self._playground(sampler)
        if self.needs.sampler_url:
            self.playground.max_staleness = self.needs.max_staleness
            self.playground.remote = ServerSampler(
                self.needs.sampler_url,
                trained,
                self.setup,
                self.sampling,
                self.stops,
                output,
                trains,
                timeout=self.needs.sampler_timeout,
                vocabulary=vocabulary,
                longest=self.corpus.longest,
            )

    def _playground(self, sampler: ModelSampler) -> Playground:
        rules = self.needs.episodes
        encoder = self.corpus.pipeline.encoder
        player = Player(encoder, self.stops.ids, rules, self.sampling.max_new_tokens, self.setup.longest)
        player.check_prompt = lambda prompt: check_prompts(self.runner.model.model, [prompt])
        workplaces = None
        if self.needs.data.agent:
            loaded = toolbox.load(self.needs.data.agent)
            workplaces = Workplaces(loaded, rules.tool_timeout, rules.has_concurrent_tools)
        prompts = self.batch_size * self.sampling.steps_per_generation
        return Playground(sampler, self.sampling, player, workplaces, self.setup.spec.seed, prompts)

    def watch(self, groups: list[list[Episode]], is_training: bool) -> None:
        """Give a notice for what is likely to be a mistake."""
        episodes = list(itertools.chain.from_iterable(groups))
        if not self.told_of_removal and any(episode.has_lost_special_tokens for episode in episodes):
            console.notice(
                "completions have special tokens, which are removed before the rewards see them, as in TRL. "
                "In a new run, --parse_completions keeps them"
            )
            self.told_of_removal = True
        spelling = next((episode for episode in episodes if episode.spelled_control_token), None)
        if spelling and not self.told_of_spelling:
            console.notice(
                f"on {spelling.origin}, a result or a reply holds {spelling.spelled_control_token}, which the model "
                "reads as that control token, as it would behind a server. It is never learned, but it can forge a "
                "turn. Remove such strings from untrusted text in your tool"
            )
            self.told_of_spelling = True
        self._watch_failures(episodes)
        if is_training:
            self._watch_truncation(episodes)

    def _watch_failures(self, episodes: list[Episode]) -> None:
        failures = sum(episode.failures for episode in episodes)
        if self.told_of_failures or not failures:
            return
        calls = sum(episode.calls for episode in episodes)
        example = next(episode for episode in episodes if episode.failures)
        console.notice(
            f"{failures:,} of {calls:,} tool calls failed, and the model was shown the errors. tool_failures in "
            f"metrics.jsonl counts them. The first, on {example.origin}: {example.first_failure!r:.200}"
        )
        self.told_of_failures = True

    def _watch_truncation(self, episodes: list[Episode]) -> None:
        if np.mean([episode.ending in ("length", "no_room") for episode in episodes]) >= _NEARLY_ALL:
            self.truncated_steps += 1
        else:
            self.truncated_steps = 0
        if self.truncated_steps == _PATIENCE:
            shown_ids = list(self.stops.ids[:_STOP_TOKENS_SHOWN])
            stops = " ".join(self.setup.tokenizer.convert_ids_to_tokens(shown_ids))
            console.notice(
                f"for {_PATIENCE} steps, nearly all completions have reached --max_completion_length. Look at "
                f"groups.jsonl, and raise the limit. If a stop token other than {stops} ends them, name it with "
                "--stop_tokens"
            )

    def _as_scored(self, episode: Episode) -> Example:
        row = ParsedRow("single", episode.opening, [], episode.tools)
        try:
            return other_models.as_scored(self.reward_encoder, row, episode.messages, self.reward_length)
        except BadRow:  # The reward model's template may refuse the calls that were sampled, but not their text.
            as_text = {"role": "assistant", "content": episode.text}
            return other_models.as_scored(self.reward_encoder, row, [as_text], self.reward_length)

    def rewards(self, groups: Sequence[Sequence[Episode]]) -> np.ndarray:
        """The reward model's score of each episode, as [groups, episodes]."""
        scored = list(map(self._as_scored, itertools.chain.from_iterable(groups)))
        results = self.resident.by_role[REWARD].runner.infer(scored)
        rewards = np.array([outputs["rewards"] for outputs in results], np.float64)
        return rewards.reshape(len(groups), -1)

    def release(self) -> None:
        """End the episodes, and free the other models."""
        self.playground.close()
        self.resident.release()
