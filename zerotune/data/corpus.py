"""The training and eval examples of a run, from all of its sources."""

import datetime
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from zerotune import console, disk
from zerotune.data.cache import Tokenization, tokenized
from zerotune.data.chat.date import prints_date
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.counts import Counts
from zerotune.data.encode import Encoder
from zerotune.data.example import Example
from zerotune.data.fit import Limits
from zerotune.data.needs import DataSpec
from zerotune.data.order import Keys, shuffled
from zerotune.data.read.parts import SourcePart
from zerotune.data.read.sources import DataSource, open_source, short_names
from zerotune.data.rows import RowRules
from zerotune.data.store import Store
from zerotune.data.tokenizer import check_stop_tokens, fingerprint, model_stop_tokens
from zerotune.errors import UserError
from zerotune.formats import DataSummary
from zerotune.options.resolved import UsedTokens
from zerotune.options.sections import DATA_VERSION, Data
from zerotune.preprocess.detect import listed, tidy

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SAID = {"single": "single answers", "pair": "pairs (chosen and rejected)", "labelled": "labelled answers"}


@dataclass(frozen=True)
class TokenizedPart:
    """A tokenized file or split. Its examples have the keys from `start` on."""

    store: Store
    counts: Counts
    start: int

    @property
    def keys(self) -> Keys:
        return np.arange(self.start, self.start + len(self.store))


def _chat_rules(spec: DataSpec, tokenizer: "PreTrainedTokenizerBase") -> ChatRules:
    options, sequences = spec.options, spec.options.chat_sequences
    check_stop_tokens(options.stop_tokens, tokenizer)
    return ChatRules(
        sequences="whole" if options.data_version == 1 else "scored" if spec.needs.is_scored else sequences,
        date=(options.chat_template_date or datetime.date.today()) if prints_date(tokenizer.chat_template) else None,
        kwargs=options.chat_template_kwargs,
        stop_tokens=options.stop_tokens,
        model_stop_tokens=model_stop_tokens(spec.model, tokenizer) if spec.model else (),
        max_length=options.max_length,
        max_prompt_length=options.max_prompt_length,
        data_version=options.data_version,
    )


class ExamplePool:
    """Every example that was read, by key."""

    def __init__(self, spec: DataSpec, tokenizer: "PreTrainedTokenizerBase", cache: Path) -> None:
        options, needs = spec.options, spec.needs
        rules = _chat_rules(spec, tokenizer)
        self.spec, self.encoder, self.cache = spec, Encoder(tokenizer, rules), cache
        limits = Limits(
            options.max_length, options.max_prompt_length, tokenizer.bos_token_id, rules.sequences == "per_turn"
        )
        self.tokenization = Tokenization(fingerprint(tokenizer), limits, needs.answers, needs.control_tokens, rules)
        self.parts: list[TokenizedPart] = []

    def add(self, source: DataSource, parts: Iterable[SourcePart], limit: int | None) -> Keys:
        """Tokenize these parts of a source, up to `limit` rows in all, and return their examples' keys."""
        keys, rules = [np.empty(0, np.int64)], RowRules.of(self.spec.options, source, self.spec.needs)
        for part in parts:
            if limit == 0:
                break
            store, counts = tokenized(part, rules, limit, self.encoder, self.tokenization, self.cache)
            _check_named(source.columns, counts.columns, part.name)
            self.parts.append(TokenizedPart(store, counts, sum(len(part.store) for part in self.parts)))
            keys.append(self.parts[-1].keys)
            limit = limit and limit - counts.rows
        return np.concatenate(keys)

    def __getitem__(self, key: int) -> Example:
        part = next(part for part in reversed(self.parts) if part.start <= key)
        return part.store.example(int(key) - part.start, int(key))

    def column(self, name: str) -> Keys:
        """One of the columns of `store.SCHEMA`, for all examples, indexed by key."""
        return np.concatenate([part.store.column(name) for part in self.parts])

    def sizes(self, name: str) -> Keys:
        """One of the columns that count tokens, with any completions that will be sampled at their greatest length."""
        stored = self.column(name)
        if not (sampling := self.spec.needs.sampling):
            return stored
        count, length = sampling.per_prompt, sampling.max_new_tokens
        return {
            "tokens": stored + count * length,
            "unshared_tokens": count * (stored + length),
            "longest": stored + length,
            "targets": stored + count * length,
            "sequences": stored * count,
        }[name]

    def row_ids(self) -> Keys:
        """A number for the row that each example came from. The two halves of a split pair share theirs."""
        return np.concatenate([part.store.column("row") + (index << 40) for index, part in enumerate(self.parts)])


