"""Choose a run's training and eval examples from its sources, by their weights, limits and splits."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zerotune import console
from zerotune.data.needs import DataSpec
from zerotune.data.order import Keys, shuffled
from zerotune.data.pipeline import Pipeline
from zerotune.data.pool import NO_KEYS, ExamplePool, TokenizedPart
from zerotune.data.read.sources import DataSource, short_names

# Each random draw has a stream of its own, so that changing one option does not change the other draws.
_EVAL_STREAM = 1
_LABEL_STREAM = 2
_WEIGHT_STREAM = 3


class TokenizedSource(NamedTuple):
    """What was read of one value of --dataset_name or --eval_dataset."""

    source: DataSource
    used: list[TokenizedPart]
    own_split: list[TokenizedPart]
    """The source's own eval split, if that is evaluated on."""


@dataclass(frozen=True)
class Selection:
    """The examples that one of those two options gives, as keys into its parts. A key repeats if it has a weight."""

    sources: list[TokenizedSource]
    train: Keys
    eval: Keys
    eval_sources: dict[str, int]
    """How many of the eval examples each source has, in their order, by a name that can be part of a metric's."""

    @property
    def parts(self) -> list[TokenizedPart]:
        return [part for source in self.sources for part in (*source.used, *source.own_split)]


def holds_out(spec: DataSpec) -> bool:
    """Whether the eval examples come from the training sources."""
    options = spec.options
    return bool(options.eval_fraction or options.eval_rows) and not options.eval_dataset


def _first(groups: list[Keys], count: int | None) -> list[Keys]:
    """The first `count` examples, shared among the sources by their size."""
    if count is None or not groups:
        return groups
    # Each source's examples are spread evenly from 0 to 1, and the lowest positions win.
    position = np.concatenate([(np.arange(len(keys)) + 0.5) / max(1, len(keys)) for keys in groups])
    owner = np.repeat(np.arange(len(groups)), [len(keys) for keys in groups])
    winners = np.argsort(position, kind="stable")[:count]
    shares = np.bincount(owner[winners], minlength=len(groups))
    return [keys[:share] for keys, share in zip(groups, shares, strict=True)]


def _sample(keys: Keys, share: float, *seed: int) -> Keys:
    """A random share of the keys, in their order."""
    chosen = shuffled(len(keys), *seed)[: round(share * len(keys))]
    return keys[np.sort(chosen)]


def _is_held_out(spec: DataSpec, pool: ExamplePool, keys: Keys, pinned: Keys | None, count: int | None) -> np.ndarray:
    """A mask over one source's keys. `count` is its share of --eval_rows. A row's examples stay together."""
    options = spec.options
    rows = pool.row_ids()[keys]
    if pinned is not None:
        pinned_rows = rows[np.isin(pool.column("digest")[keys], pinned)]
        if len(pinned_rows):
            return np.isin(rows, pinned_rows)
    distinct = np.unique(rows)
    if count is None:
        count = math.ceil(round(options.eval_fraction * len(distinct), 6))
    count = max(0, min(count, len(distinct) - 1))  # One row is always left to train on.
    if options.max_eval_examples is not None:
        count = min(count, options.max_eval_examples)
    drawn = shuffled(len(distinct), spec.seed, _EVAL_STREAM)[:count]
    return np.isin(rows, distinct[drawn])


def _training_share(spec: DataSpec, pool: ExamplePool, keys: Keys, source: DataSource) -> Keys:
    """The keys after --desirable_share and --undesirable_share, repeated or thinned out by the source's weight."""
    labels = pool.column("label")[keys]
    shares = {-1: 1.0, 0: spec.options.undesirable_share, 1: spec.options.desirable_share}
    by_label = [_sample(keys[labels == label], share, spec.seed, _LABEL_STREAM) for label, share in shares.items()]
    kept = np.sort(np.concatenate(by_label))
    repeats, fraction = divmod(source.weight, 1)
    weighted = np.concatenate([np.tile(kept, int(repeats)), _sample(kept, fraction, spec.seed, _WEIGHT_STREAM)])
    if len(keys) and not len(weighted):
        console.notice(
            f"{source.location}: at weight={source.weight:g}, none of its {len(keys):,} examples is trained on "
            "(raise the weight, or lower those of the other sources)"
        )
    return weighted


def _limited(spec: DataSpec, sources: list[DataSource], groups: list[Keys]) -> tuple[Keys, dict[str, int]]:
    """These sources' eval examples within --max_eval_examples, and how many each has left."""
    groups = _first(groups, spec.options.max_eval_examples)
    sizes = dict(zip(short_names(sources), map(len, groups), strict=True))
    return np.concatenate([NO_KEYS, *groups]), sizes


def _read(pipeline: Pipeline, text: str, is_eval: bool) -> TokenizedSource:
    source = DataSource.parse(text)
    used, own_split = pipeline.open(source, is_eval)
    if not holds_out(pipeline.spec):
        own_split = []
    return TokenizedSource(
        source, pipeline.tokenize(source, used, source.limit), pipeline.tokenize(source, own_split, limit=None)
    )


def select_training(pipeline: Pipeline, pinned: Keys | None = None) -> Selection:
    """Tokenize --dataset_name, and hold out its eval examples unless there is an --eval_dataset.

    `pinned` are the digests of the examples to hold out, in place of a random --eval_fraction of the rows.
    """
    spec = pipeline.spec
    sources = [_read(pipeline, text, is_eval=False) for text in spec.options.dataset_name]
    pool = ExamplePool()
    used = []
    own_splits = []
    for tokenized in sources:
        used.append(pool.extend(tokenized.used))
        own_splits.append(pool.extend(tokenized.own_split))

    # --eval_rows is shared among the sources that have no eval split of their own.
    row_ids = pool.row_ids()
    rows_to_split = []
    for tokenized, keys in zip(sources, used, strict=True):
        rows_to_split.append(NO_KEYS if tokenized.own_split else np.unique(row_ids[keys]))
    eval_rows = _first(rows_to_split, spec.options.eval_rows)

    train = []
    held_out = []
    for tokenized, keys, own_split, share in zip(sources, used, own_splits, eval_rows, strict=True):
        if tokenized.own_split:
            held_out.append(own_split)
        elif holds_out(spec):
            is_held_out = _is_held_out(spec, pool, keys, pinned, spec.options.eval_rows and len(share))
            held_out.append(keys[is_held_out])
            keys = keys[~is_held_out]
        train.append(_training_share(spec, pool, keys, tokenized.source))

    evaluated = [tokenized.source for tokenized in sources] if held_out else []
    train_keys = np.concatenate(_first(train, spec.options.max_examples))
    return Selection(sources, train_keys, *_limited(spec, evaluated, held_out))


def select_eval(pipeline: Pipeline) -> Selection:
    """Tokenize --eval_dataset, which may be empty."""
    sources = [_read(pipeline, text, is_eval=True) for text in pipeline.spec.options.eval_dataset]
    pool = ExamplePool()
    groups = [pool.extend(tokenized.used) for tokenized in sources]
    return Selection(sources, NO_KEYS, *_limited(pipeline.spec, [tokenized.source for tokenized in sources], groups))
