"""Distillation: the model learns a teacher's distribution over each next token, on the data or on its own samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from zerotune.data.example import Example
from zerotune.data.needs import DataNeeds
from zerotune.episodes.episode import EpisodeRules
from zerotune.formats import Json
from zerotune.objectives.base import SFT_WEIGHT, Models, Needs, Objective, Term, Terms, Unused, Update
from zerotune.objectives.sampling import (
    MOST_GENERATIONS,
    SamplingOptions,
    as_example,
    completion_measures,
    logged_rollout,
    saved_episode,
)
from zerotune.options.fields import OnResume, option

if TYPE_CHECKING:
    from zerotune.model.outputs import Output, Outputs

_FIXED = OnResume.FIXED
_LOGGED_PROMPTS = 2


class DistillOptions(SamplingOptions):
    """The options of `--objective distill`."""

    teacher_model: str | None = option(
        None, OnResume.SAME_WEIGHTS, "The model to learn from, which must have the same tokens.", is_path=True
    )
    teacher_top_k: int = option(64, _FIXED, "How many of the teacher's likeliest tokens to keep per position.", ge=1)
    sft_weight: float = option(0.0, _FIXED, SFT_WEIGHT, ge=0)
    on_policy: bool = option(False, _FIXED, "Learn on the student's own completions, by the reverse KL divergence.")
    num_generations: int = option(
        1, _FIXED, "Completions per prompt with --on_policy. Default: 1.", ge=1, le=MOST_GENERATIONS
    )


class Distillation(Objective):
    """The mean over the target tokens of a KL divergence between the teacher and the student."""

    name = "distill"
    Options = DistillOptions
    implied_by = ("teacher_model",)
    options: DistillOptions

    @classmethod
    def demo(cls) -> Json:
        """The base model learns from its instruction-tuned sibling."""
        base = "HuggingFaceTB/SmolLM2-135M"
        data = str(resources.files("zerotune.demo") / "instructions.jsonl")
        teacher = f"{base}-Instruct"
        return {
            "model_name": base,
            "dataset_name": data,
            "learning_rate": 1e-4,
            "teacher_model": teacher,
            "tokenizer_name": teacher,
        }

    @property
    def needs(self) -> Needs:
        options = self.options
        divergence: Output
        if options.on_policy:
            data = DataNeeds(answers="sampled", sampling=options.sampling(options.num_generations))
            divergence = "reverse_kl"
            teacher_top_k = None  # The tokens are not known in advance, so the teacher stays loaded.
        else:
            data = DataNeeds(answers="best")
            divergence = "forward_kl"
            teacher_top_k = options.teacher_top_k
        return Needs(
            data,
            outputs=(divergence,),
            learning_rate=2e-5,
            teacher_model=options.teacher_model,
            teacher_top_k=teacher_top_k,
            episodes=EpisodeRules(parses_completions=True),
            sums_over_sequences=True,
        )

    def problems(self) -> Iterator[str]:
        """There must be a teacher."""
        yield from self.options.size_problems(self.options.num_generations)
        if not self.options.teacher_model:
            yield "--objective distill needs --teacher_model: a hub id or a folder."

    def _on_policy(self, examples: Sequence[Example], models: Models) -> Update:
        groups = models.sample(examples, self.options.num_generations, judge=lambda groups: None).groups
        sampled = list(map(as_example, groups))
        logged = [logged_rollout(group[0]) for group in groups[:_LOGGED_PROMPTS]]
        saved = []
        for group in groups:
            saved += [saved_episode(episode, index, self.options.save_rollouts) for index, episode in enumerate(group)]
        targets = sum(example.targets for example in sampled)

        def loss(outputs: Outputs) -> Terms:
            return {"loss": Term(outputs["reverse_kl"], targets, weight=1.0)}

        return Update(sampled, loss, completion_measures(groups), rollouts=logged, episodes=saved)

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Attach the teacher's probabilities, or with `--on_policy` sample the completions."""
        if self.options.on_policy:
            return self._on_policy(examples, models)
        targets = sum(example.targets for example in examples)
        sft_weight = self.options.sft_weight

        def loss(outputs: Outputs) -> Terms:
            # The LM head has already added the weighted SFT loss to this, so the logged KL subtracts it again.
            total = outputs["forward_kl"]
            sft_loss = -outputs["total_logp"]
            return {
                "loss": Term(total, targets, weight=1.0),
                "kl": Term(total - sft_weight * sft_loss, targets),
                "sft_loss": Term(sft_loss, targets),
            }

        prepared = []
        for example in examples:
            with_teacher = models.with_teacher(example)
            prepared.append(with_teacher.with_extras(target_weight=np.full(with_teacher.targets, sft_weight)))
        return Update(prepared, loss)

    def unused_options(self) -> dict[str, Unused]:
        """Each of the two modes has its own."""
        if self.options.on_policy:
            return dict.fromkeys(("teacher_top_k", "sft_weight"), Unused("cannot be used with --on_policy", "error"))
        sampling_options = (*SamplingOptions.model_fields, "num_generations")
        return dict.fromkeys(sampling_options, Unused("needs --on_policy", "error"))
