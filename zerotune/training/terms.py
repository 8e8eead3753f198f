"""From an objective's terms to the loss and the metrics. Only here are its sums divided by their counts."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from zerotune.objectives.base import Mean, Term, Terms


class Contribution(NamedTuple):
    """One micro-batch's part of each metric of a step, and the counts that they were divided by."""

    values: dict[str, float]
    divisors: dict[str, int]


def checked(terms: Terms) -> Terms:
    """What an objective's loss returned, if it keeps to the contract."""
    if not isinstance(terms, Mapping) or not all(isinstance(term, Term) for term in terms.values()):
        raise TypeError('an objective\'s loss must return a dict such as {"loss": Term(total, divisor, weight=1.0)}')
    if not any(term.weight for term in terms.values()):
        raise ValueError("none of the objective's terms has a weight, so nothing would be trained")
    for name, term in terms.items():
        if term.total.dim():
            raise ValueError(f"the total of the term {name} must be summed to a scalar")
    return terms


def as_terms(measures: Mapping[str, Mean]) -> Terms:
    """An update's measures, as if they were the terms of one more micro-batch."""
    return {
        name: Term(torch.tensor(total, dtype=torch.float64), divisor, weight=name == "loss")
        for name, (total, divisor) in measures.items()
    }


class PendingContribution(NamedTuple):
    """A `Contribution` that is still on the device."""

    values: dict[str, Tensor]
    """Each term's part of its mean over the step, and under `loss` their weighted sum."""
    divisors: dict[str, int]

    @classmethod
    def of(cls, terms: Terms) -> Self:
        """Divide and weight one micro-batch's terms."""
        values = {name: term.total.double() / term.divisor for name, term in terms.items() if term.divisor}
        loss = sum(terms[name].weight * value for name, value in values.items() if terms[name].weight)
        return cls(
            values | {"loss": torch.as_tensor(loss, dtype=torch.float64)},
            {name: term.divisor for name, term in terms.items()},
        )

    def detached(self) -> Self:
        """Without the autograd graph."""
        return self._replace(values={name: value.detach() for name, value in self.values.items()})


def on_host(pending: Sequence[PendingContribution]) -> list[Contribution]:
    """Read all their values in one transfer, which waits for the device."""
    values = [value for part in pending for value in part.values.values()]
    # A micro-batch without targets has a loss of zero that was never on the device.
    device = next((value.device for value in values if not value.is_cpu), None)
    numbers = iter(torch.stack([value.to(device) for value in values]).tolist() if values else [])
    return [Contribution({name: next(numbers) for name in part.values}, part.divisors) for part in pending]


def summed(parts: Sequence[Contribution]) -> dict[str, float]:
    """The metrics of a step, from all of its micro-batches on all ranks."""
    names = dict.fromkeys(["loss", *(name for part in parts for name in part.values)])
    for name in names:
        if len({part.divisors[name] for part in parts if name in part.divisors}) > 1:
            raise ValueError(
                f"the divisor of the term {name} differs between micro-batches: it must count the whole step"
            )
    return {name: sum(part.values.get(name, 0.0) for part in parts) for name in names}


def means(groups: Sequence[Sequence[Terms]]) -> dict[str, float]:
    """The metrics over several groups of micro-batches together. Each group's divisors count only that group."""
    divisors: Counter[str] = Counter()
    for group in groups:
        divisors.update({name: term.divisor for terms in group for name, term in terms.items()})
    rescaled = (
        {name: term._replace(divisor=divisors[name]) for name, term in terms.items()}
        for group in groups
        for terms in group
    )
    metrics = summed(on_host([PendingContribution.of(terms) for terms in rescaled]))
    return metrics | {"loss": math.nan} if divisors.get("loss") == 0 else metrics  # A mean of nothing is not 0.
