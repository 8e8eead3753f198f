"""Choose a classifier's classes from the labels of its data, and hold the data against them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from zerotune import console
from zerotune.data.order import Keys
from zerotune.data.pool import ExamplePool, TokenizedPart
from zerotune.errors import UserError
from zerotune.preprocess.class_labels import class_indices, is_whole_number

_SHOWN = 20
_FRACTION = re.compile(r"[-+]?([0-9]*[.,][0-9]+(e[-+]?[0-9]+)?|[0-9]+e[-+][0-9]+|inf)")
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_BOOLEANS = {"0": "false", "1": "true"}
_FEW_CLASSES = 50
"""More classes than this need at least two rows each on average, or else the labels are taken for free text."""


def in_words(classes: Sequence[str]) -> str:
    """The first classes, for a message."""
    return console.some([f"{name!r:.40}" for name in classes[:_SHOWN]], len(classes))


def _first_rows(parts: Sequence[TokenizedPart]) -> dict[str, str]:
    """Each label, with the place where it first occurs."""
    places: dict[str, str] = {}
    for part in parts:
        rows = part.store.column("row")
        for index, name in enumerate(part.store.class_names()):
            if name not in places:
                places[name] = f"{part.store.name}, row {rows[index]}"
    return places


def _check_are_classes(places: dict[str, str], rows: int) -> None:
    """Refuse labels that are meant as something else."""
    for name, place in places.items():
        if _FRACTION.fullmatch(name):
            raise UserError(
                f"{place}: the label {name:.40} is not a whole number, and regression is not supported. Round the "
                "labels to classes or, if they are classes already, list them with --classes."
            )
        pieces = _SEPARATOR.split(name)
        if len(pieces) > 1 and all(piece in places for piece in pieces):
            raise UserError(
                f"{place}: the label {name!r:.40} lists other labels, and multi-label classification is not "
                "supported. Give each row one class or, if this is a class of its own, list all with --classes."
            )
        if _BOOLEANS.get(name) in places:
            raise UserError(
                f"{place}: the label is {name}, and other rows have {_BOOLEANS[name]}. If they mean the same, pass "
                "--classes false true. If not, list all classes with --classes."
            )
    if len(places) > max(_FEW_CLASSES, rows // 2):
        raise UserError(
            f"the {rows:,} rows have {len(places):,} different labels, which look like answers and not like classes. "
            "To learn them as answers, pass --columns prompt=text completion=label. If they are classes, list them "
            "with --classes."
        )


def _sorted(names: Sequence[str]) -> list[str]:
    if all(map(is_whole_number, names)):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def found_in(parts: Sequence[TokenizedPart]) -> tuple[str, ...]:
    """The classes that the files declare, and then their other labels, sorted. The rows' order does not matter."""
    declared = list(dict.fromkeys(itertools.chain.from_iterable(part.counts.declared_classes for part in parts)))
    known = class_indices(declared)
    places = {name: place for name, place in _first_rows(parts).items() if name not in known}
    _check_are_classes(places, sum(len(part.store) for part in parts))
    return (*declared, *_sorted(list(places)))


def check_minus_one(parts: Sequence[TokenizedPart]) -> None:
    """In training data, -1 may be the negative class as well as a missing label, and a guess could lose a class."""
    for part in parts:
        rows = part.counts.dropped.get("minus_one")
        if rows:
            others = " ".join(_sorted(list(_first_rows(parts)))[:_SHOWN])
            raise UserError(
                f"{part.store.name}: the label of {rows.amount} is -1, which may be a class or mark an unlabelled row "
                f"({rows}). List the classes: --classes -1 {others} keeps those rows, and --classes {others} "
                "drops them."
            )


def check_is_not_shifted(parts: Sequence[TokenizedPart], classes: Sequence[str]) -> None:
    """Numbers count named classes from 0. If rows with -1 are dropped and a class stays empty, they count from -1."""
    if any(map(is_whole_number, classes)) or not any("minus_one" in part.counts.dropped for part in parts):
        return
    indices = class_indices(classes)
    if len({indices.get(name) for name in _first_rows(parts)}) < len(classes):
        raise UserError(
            f"the labels include -1, and numbers count the classes {in_words(classes)} from 0, so those rows would be "
            "dropped and a class would have none. Write the names into the data, or list the numbers in --classes."
        )


def check_labels(parts: Sequence[TokenizedPart], classes: Sequence[str], advice: str) -> None:
    """Refuse a label that is none of the classes."""
    indices = class_indices(classes)
    for name, place in _first_rows(parts).items():
        if name not in indices:
            if is_whole_number(name) and not any(map(is_whole_number, classes)):
                advice = f"A number counts them from 0. {advice}"
            raise UserError(f"{place}: the label {name!r:.40} is none of the classes {in_words(classes)}. {advice}")


def _examples_per_class(pool: ExamplePool, keys: Keys, classes: Sequence[str]) -> list[int]:
    indices = class_indices(classes)
    counts = Counter(indices[name] for name in pool.class_names()[keys])
    return [counts[index] for index in range(len(classes))]


def _notices(classes: Sequence[str], counts: Sequence[int], is_sample: bool) -> Iterator[str]:
    unseen = [name for name, count in zip(classes, counts, strict=True) if not count]
    if unseen and is_sample:
        yield f"the stream's first rows have no example of {in_words(unseen)}. If the data is sorted, shuffle it"
    elif unseen:
        yield f"there is no training example of {in_words(unseen)}, which the model will learn never to predict"
    spellings = Counter(name.casefold() for name in classes)
    alike = [name for name in classes if spellings[name.casefold()] > 1]
    if alike:
        yield f"the classes {in_words(alike)} differ only in their case. If they mean the same, spell them alike"


def announce(pool: ExamplePool, train: Keys, classes: Sequence[str], is_sample: bool) -> None:
    """Print the classes in the order of the head's outputs, each with its number of training examples."""
    counts = _examples_per_class(pool, train, classes)
    shown = [f"{name:.40} ({count:,})" for name, count in zip(classes[:_SHOWN], counts, strict=False)]
    console.say(f"Data: {len(classes):,} classes, with their training examples: {console.some(shown, len(classes))}")
    for notice in _notices(classes, counts, is_sample):
        console.notice(notice)
