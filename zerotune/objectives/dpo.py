"""DPO and its relatives: the objective that applies one of `pair_losses` to each pair."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pydantic import field_validator

from zerotune import plugins
from zerotune.data.example import CHOSEN, REJECTED, Example
from zerotune.data.needs import DataNeeds
from zerotune.errors import UserError, first_line
from zerotune.objectives import pair_losses
from zerotune.objectives.base import SFT_WEIGHT, Models, Needs, Objective, ReferenceOptions, Term, Terms, Unused, Update
from zerotune.objectives.pair_losses import PairLoss, PairScores, ranking_terms
from zerotune.options.fields import OnResume, option

if TYPE_CHECKING:
    from torch import Tensor

    from zerotune.data.corpus import Corpus
    from zerotune.model.outputs import Outputs


class _Variant(NamedTuple):
    function: Callable[..., Tensor]
    """Its parameters after `pairs` and `beta` are named after the options that it reads."""
    beta: float = 0.1
    has_reference: bool = True
    rewards_per_token: bool = False

    @property
    def reads(self) -> list[str]:
        """The names of the options that this loss reads, besides beta."""
        names = list(inspect.signature(self.function).parameters)[2:]
        if self.has_reference:
            names.append("ref_model")
        return names


_LOSSES = {
    "sigmoid": _Variant(pair_losses.sigmoid),
    "ipo": _Variant(pair_losses.ipo),
    "hinge": _Variant(pair_losses.hinge),
    "robust": _Variant(pair_losses.robust),
    "apo_zero": _Variant(pair_losses.apo_zero),
    "apo_down": _Variant(pair_losses.apo_down),
    "simpo": _Variant(pair_losses.simpo, beta=2.0, has_reference=False, rewards_per_token=True),
    "slic": _Variant(pair_losses.slic, beta=1.0, has_reference=False),
    "orpo": _Variant(pair_losses.orpo, has_reference=False, rewards_per_token=True),
}
_FIXED = OnResume.FIXED


def _default_betas() -> str:
    usual = _LOSSES["sigmoid"].beta
    others = [f"{variant.beta} for {name}" for name, variant in _LOSSES.items() if variant.beta != usual]
    return f"{usual}, but {' and '.join(others)}"


def _readers(name: str) -> list[str]:
    """The losses that read this option."""
    return [loss for loss, variant in _LOSSES.items() if name in variant.reads]


class DPOOptions(ReferenceOptions):
    """The options of `--objective dpo`."""

    loss: str = option("sigmoid", _FIXED, f"One of {', '.join(_LOSSES)}, or FILE.py:FUNCTION.")
    beta: float = option(0.1, _FIXED, f"The loss's beta. Default: {_default_betas()}.", gt=0)
    label_smoothing: float = option(
        0.0,
        _FIXED,
        f"The fraction of pairs that are assumed to be flipped, for {', '.join(_readers('label_smoothing'))}.",
        ge=0,
        lt=0.5,
    )
    # These two may stay in a command that switches to another objective. Other options are refused there.
    simpo_margin: float = option(
        0.5, _FIXED, "The target margin of simpo, in log-prob per token (gamma / beta).", is_lenient=True, ge=0
    )
    slic_lambda: float = option(0.1, _FIXED, "The weight of slic's term on the chosen answer.", is_lenient=True, ge=0)
    sft_weight: float = option(0.0, _FIXED, SFT_WEIGHT, ge=0)

    @field_validator("loss")
    @classmethod
    def _is_known(cls, loss: str) -> str:
        if loss not in _LOSSES and not plugins.names_a_function(loss):
            raise ValueError(f"it should be one of {', '.join(_LOSSES)}, or FILE.py:FUNCTION")
        return loss


def _users_loss(location: str) -> PairLoss:
    """It is tried on made-up pairs now, so that a mistake in it shows before the weights load."""
    import torch

    function = plugins.from_file(location, "--loss").function
    pair_count = 3
    # There is one row for each field of `PairScores` that holds log-probs or log-ratios.
    logps = -torch.arange(1.0, 4 * pair_count + 1).view(4, pair_count).requires_grad_()
    pairs = PairScores(logps[0], logps[1], logps[2], logps[3], torch.ones(pair_count), torch.ones(pair_count))
    try:
        result = function(pairs, 0.1)
    except Exception as error:
        raise UserError(
            f"--loss {location}, called with (pairs, beta), raised {type(error).__name__}: {first_line(error)}"
        ) from None
    if not (isinstance(result, torch.Tensor) and result.shape == (pair_count,) and result.requires_grad):
        raise UserError(
            f"--loss {location} must return a differentiable tensor with one loss per pair, not their mean."
        )
    return function


def _pair_scores(outputs: Outputs, has_reference: bool) -> PairScores:
    """Sum a micro-batch's values per target token into one number per answer."""
    logps = outputs["logps"]  # [targets]
    log_ratios = outputs.log_ratios() if has_reference else logps
    ones = logps.new_ones(len(logps))
    return PairScores(
        chosen=outputs.sum_per_example(logps, CHOSEN),
        rejected=outputs.sum_per_example(logps, REJECTED),
        chosen_ratio=outputs.sum_per_example(log_ratios, CHOSEN),
        rejected_ratio=outputs.sum_per_example(log_ratios, REJECTED),
        chosen_tokens=outputs.sum_per_example(ones, CHOSEN),
        rejected_tokens=outputs.sum_per_example(ones, REJECTED),
    )


