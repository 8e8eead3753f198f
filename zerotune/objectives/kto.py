"""KTO (Ethayarajh et al. 2024): learning from answers that are labelled desirable or undesirable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from zerotune import console
from zerotune.data.example import Example, TokenSequence
from zerotune.data.needs import DataNeeds
from zerotune.errors import UserError
from zerotune.objectives.base import TIE, Models, Needs, Objective, ReferenceOptions, Term, Terms, Update
from zerotune.options.fields import OnResume, option

if TYPE_CHECKING:
    from zerotune.data.corpus import Corpus
    from zerotune.model.outputs import Outputs

_BALANCED_FROM = 3 / 4
_BALANCED_UP_TO = 4 / 3
"""Between these, the ratio of the desirable rows' total weight to the undesirable rows' needs no notice."""


class KTOOptions(ReferenceOptions):
    """The options of `--objective kto`."""

    beta: float = option(0.1, OnResume.FIXED, "The loss's beta. Default: 0.1.", gt=0)
    desirable_weight: float = option(1.0, OnResume.FIXED, "The weight of desirable rows in the loss.", gt=0)
    undesirable_weight: float = option(1.0, OnResume.FIXED, "The weight of undesirable rows in the loss.", gt=0)
    kto_zero_baseline: bool = option(
        False, OnResume.FIXED, "Use 0 as the KL baseline, which saves one forward pass per step."
    )


class KTO(Objective):
    """Pushes an answer's log-ratio above a baseline if the answer is desirable, and below it otherwise.

    The baseline estimates the KL divergence from the reference, on prompts joined to other prompts' answers.
    """

    name = "kto"
    Options = KTOOptions
    default_for = "labelled"
    options: KTOOptions

    @property
    def needs(self) -> Needs:
        return Needs(
            DataNeeds(kinds=("pair", "labelled"), answers="labelled"),
            outputs=("logps",),
            learning_rate=1e-6,
            reference=True,
            reference_model=self.options.ref_model,
            inference_passes=0 if self.options.kto_zero_baseline else 1,
            reads_training_data=True,
        )

    def longest_sequence(self, corpus: Corpus) -> int:
        """One row's prompt with another row's answer may be longer than any row."""
        if self.options.kto_zero_baseline:
            return corpus.longest
        prompt_lengths = corpus.pool.column("prompt_length")
        answer_lengths = corpus.pool.column("longest") - prompt_lengths
        return int(prompt_lengths.max() + answer_lengths.max())

    def start(self, corpus: Corpus, seed: int, max_length: int) -> None:
        """Check the balance of the labels, and keep the training examples, whose answers the baseline borrows."""
        self.corpus = corpus
        self.seed = seed
        self.max_length = max_length
        self.prompts = corpus.pool.column("prompt_digest").view(np.uint64)
        self._warn_of_imbalance(corpus.pool.column("label")[corpus.train])
        if not self.options.kto_zero_baseline and len(np.unique(self.prompts[corpus.train])) < 2:
            raise UserError(
                "kto's baseline needs two different prompts in the training data. Pass --kto_zero_baseline."
            )

    def _warn_of_imbalance(self, labels: np.ndarray) -> None:
        options = self.options
        desirable = int(labels.sum())
        undesirable = int((1 - labels).sum())
        if not desirable or not undesirable:
            label = "desirable" if desirable else "undesirable"
            console.notice(f"every training row is {label}, and kto works best with both kinds")
            return
        ratio = options.desirable_weight * desirable / (options.undesirable_weight * undesirable)
        if not _BALANCED_FROM <= ratio <= _BALANCED_UP_TO:
            console.notice(
                f"the weights do not offset the imbalance of {desirable:,} desirable and {undesirable:,} undesirable "
                f"rows: try --desirable_weight {options.undesirable_weight * undesirable / desirable:.3g}"
            )

    def _partner(self, example: Example) -> Example:
        """A training example with another prompt. The search starts at a seeded hash of this example's tokens."""
        keys = self.corpus.train
        start = xxhash.xxh3_64_intdigest(example.digest.to_bytes(8, "little"), self.seed)
        candidates = (keys[(start + offset) % len(keys)] for offset in range(len(keys)))
        # There is one, because `KTO.start` has checked that the training data has two different prompts.
        partner_key = next(key for key in candidates if self.prompts[key] != example.prompt_digest)
        return self.corpus.pool[partner_key]

    def mismatched(self, example: Example) -> Example:
        """The example's prompt with the answer to another prompt.

        The choice is fixed, so its reference can be cached.
        """
        partner = self._partner(example)
        prompt = example.sequences[0].input_ids[: example.prompt_length]
        answer = slice(partner.prompt_length, None)
        sequences = []
        for sequence in partner.sequences:
            input_ids = np.concatenate([prompt, sequence.input_ids[answer]])
            loss_mask = np.concatenate([np.zeros(len(prompt), bool), sequence.loss_mask[answer]])
            images = list(example.sequences[0].images_before(len(prompt)))
            for span in sequence.images:  # A chat may have further images after its first answer.
                if span.start >= partner.prompt_length:
                    images.append(span.shifted(len(prompt) - partner.prompt_length))
            end = min([self.max_length, *(span.start for span in images if span.end > self.max_length)])
            whole = tuple(span for span in images if span.end <= end)
            sequences.append(TokenSequence(input_ids[:end], loss_mask[:end], images=whole))
        return Example(tuple(sequences), example.prompt_length)

    def needing_reference(self, example: Example) -> list[Example]:
        """The baseline needs the reference log-probs of the mismatched example too."""
        if self.options.kto_zero_baseline:
            return [example]
        return [example, self.mismatched(example)]

    def _baseline(self, examples: Sequence[Example], models: Models) -> float:
        mismatched = [models.with_reference(self.mismatched(example)) for example in examples]
        log_ratios = []
        for example, outputs in zip(mismatched, models.infer(mismatched), strict=True):
            per_target = outputs["logps"] - example.extra("reference")
            log_ratios.append(per_target.sum(dtype=np.float64))
        # A KL divergence is never negative, but this estimate of it can be.
        return max(0.0, float(np.mean(log_ratios)))

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """The baseline is one number for the whole step, and has no gradient."""
        options = self.options
        count = len(examples)
        baseline = 0.0 if options.kto_zero_baseline else self._baseline(examples, models)
        desirable = sum(bool(example.label) for example in examples)

        def loss(outputs: Outputs) -> Terms:
            # `good` is 1.0 for a desirable example and 0.0 otherwise, so multiplying by it selects.
            good = outputs.on_device([bool(example.label) for example in outputs.examples])  # [examples]
            log_ratios = outputs.sum_per_example(outputs.log_ratios())  # [examples]
            signs = 2 * good - 1
            margins = options.beta * (log_ratios - baseline) * signs
            weights = good * options.desirable_weight + (1 - good) * options.undesirable_weight
            return {
                "loss": Term((weights * (-margins).sigmoid()).sum(), count, weight=1.0),
                "accuracy": Term((margins > TIE).sum(), count),
                "kl": Term(good.new_full(good.shape, baseline).sum(), count),
                "reward_desirable": Term(options.beta * (log_ratios * good).sum(), desirable),
                "reward_undesirable": Term(options.beta * (log_ratios * (1 - good)).sum(), count - desirable),
            }

        return Update([models.with_reference(example) for example in examples], loss)
