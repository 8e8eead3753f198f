"""KTO (Ethayarajh et al. 2024): learning from answers labelled desirable or not."""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from zerotune import console
from zerotune.data.corpus import Corpus
from zerotune.data.example import Continuation, Example
from zerotune.errors import UserError
from zerotune.objectives.base import Loss, Measure, Objective, Scores, Term, Terms
from zerotune.options import Options


def _warn_of_imbalance(labels: np.ndarray, options: Options) -> None:
    good, bad = int(labels.sum()), int((1 - labels).sum())
    if not good or not bad:
        console.notice(f"every training row is {'desirable' if good else 'undesirable'}, and kto works best with both")
    elif not 3 / 4 <= options.desirable_weight * good / (options.undesirable_weight * bad) <= 4 / 3:
        console.notice(
            f"the weights do not offset the imbalance of {good:,} desirable and {bad:,} undesirable rows: "
            f"try --desirable_weight {options.undesirable_weight * bad / good:.3g}"
        )


class KTO(Objective):
    def __init__(self, options: Options, corpus: Corpus, longest: int) -> None:
        """`longest` is the most tokens that the model and its reference can take in one sequence."""
        assert options.beta is not None
        self.beta, self.options, self.pool, self.longest = options.beta, options, corpus.pool, longest
        self.partners, self.prompts = corpus.train, corpus.pool.column("prompt_digest")
        _warn_of_imbalance(corpus.pool.column("label")[corpus.train], options)
        if not options.kto_zero_baseline and len(np.unique(self.prompts[corpus.train])) < 2:
            raise UserError(
                "kto's baseline needs two different prompts in the training data. Pass --kto_zero_baseline."
            )

    def mismatched(self, example: Example) -> Example:
        """The example's prompt with the answer to another. The partner is fixed, so its reference can be cached."""
        start = xxhash.xxh3_64_intdigest(example.digest.to_bytes(8, "little"), self.options.seed)
        drawn = (self.partners[(start + offset) % len(self.partners)] for offset in range(len(self.partners)))
        partner = next(key for key in drawn if self.prompts[key] != self.prompts[example.key])
        ids, learned = self.pool[partner].continuations[0]
        room = self.longest - len(example.context)
        return Example(example.context, (Continuation(ids[:room], learned[:room]),))

    def referenced(self, example: Example) -> list[Example]:
        return [example] if self.options.kto_zero_baseline else [example, self.mismatched(example)]

    def begin(self, step: Sequence[Example], measure: Measure) -> Loss:
        baseline = 0.0
        if not self.options.kto_zero_baseline:
            measured = measure([self.mismatched(example) for example in step])
            baseline = max(
                0.0, float(np.mean([(each["logps"] - each["reference"]).sum(dtype=np.float64) for each in measured]))
            )
        desirable = sum(bool(example.label) for example in step)

        def terms(scores: Scores) -> Terms:
            good, ratios = scores.tensor([bool(example.label) for example in scores.examples]), scores.log_ratios()
            gains = self.beta * (ratios - baseline) * (2 * good - 1)
            weights = good * self.options.desirable_weight + (1 - good) * self.options.undesirable_weight
            return {
                "loss": Term((weights * torch.sigmoid(-gains)).sum(), len(step), 1.0),
                "accuracy": Term((gains > 0).sum(), len(step)),
                "kl": Term(torch.full_like(ratios, baseline).sum(), len(step)),
                "reward_desirable": Term(self.beta * (ratios * good).sum(), desirable),
                "reward_undesirable": Term(self.beta * (ratios * (1 - good)).sum(), len(step) - desirable),
            }

        return terms