class DPO(Objective):
    """The mean of a pair loss over the step's pairs, plus an optional SFT term."""

    name = "dpo"
    Options = DPOOptions
    default_for = "pair"
    options: DPOOptions

    def __init__(self, options: DPOOptions) -> None:
        # The user's own loss is treated as sigmoid is: it has a reference, and the same default beta.
        self.variant = _LOSSES.get(options.loss, _LOSSES["sigmoid"])
        beta = options.beta if "beta" in options.model_fields_set else self.variant.beta
        super().__init__(options.model_copy(update={"beta": beta}))
        arguments = {name: getattr(options, name) for name in self.variant.reads if name != "ref_model"}
        self.pair_loss: PairLoss = functools.partial(self.variant.function, **arguments)

    @property
    def needs(self) -> Needs:
        return Needs(
            DataNeeds(kinds=("pair",)),
            outputs=("logps",),
            learning_rate=1e-6,
            reference=self.variant.has_reference,
            reference_model=self.options.ref_model,
        )

    def start(self, corpus: Corpus, seed: int, max_length: int) -> None:
        """Load the user's own loss, if there is one."""
        if self.options.loss not in _LOSSES:
            self.pair_loss = _users_loss(self.options.loss)

    def prepare(self, examples: Sequence[Example], models: Models) -> Update:
        """Attach the reference log-probs, for the losses that use them."""
        beta = self.options.beta
        has_reference = self.variant.has_reference
        chosen_tokens = 0
        for pair in examples:
            chosen_tokens += sum(sequence.targets for sequence in pair.sequences if sequence.side == CHOSEN)

        def loss(outputs: Outputs) -> Terms:
            pairs = _pair_scores(outputs, has_reference)
            # These are the implicit rewards, [pairs] each. They are only logged.
            if self.variant.rewards_per_token:
                chosen_rewards = beta * (pairs.chosen_ratio / pairs.chosen_tokens)
                rejected_rewards = beta * (pairs.rejected_ratio / pairs.rejected_tokens)
            else:
                chosen_rewards = beta * pairs.chosen_ratio
                rejected_rewards = beta * pairs.rejected_ratio
            return {
                "loss": Term(self.pair_loss(pairs, beta).sum(), len(examples), weight=1.0),
                "sft_loss": Term(-pairs.chosen.sum(), chosen_tokens, weight=self.options.sft_weight),
                **ranking_terms(chosen_rewards, rejected_rewards, len(examples)),
            }

        if has_reference:
            return Update([models.with_reference(pair) for pair in examples], loss)
        return Update(list(examples), loss)

    def unused_options(self) -> dict[str, Unused]:
        """The options that belong to other losses."""
        loss = self.options.loss
        is_built_in = loss in _LOSSES
        unused = {}
        for name in DPOOptions.model_fields:
            if name == "ref_model" and not is_built_in:  # The user's own loss always has a reference.
                continue
            readers = _readers(name)
            if readers and loss not in readers:
                reason = f"is for --loss {' or '.join(readers)}, not {loss}"
                unused[name] = Unused(reason, "error" if is_built_in else "notice")
        return unused

    def identity(self) -> dict[str, object]:
        """The user's own loss counts by the content of its file, which may move."""
        if self.options.loss in _LOSSES:
            return {}
        return {"--loss": plugins.from_file(self.options.loss, "--loss").digest}

    def without_reference(self) -> dict[str, str]:
        """SimPO also ranks the two answers, and needs no reference."""
        return {"objective": self.name, "loss": "simpo"}

    def __str__(self) -> str:
        return f"{self.name} ({self.options.loss})"
