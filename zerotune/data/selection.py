"""Choose a run's training and eval examples from its sources, by their weights, limits and splits."""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zerotune import console
from zerotune.data import split
from zerotune.data.needs import DataSpec, holds_out
from zerotune.data.order import Keys, shuffled
from zerotune.data.pipeline import Pipeline
from zerotune.data.pool import NO_KEYS, ExamplePool, TokenizedPart
from zerotune.data.read.sources import DataSource, short_names

# Each random draw has a stream of its own, so that changing one option does not change the other draws.
_EVAL_STREAM = 1
_LABEL_STREAM = 2
_WEIGHT_STREAM = 3
_EVAL_FRACTION = 0.05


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


def _rows_to_hold_out(spec: DataSpec, pool: ExamplePool, splittable: list[Keys]) -> list[int]:
    """For each source, how many of the rows of these keys."""
    options = spec.options
    row_ids = pool.row_ids()
    rows = [np.unique(row_ids[keys]) for keys in splittable]
    if options.eval_rows:
        counts = list(map(len, _first(rows, options.eval_rows)))
    else:
        fraction = options.eval_fraction or _EVAL_FRACTION
        counts = [math.ceil(round(fraction * len(source_rows), 6)) for source_rows in rows]
        if options.eval_fraction is None and sum(counts) > split.MOST_ROWS:
            counts = list(map(len, _first(rows, split.MOST_ROWS)))
    limited = []
    for count, source_rows in zip(counts, rows, strict=True):
        count = max(0, min(count, len(source_rows) - 1))  # One row is always left to train on.
        if options.max_eval_examples is not None:
            count = min(count, options.max_eval_examples)
        limited.append(count)
    return limited


def _pinned(pool: ExamplePool, keys: Keys, digests: Keys | None) -> np.ndarray:
    """A mask over one source's keys, of the rows that have an example with one of these digests."""
    if digests is None:
        return np.zeros(len(keys), bool)
    rows = pool.row_ids()[keys]
    return np.isin(rows, rows[np.isin(pool.column("digest")[keys], digests)])


def _without_leaks(groupings: list[Keys], source: DataSource, own_split: Keys, train: Keys) -> Keys:
    """A source's own validation split, without the rows that a drawn split would have kept with the training rows."""
    for groups in groupings:
        unseen = own_split[~np.isin(groups[own_split], groups[train])]
        if len(unseen):
            break
    if len(unseen) < len(own_split):
        console.notice(
            f"{source.location}: left out {console.counted(len(own_split) - len(unseen), 'example')} of its eval split "
            "whose prompt is also in the training data (--eval_dataset evaluates on all)"
        )
    return unseen


def _training_share(spec: DataSpec, pool: ExamplePool, keys: Keys, source: DataSource) -> Keys:
    """The keys after --desirable_share and --undesirable_share, repeated or thinned out by the source's weight."""
    labels = pool.column("label")[keys]
    shares = {-1: 1.0, 0: spec.options.undesirable_share, 1: spec.options.desirable_share}
    by_label = [_sample(keys[labels == label], share, spec.seed, _LABEL_STREAM) for label, share in shares.items()]
    kept = np.sort(np.concatenate(by_label))
    if spec.options.streaming:  # The stream applies the weights, as each source's share of the rows.
        return kept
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


def _read(pipeline: Pipeline, text: str, is_eval: bool, most_rows: int | None = None) -> TokenizedSource:
    source = DataSource.parse(text)
    limit = min(filter(None, (source.limit, most_rows)), default=None)
    used, own_split = pipeline.open(replace(source, limit=limit), is_eval)
    if not holds_out(pipeline.spec):
        own_split = []
    return TokenizedSource(
        source, pipeline.tokenize(source, used, limit), pipeline.tokenize(source, own_split, limit=None)
    )


def has_chats(sources: list[TokenizedSource]) -> bool:
    """Whether any of the rows that they give are conversations."""
    return any(part.counts.chat for source in sources for part in source.used)


def _read_training(pipeline: Pipeline, most_rows: Sequence[int | None]) -> list[TokenizedSource]:
    """A model is served in one format, so beside conversations, instruction rows become conversations too."""
    options = pipeline.spec.options

    def read_all() -> list[TokenizedSource]:
        return [_read(pipeline, text, False, most) for text, most in zip(options.dataset_name, most_rows, strict=True)]

    sources = read_all()
    pipeline.has_other_chats = has_chats(sources)
    has_headings = any(part.counts.has_headings for source in sources for part in source.used)
    if has_headings and pipeline.has_other_chats and options.apply_chat_template is None:
        return read_all()
    return sources


