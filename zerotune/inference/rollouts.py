"""What an objective that samples needs beside the model that trains. These other models stay loaded."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import xxhash

from zerotune import console
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.chat.responses import ResponseParser
from zerotune.data.corpus import Corpus
from zerotune.data.encode import Encoder
from zerotune.data.example import Example
from zerotune.distributed import parameters
from zerotune.distributed.ranks import Ranks
from zerotune.engine.build import LoadedModel, ModelSetup, build, release
from zerotune.formats import Json
from zerotune.inference import other_models
from zerotune.inference.decoding import Request
from zerotune.inference.sampler import ModelSampler
from zerotune.model.description import stop_ids
from zerotune.model.outputs import Output
from zerotune.objectives.base import Needs, Rollout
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
        self, needs: Needs, setup: ModelSetup, others: other_models.Setups, corpus: Corpus, ranks: Ranks
    ) -> None:
        assert needs.data.sampling is not None
        self.needs = needs
        self.sampling = needs.data.sampling
        self.setup = setup
        self.others = others
        self.corpus = corpus
        self.ranks = ranks
        self.resident: dict[str, LoadedModel] = {}
        self.truncated_steps = 0
        """For how many steps in a row nearly all completions have been truncated."""
        self.told_of_removal = False
        self.starting_adapter: dict[torch.nn.Parameter, torch.Tensor] = {}

    def load_others(self, on_loaded: Callable[[str, LoadedModel], None], trains: bool) -> None:
        """Load the other models. With LoRA, the reference needs none, since only the adapter differs from it."""
        reference, reward, teacher = self.others
        wanted: dict[str, tuple[ModelSetup, Output]] = {}
        if reward:
            self.reward_length = min(reward.longest, _LONGER_FOR_REWARDS * self.setup.longest)
            date = self.corpus.spec.options.chat_template_date
            self.reward_encoder = Encoder(reward.tokenizer, ChatRules("scored", date))
            wanted["reward model"] = (replace(reward, longest=self.reward_length), "rewards")
        if teacher:
            wanted["teacher model"] = (teacher, "logits")
        if trains and self.needs.reference and (reference or not self.setup.spec.uses_lora):
            wanted["reference model"] = (reference or self.setup.for_another_model(), "logps")
        for role, (setup, output) in wanted.items():
            self.resident[role] = build(setup, self.ranks, (output,))
            on_loaded(role, self.resident[role])

    def attach(self, trained: LoadedModel) -> None:
        """Take the model that trains, which must still have its starting weights."""
        runner = trained.runner
        self.runner = runner
        teacher = self.resident.get("teacher model")
        if teacher:
            runner.teacher = teacher.runner
            # The teacher runs on the student's micro-batches, so its limit holds for them too.
            if teacher.runner.model.path.runs_examples_alone:
                runner.examples_per_micro_batch = 1
        if self.needs.reference and "reference model" not in self.resident and self.setup.spec.uses_lora:
            adapter = [weight for weight in runner.model.parameters() if weight.requires_grad]
            # Under ZeRO-3 a rank has only its shard, and the copy must be of the whole weight.
            with parameters.gathered(adapter):
                self.starting_adapter = {weight: weight.detach().clone() for weight in adapter}
        # A model that reads the samples may have fewer padding rows.
        readers = [trained]
        for role, loaded in self.resident.items():
            if role != "reward model":  # A reward model reads the text, in its own tokens.
                readers.append(loaded)
        vocabulary = min(loaded.runner.model.model.config.get_text_config().vocab_size for loaded in readers)
        stops = stop_ids(runner.model.model, self.setup.tokenizer, self.corpus, self.setup.teacher_stops)
        self.sampler = ModelSampler(runner, self.setup.execution.sampling_room, stops, vocabulary)

    def sample(self, examples: Sequence[Example], count: int, step: int) -> list[list[Rollout]]:
        """Each completion's seed comes from the run's seed, the step, the prompt and the completion's index."""
        requests = []
        drawn: dict[int, int] = {}
        for example in examples:
            digest = example.digest
            first = drawn.get(digest, 0)  # A step may hold the same prompt twice.
            drawn[digest] = first + count
            seeds = []
            for index in range(first, first + count):
                seeds.append(xxhash.xxh3_64_intdigest(f"{step} {digest} {index}".encode(), self.setup.spec.seed))
            requests.append(Request(example.sequences[0].input_ids.tolist(), seeds))
        groups = []
        for example, completions in zip(examples, self.sampler.sample(requests, self.sampling), strict=True):
            record = json.loads(example.record)
            groups.append([self._rollout(example, record, ids) for ids in completions])
        if step:  # Step 0 is an evaluation.
            self._watch_truncation(groups)
        return groups

    def _watch_truncation(self, groups: list[list[Rollout]]) -> None:
        are_truncated = [rollout.is_truncated for rollout in itertools.chain.from_iterable(groups)]
        if np.mean(are_truncated) >= _NEARLY_ALL:
            self.truncated_steps += 1
        else:
            self.truncated_steps = 0
        if self.truncated_steps == _PATIENCE:
            shown_ids = list(self.sampler.stops[:_STOP_TOKENS_SHOWN])
            stops = " ".join(self.setup.tokenizer.convert_ids_to_tokens(shown_ids))
            console.notice(
                f"for {_PATIENCE} steps, nearly all completions have reached --max_completion_length without a stop "
                f"token ({stops}). Look at rollouts.jsonl, and raise the limit or name the token with --stop_tokens"
            )

    @functools.cached_property
    def parser(self) -> ResponseParser:
        """It is made only for conversations."""
        return ResponseParser(self.corpus.pipeline.encoder.chat, self.sampler.stops)

    def _rollout(self, example: Example, record: Json, ids: list[int]) -> Rollout:
        is_truncated = ids[-1] not in self.sampler.stops
        without_stop = ids if is_truncated else ids[:-1]
        text = self.setup.tokenizer.decode(without_stop)
        if not self.needs.parses_completions:
            text = self._without_special_tokens(without_stop, text)
        message = {"role": "assistant", "content": text}
        if self.needs.parses_completions and isinstance(record["prompt"], list):
            message = self.parser.parse(example.sequences[0].input_ids.tolist(), ids, record["tools"])
        return Rollout(ids, text, is_truncated, message)

    def _without_special_tokens(self, ids: list[int], whole_text: str) -> str:
        text: str = self.setup.tokenizer.decode(ids, skip_special_tokens=True)
        if text != whole_text and not self.told_of_removal:
            console.notice(
                "completions have special tokens, which are removed before the rewards see them, as in TRL. "
                "In a new run, --parse_completions keeps them"
            )
            self.told_of_removal = True
        return text

    def reference_logps(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """The reference model's log-probs of each example's targets."""
        reference = self.resident.get("reference model")
        if reference:
            results = reference.runner.infer(examples)
        else:  # With its starting adapter, the model that trains is the reference.
            with self.runner.training_engine.with_values(self.starting_adapter):
                results = self.runner.infer(examples)
        return [outputs["logps"] for outputs in results]

    def _as_scored(self, row: ParsedRow, rollout: Rollout) -> Example:
        try:
            return other_models.as_scored(self.reward_encoder, row, rollout.message, self.reward_length)
        except BadRow:  # The reward model's template may refuse the calls that were sampled, but not their text.
            as_text = {"role": "assistant", "content": rollout.text}
            return other_models.as_scored(self.reward_encoder, row, as_text, self.reward_length)

    def rewards(self, examples: Sequence[Example], groups: Sequence[Sequence[Rollout]]) -> np.ndarray:
        """The reward model's score of each completion, as [examples, completions]."""
        scored = []
        for example, group in zip(examples, groups, strict=True):
            record = json.loads(example.record)
            row = ParsedRow("single", record["prompt"], [], record["tools"])
            for rollout in group:
                scored.append(self._as_scored(row, rollout))
        results = self.resident["reward model"].runner.infer(scored)
        rewards = np.array([outputs["rewards"] for outputs in results], np.float64)
        return rewards.reshape(len(examples), -1)

    def release(self) -> None:
        """Free the other models."""
        while self.resident:
            release(self.resident.popitem()[1])