@dataclass(frozen=True)
class Corpus:
    """A run's training and eval examples, as keys into the pool. A key repeats if its source has a weight."""

    pool: ExamplePool
    kind: str
    """What the rows are: single, pair or labelled."""
    train: Keys
    eval: Keys
    eval_sources: dict[str, int] = field(default_factory=dict)
    """How many of the eval examples each source has, in their order, by a name that can be part of a metric's."""

    def examples(self, keys: Iterable[int]) -> list[Example]:
        """Read the examples with these keys."""
        return [self.pool[key] for key in keys]

    def columns(self) -> list[str]:
        """The names of the rows' columns, with those that a preprocessor has added to the first prompt."""
        added = json.loads(record)["columns"] if (record := self.pool[self.train[0]].record) else {}
        return list(dict.fromkeys([*(name for part in self.pool.parts for name in part.counts.columns), *added]))

    def digests(self, keys: Keys) -> Keys:
        """One number for each example's tokens, loss mask and label."""
        return self.pool.column("digest")[keys]

    def digest(self, keys: Keys) -> str:
        """A digest of the examples' content and order, whatever file they came from."""
        return xxhash.xxh3_64_hexdigest(self.digests(keys).tobytes())

    @property
    def longest(self) -> int:
        """The number of tokens in the longest sequence."""
        return int(self.pool.sizes("longest")[np.concatenate([self.train, self.eval])].max())

    @property
    def longest_completion(self) -> int:
        """How many of those may be sampled."""
        sampling = self.pool.spec.needs.sampling
        return sampling.max_new_tokens if sampling else 0

    @property
    def has_chats(self) -> bool:
        return any(part.counts.chat for part in self.pool.parts)

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens that a server must stop at. With conversations, the first is the one that ends an answer."""
        return self.pool.encoder.chat.stop_tokens if self.has_chats else self.pool.spec.options.stop_tokens

    @cached_property
    def used_tokens(self) -> UsedTokens:
        """The tokenizer's added tokens that occur in the data. This reads all of its tokens."""
        added = self.pool.encoder.tokenizer.added_tokens_decoder
        found = zip(*(part.store.added_token_ids(added) for part in self.pool.parts), strict=True)
        return UsedTokens(*(tuple(sorted(set().union(*ids))) for ids in found))

    def summary(self) -> DataSummary:
        """The statistics that run.json records."""
        digests, lengths = self.pool.column("digest"), self.pool.column("tokens")[self.train]
        distinct = digests[np.unique(self.train)]
        prompts = self.pool.column("prompt_digest")
        return {
            "train_examples": len(self.train),
            "held_out_examples": len(self.eval),
            "train_tokens": int(lengths.sum()),
            "learned_tokens": int(self.pool.column("targets")[self.train].sum()),
            "lengths": dict(
                zip(
                    ("min", "median", "p95", "max"),
                    np.percentile(lengths, (0, 50, 95, 100)).astype(int).tolist(),
                    strict=True,
                )
            ),
            "duplicates": len(distinct) - len(np.unique(distinct)),
            "held_out_in_train": int(np.isin(digests[self.eval], distinct).sum()),
            "held_out_prompts_in_train": int(
                (
                    np.isin(prompts[self.eval], prompts[self.train])
                    & (self.pool.column("prompt_length")[self.eval] > 1)
                ).sum()
            ),
            "sources": [{"name": part.store.name, **asdict(part.counts)} for part in self.pool.parts],
        }

    def announce_sources(self) -> None:
        """Print each source's format, and the notices about its rows."""
        for part in {(part.store.name, part.counts.rows): part for part in self.pool.parts}.values():
            console.say(f"Data: {part.store.name}: {part.counts.rows:,} rows in the {part.counts.format} format")
            for notice in part.counts.notices():
                console.notice(f"{part.store.name}: {notice}")

    def announce(self, objective: str) -> None:
        """Print the sources, the statistics, and the notices about both."""
        self.announce_sources()
        if self.pool.spec.options.data_version < DATA_VERSION and (
            self.has_chats
            or self.pool.encoder.text.appends_eos
            or any(part.counts.format == "text" and "answer_cut" in part.counts.remarks for part in self.pool.parts)
        ):
            console.notice(
                "this run keeps the tokens and loss masks of the release that it began with (--data_version 1). "
                "A new run may get others, since it trains each turn as it is served and splits long documents"
            )
        if self.has_chats and self.stop_tokens:
            console.say(f"Stop tokens: {' '.join(self.stop_tokens)}")
        summary = self.summary()
        lengths = ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items())
        learned = (
            "all in prompts" if self.pool.spec.needs.sampling else f"{summary['learned_tokens']:,} of them in the loss"
        )
        console.say(
            f"Data: {len(self.train):,} training examples for {objective}, and {len(self.eval):,} eval examples; "
            f"{summary['train_tokens']:,} tokens, {learned}; length {lengths}"
        )
        if summary["duplicates"]:
            console.notice(f"{summary['duplicates']:,} training examples are duplicates of others; they are kept")
        if summary["held_out_in_train"] or summary["held_out_prompts_in_train"]:
            console.notice(
                f"overlap: {summary['held_out_in_train']:,} eval examples are also in the training data, and "
                f"{summary['held_out_prompts_in_train']:,} share a prompt with it, "
                "which flatters the eval loss (see --eval_dataset)"
            )