def _split(
    pipeline: Pipeline,
    pool: ExamplePool,
    sources: list[TokenizedSource],
    used: list[Keys],
    own_splits: list[Keys],
    pinned: Keys | None,
) -> tuple[list[Keys], list[Keys]]:
    """Each source's training keys and eval keys."""
    spec = pipeline.spec
    groupings = pipeline.groupings(pool)
    is_pinned = np.zeros(len(pool), bool)
    splittable = []
    kept = [NO_KEYS]
    for tokenized, keys in zip(sources, used, strict=True):
        if tokenized.own_split:
            splittable.append(NO_KEYS)
            kept.append(keys)
        else:
            splittable.append(keys)
            is_pinned[keys] = _pinned(pool, keys, pinned)
    counts = _rows_to_hold_out(spec, pool, splittable)
    for index, keys in enumerate(splittable):
        if is_pinned[keys].any():  # Its split is decided, and its other rows may have been trained on.
            counts[index] = 0
            kept.append(keys)
    drawn_by = groupings
    if pool.column("image_count").any():  # A source's own split may be meant to ask new questions about old images.
        drawn_by = [split.by_image(pool, groupings[0]), *groupings]
    draw = split.Draw(pool, drawn_by, np.concatenate(splittable), np.concatenate(kept), (spec.seed, _EVAL_STREAM))
    for keys, count in zip(splittable, counts, strict=True):
        draw.add_source(keys, count)
    is_held_out = is_pinned | draw.is_held_out

    train = [keys[~is_held_out[keys]] for keys in used]
    held_out = []
    for tokenized, keys, own_split in zip(sources, used, own_splits, strict=True):
        if not tokenized.own_split:
            held_out.append(keys[is_held_out[keys]])
        elif spec.options.eval_split == "test":  # A benchmark that was asked for stays whole.
            held_out.append(own_split)
        else:
            held_out.append(_without_leaks(groupings, tokenized.source, own_split, np.concatenate(train)))
    return train, held_out


def _selected(pipeline: Pipeline, sources: list[TokenizedSource], pinned: Keys | None) -> Selection:
    spec = pipeline.spec
    pool = ExamplePool()
    used = []
    own_splits = []
    for tokenized in sources:
        used.append(pool.extend(tokenized.used))
        own_splits.append(pool.extend(tokenized.own_split))

    held_out: list[Keys] = []
    if holds_out(spec):
        used, held_out = _split(pipeline, pool, sources, used, own_splits, pinned)
    train = []
    for tokenized, keys in zip(sources, used, strict=True):
        train.append(_training_share(spec, pool, keys, tokenized.source))

    evaluated = [tokenized.source for tokenized in sources] if held_out else []
    train_keys = np.concatenate(_first(train, spec.options.max_examples))
    return Selection(sources, train_keys, *_limited(spec, evaluated, held_out))


def _shares_by_size(pipeline: Pipeline) -> list[float]:
    """Each source's share of all rows. With several sources this reads them, which is far faster than tokenizing."""
    sources = list(map(DataSource.parse, pipeline.spec.options.dataset_name))
    if len(sources) == 1:
        return [1.0]
    sizes = []
    for source in sources:
        reading = pipeline.row_rules(source).reading(lambda remark: None)._replace(skipped=sys.maxsize)
        with console.collecting_notices():
            parts, _ = pipeline.open(source, is_eval=False)
        records = itertools.chain.from_iterable(part.records(reading) for part in parts)
        sizes.append(max(1, sum(1 for _ in itertools.islice(records, source.limit))))
    return [size / sum(sizes) for size in sizes]


def _rows_read(source: TokenizedSource) -> int:
    return sum(part.counts.rows for part in source.used)


def _within_max_examples(pipeline: Pipeline, wanted: int, pinned: Keys | None) -> Selection:
    """Read the same fraction of each source, and a larger one for as long as too few examples are left."""
    options = pipeline.spec.options
    shares = _shares_by_size(pipeline)
    # A weight above 1 must not repeat rows that it would not have repeated in the whole source.
    rows = float(wanted) * max(1, *(DataSource.parse(text).weight for text in options.dataset_name))
    if holds_out(pipeline.spec):
        rows += options.eval_rows or math.ceil(rows * 2 * (options.eval_fraction or _EVAL_FRACTION))
    while True:
        most_rows = [math.ceil(rows * share) for share in shares]
        with console.collecting_notices() as notices:
            sources = _read_training(pipeline, most_rows)
            selection = _selected(pipeline, sources, pinned)
        has_more = any(_rows_read(source) == most for source, most in zip(sources, most_rows, strict=True))
        if len(selection.train) == wanted or not has_more:
            break
        rows *= 2
    for notice in notices:
        console.notice(notice)
    return selection


def select_training(pipeline: Pipeline, pinned: Keys | None = None) -> Selection:
    """Tokenize --dataset_name, and hold out its eval examples unless there is an --eval_dataset.

    `pinned` are the digests of the examples to hold out, in place of a random --eval_fraction of the rows.
    """
    options = pipeline.spec.options
    if options.max_examples and pipeline.stops_at_max_examples:
        return _within_max_examples(pipeline, options.max_examples, pinned)
    return _selected(pipeline, _read_training(pipeline, [None] * len(options.dataset_name)), pinned)


def select_eval(pipeline: Pipeline, training: Selection) -> Selection:
    """Tokenize --eval_dataset, which may be empty, in the format of the training data."""
    pipeline.has_other_chats = has_chats(training.sources)
    sources = [_read(pipeline, text, is_eval=True) for text in pipeline.spec.options.eval_dataset]
    pool = ExamplePool()
    groups = [pool.extend(tokenized.used) for tokenized in sources]
    return Selection(sources, NO_KEYS, *_limited(pipeline.spec, [tokenized.source for tokenized in sources], groups))
