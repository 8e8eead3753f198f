"""Decide a classifier's classes. Training and `preview` decide them alike, and a stored run has them as an option."""

import re
from collections.abc import Sequence
from dataclasses import replace

from zerotune.data import classes as labels
from zerotune.data.corpus import Corpus
from zerotune.errors import UserError
from zerotune.options.resolved import ModelSpec
from zerotune.preprocess.class_labels import UNLABELLED, spelled

_UNNAMED = re.compile(r"LABEL_[0-9]+")
"""What transformers calls the outputs of a head that has no names."""


def _check_fits_head(classes: Sequence[str], stored: Sequence[str], model: str) -> None:
    """The outputs of a trained head may get other names, but no class may move to another output."""
    old_places = {spelled(name): index for index, name in enumerate(stored)}
    has_moved = any(old_places.get(spelled(name), index) != index for index, name in enumerate(classes))
    if has_moved or len(classes) != len(stored):
        raise UserError(
            f"{model} has a trained head for the classes {labels.in_words(stored)}, which does not fit "
            f"{labels.in_words(classes)}. Keep its classes and their order, or start from a language model."
        )


def _of_the_data(corpus: Corpus) -> tuple[str, ...]:
    classes = labels.found_in(corpus.training.parts)
    if len(classes) == 1 and corpus.is_sample:
        raise UserError(
            f"the stream's first rows all have the label {labels.in_words(classes)}, and a stream keeps roughly the "
            "file's order. Shuffle the file, or leave --streaming out."
        )
    if len(classes) == 1:
        raise UserError(
            f"every row has the label {labels.in_words(classes)}, and a classifier needs at least two classes. Name "
            "another column with --columns label=COLUMN or, to learn the text itself, ignore it with --columns label=."
        )
    return classes


def with_classes(corpus: Corpus, spec: ModelSpec, stored: Sequence[str]) -> Corpus:
    """The corpus with its classes: those of --classes, or of the model's `stored` head, or else of the data."""
    model = spec.stored_lora or spec.name
    if len(stored) == 1:
        raise UserError(f"{model} is a reward model, whose head has one output. Start from a language model.")
    if spec.classes:
        classes = spec.classes
        advice = "Fix the label or, for a new run, add it to --classes."
        if stored:
            _check_fits_head(classes, stored, model)
        elif corpus.spec.options.dataset_name != corpus.spec.options.eval_dataset:  # An evaluation has them equal.
            labels.check_is_not_shifted(corpus.training.parts, classes)
    elif stored:
        if UNLABELLED in stored:  # Its rows have been dropped, since the classes were not known yet.
            labels.check_minus_one(corpus.training.parts)
        classes = tuple(stored)
        advice = f"They are those of the trained head of {model}. For other classes, start from a language model."
        if all(map(_UNNAMED.fullmatch, stored)):
            advice = f"Name the outputs of the trained head of {model} with --classes, in their order."
    else:
        labels.check_minus_one(corpus.training.parts)
        classes = _of_the_data(corpus)
        advice = "They are those of the training data. Fix the label, or list all classes with --classes."
    labels.check_labels(corpus.pool.parts, classes, advice)
    return replace(corpus, classes=classes)