def _check_named(renames: dict[str, str], columns: list[str], where: str) -> None:
    for ours, theirs in renames.items():
        if theirs and tidy(theirs) not in map(tidy, columns):
            raise UserError(f"--columns {ours}={theirs}: {where} has no column {theirs}, only {listed(columns)}.")


def _kind(spec: DataSpec, parts: list[TokenizedPart]) -> str:
    """The kind of the first source's rows. Raises if any source's kind does not suit the objective."""
    kinds = {part.counts.kind: part.store.name for part in parts if part.counts.kind}
    if wrong := [kind for kind in kinds if kind not in spec.needs.kinds]:
        needed = " or ".join(_SAID[kind] for kind in sorted(spec.needs.kinds))
        raise UserError(f"--objective {spec.objective} needs {needed}, and {kinds[wrong[0]]} holds {_SAID[wrong[0]]}.")
    if spec.objective is None and len(kinds) > 1:
        found = "; ".join(f"{name} holds {_SAID[kind]}" for kind, name in kinds.items())
        raise UserError(f"the sources suit different objectives ({found}). Choose one with --objective.")
    return next(iter(kinds), "single")


def _first(groups: list[Keys], count: int | None) -> list[Keys]:
    """The first `count` examples, shared among the sources by their size."""
    if count is None or not groups:
        return groups
    position = np.concatenate([(np.arange(len(keys)) + 0.5) / max(1, len(keys)) for keys in groups])
    owner = np.repeat(np.arange(len(groups)), [len(keys) for keys in groups])
    shares = np.bincount(owner[np.argsort(position, kind="stable")[:count]], minlength=len(groups))
    return [keys[:share] for keys, share in zip(groups, shares, strict=True)]


def _sample(keys: Keys, share: float, *seed: int) -> Keys:
    return keys[np.sort(shuffled(len(keys), *seed)[: round(share * len(keys))])]


