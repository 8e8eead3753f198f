"""Turn rated answers into what the objective takes: good answers, labelled answers, or pairs."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zerotune.data.counts import Counts
from zerotune.data.needs import DataNeeds
from zerotune.errors import UserError
from zerotune.preprocess.shapes import ParsedRow


class Item(NamedTuple):
    """One example of a row."""

    row: int
    line: int | None
    parsed: ParsedRow


def _with_last_answer(parsed: ParsedRow) -> ParsedRow:
    """A whole conversation's rating is about its last turn."""
    if parsed.prompt != []:
        return parsed
    turns = parsed.answers[0]
    return parsed._replace(prompt=turns[:-1], answers=[turns[-1:]])


def _rating(parsed: ParsedRow) -> float:
    return parsed.rating or 0


@dataclass(frozen=True)
class RatingRules:
    """What becomes of the ratings."""

    threshold: float | None
    wants_labels: bool
    wants_pairs: bool

    @classmethod
    def of(cls, threshold: float | None, needs: DataNeeds) -> "RatingRules":
        """From `--min_rating` and the objective's needs."""
        return cls(threshold, wants_labels=needs.answers == "labelled", wants_pairs=needs.kinds == ("pair",))

    def _by_threshold(self, items: Iterable[Item], threshold: float, counts: Counts) -> Iterator[Item]:
        for item in items:
            is_good = _rating(item.parsed) >= threshold
            if self.wants_labels:
                labelled = _with_last_answer(item.parsed)._replace(kind="labelled", label=is_good)
                yield item._replace(parsed=labelled)
            elif is_good:
                yield item
            else:
                counts.add("low_rating", item.row)

    def _as_pairs(self, items: Iterable[Item], counts: Counts) -> Iterator[Item]:
        """The best and the worst of the answers to one prompt, which are in one row or in adjacent rows."""
        split = (item._replace(parsed=_with_last_answer(item.parsed)) for item in items)
        for _, group in itertools.groupby(split, lambda item: (item.parsed.prompt, item.parsed.tools)):
            first, *others = group
            best = first.parsed
            worst = first.parsed
            for item in others:
                # The order of the arguments settles ties: the best is the first of its rating, and the worst the last.
                best = max(best, item.parsed, key=_rating)
                worst = min(item.parsed, worst, key=_rating)
            if best.rating == worst.rating:
                counts.add("no_partner" if best is worst else "tie", first.row)
            elif self.threshold is not None and _rating(best) < self.threshold:
                counts.add("low_rating", first.row)
            else:
                pair = best._replace(kind="pair", answers=best.answers + worst.answers)
                yield first._replace(parsed=pair)

    def apply(self, items: Iterable[Item], counts: Counts, rating_column: str | None, name: str) -> Iterator[Item]:
        """The items, of which rated ones are converted. `rating_column` is set where each row is one rated answer."""
        for is_rated, run in itertools.groupby(items, lambda item: item.parsed.rating is not None):
            if not is_rated:
                yield from run
            elif self.threshold is not None and not self.wants_pairs:
                yield from self._by_threshold(run, self.threshold, counts)
            elif self.wants_pairs or not rating_column:
                yield from self._as_pairs(run, counts)
            else:
                raise UserError(
                    f"{name}: the column '{rating_column}' rates the answers, and bad ones would be learned too. "
                    "Pass --min_rating N to keep the good ones (with --objective kto, to label them all), "
                    "--objective dpo to pair the best and the worst answer to each prompt, "
                    f"or --columns {rating_column}= to ignore the ratings."
                )
