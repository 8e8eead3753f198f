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
    terms = {}
    for name, (total, divisor) in measures.items():
        weight = 1.0 if name == "loss" else 0.0
        terms[name] = Term(torch.tensor(total, dtype=torch.float64), divisor, weight)
    return terms


class PendingContribution(NamedTuple):
    """A `Contribution` that is still on the device."""

    values: dict[str, Tensor]
    """Each term's part of its mean over the step, and under `loss` their weighted sum."""
    divisors: dict[str, int]

    @classmethod
    def of(cls, terms: Terms) -> Self:
        """Divide and weight one micro-batch's terms."""
        # A term whose divisor is 0 has no mean in this step, and is left out.
        values = {name: term.total.double() / term.divisor for name, term in terms.items() if term.divisor}
        loss: Tensor | float = 0
        for name, value in values.items():
            if weight := terms[name].weight:
                loss = loss + weight * value
        values["loss"] = torch.as_tensor(loss, dtype=torch.float64)
        divisors = {name: term.divisor for name, term in terms.items()}
        return cls(values, divisors)

    def detached(self) -> Self:
        """Without the autograd graph."""
        return self._replace(values={name: value.detach() for name, value in self.values.items()})


def _as_numbers(scalars: Sequence[Tensor]) -> list[float]:
    if not scalars:
        return []
    # A micro-batch without targets has a loss of zero that was never on the device.
    device = next((scalar.device for scalar in scalars if not scalar.is_cpu), None)
    return torch.stack([scalar.to(device) for scalar in scalars]).tolist()


def on_host(pending: Sequence[PendingContribution]) -> list[Contribution]:
    """Read all their values in one transfer, which waits for the device."""
    tensors: list[Tensor] = []
    for part in pending:
        tensors += part.values.values()
    numbers = iter(_as_numbers(tensors))
    contributions = []
    for part in pending:
        values = {name: next(numbers) for name in part.values}
        contributions.append(Contribution(values, part.divisors))
    return contributions


def summed(parts: Sequence[Contribution]) -> dict[str, float]:
    """The metrics of a step, from all of its micro-batches on all ranks."""
    names = ["loss"]
    for part in parts:
        names.extend(part.values)
    metrics = {}
    for name in dict.fromkeys(names):
        divisors = {part.divisors[name] for part in parts if name in part.divisors}
        if len(divisors) > 1:
            raise ValueError(
                f"the divisor of the term {name} differs between micro-batches: it must count the whole step"
            )
        metrics[name] = sum(part.values.get(name, 0.0) for part in parts)
    return metrics


def means(groups: Sequence[Sequence[Terms]]) -> dict[str, float]:
    """The metrics over several groups of micro-batches together. Each group's divisors count only that group."""
    divisors: Counter[str] = Counter()
    for group in groups:
        # Each micro-batch has the divisor of its whole group, so a group adds it only once.
        group_divisors = {}
        for terms in group:
            for name, term in terms.items():
                group_divisors[name] = term.divisor
        divisors.update(group_divisors)

    pending = []
    for group in groups:
        for terms in group:
            rescaled = {name: term._replace(divisor=divisors[name]) for name, term in terms.items()}
            pending.append(PendingContribution.of(rescaled))
    metrics = summed(on_host(pending))
    if divisors.get("loss") == 0:
        metrics["loss"] = math.nan  # A mean of nothing is not 0.
    return metrics