def _hold_out(pool: ExamplePool, keys: Keys, pinned: Keys | None, count: int | None) -> tuple[Keys, Keys]:
    """The training and the eval examples. `count` is this source's share of --eval_rows."""
    options, rows = pool.spec.options, pool.row_ids()[keys]
    if pinned is not None and (held := np.isin(rows, rows[np.isin(pool.column("digest")[keys], pinned)])).any():
        return keys[~held], keys[held]
    distinct = np.unique(rows)
    count = min(
        math.ceil(round(options.eval_fraction * len(distinct), 6)) if count is None else count, len(distinct) - 1
    )
    count = count if options.max_eval_examples is None else min(count, options.max_eval_examples)
    held = np.isin(rows, distinct[shuffled(len(distinct), pool.spec.seed, 1)[: max(0, count)]])
    return keys[~held], keys[held]


def _training_share(pool: ExamplePool, keys: Keys, weight: float) -> Keys:
    options, labels = pool.spec.options, pool.column("label")[keys]
    shares = {-1: 1.0, 0: options.undesirable_share, 1: options.desirable_share}
    keys = np.sort(
        np.concatenate([_sample(keys[labels == label], share, pool.spec.seed, 2) for label, share in shares.items()])
    )
    return np.concatenate([np.tile(keys, int(weight)), _sample(keys, weight % 1, pool.spec.seed, 3)])


def _why_empty(parts: list[TokenizedPart]) -> Iterator[str]:
    for part in parts:
        yield from (f"\n{part.store.name}: {notice}" for notice in part.counts.notices())


def check_sources(options: Data) -> None:
    """Make the checks of the data options that take no time, before any slow library is imported."""
    for source in map(DataSource.parse, (*options.dataset_name, *options.eval_dataset)):
        source.local_path()
        RowRules.of(options, source)


def load_corpus(
    spec: DataSpec, tokenizer: "PreTrainedTokenizerBase", pinned: Keys | None = None, cache: Path | None = None
) -> Corpus:
    """Read and tokenize all sources, and split them into training and eval examples.

    `pinned` are the digests of the examples to hold out, in place of a random --eval_fraction of the rows.
    """
    options, pool = spec.options, ExamplePool(spec, tokenizer, cache or disk.cache_folder())
    holds_out, opened = bool(options.eval_fraction or options.eval_rows) and not options.eval_dataset, []
    for source in map(DataSource.parse, options.dataset_name):
        parts, own_split = open_source(source, options.eval_split, False, options.data_version)
        keys = pool.add(source, parts, source.limit)
        opened.append((source, keys, pool.add(source, own_split, None) if holds_out and own_split else None))

    train, evaluated = [], list[tuple[DataSource, Keys]]()
    rows = [np.unique(pool.row_ids()[keys if held is None else keys[:0]]) for _, keys, held in opened]
    for (source, keys, held), share in zip(opened, _first(rows, options.eval_rows), strict=True):
        if holds_out and held is None:
            keys, held = _hold_out(pool, keys, pinned, options.eval_rows and len(share))
        if held is not None:
            evaluated.append((source, held))
        train.append(_training_share(pool, keys, source.weight))
        if len(keys) and not len(train[-1]):
            console.notice(
                f"{source.location}: at weight={source.weight:g}, none of its {len(keys):,} examples is trained on "
                "(raise the weight, or lower those of the other sources)"
            )
    for source in map(DataSource.parse, options.eval_dataset):
        parts = open_source(source, options.eval_split, True, options.data_version)[0]
        evaluated.append((source, pool.add(source, parts, source.limit)))

    columns = list(dict.fromkeys(name for part in pool.parts for name in part.counts.columns))
    _check_named(dict(pair.split("=", 1) for pair in options.columns), columns, "the data")
    kind = _kind(spec, pool.parts)
    if not sum(map(len, train)):
        raise UserError("there is nothing to train on, because no example is left." + "".join(_why_empty(pool.parts)))
    groups = _first([keys for _, keys in evaluated], options.max_eval_examples)
    sizes = dict(zip(short_names([source for source, _ in evaluated]), map(len, groups), strict=True))
    held_out = np.concatenate([np.empty(0, np.int64), *groups])
    return Corpus(pool, kind, np.concatenate(_first(train, options.max_examples)), held_out, sizes)
