"""All sources -> the training and the held-out examples of a run."""

import datetime
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from zerotune import console, disk
from zerotune.data.cache import Recipe, tokenized
from zerotune.data.counts import Counts
from zerotune.data.encode import Encoder
from zerotune.data.example import Example
from zerotune.data.fit import Limits
from zerotune.data.order import Keys, shuffled
from zerotune.data.rows import RowRules
from zerotune.data.sources import Part, Source, open_source
from zerotune.data.store import Store
from zerotune.data.template_date import prints_date
from zerotune.data.tokenizer import fingerprint
from zerotune.errors import UserError
from zerotune.options import Options
from zerotune.preprocess.detect import tidy

_USE = {
    None: "whole",
    "dpo": "whole",
    "reward": "whole",
    "sft": "best",
    "kto": "split",
    "ppo": "split",
    "csft": "control",
}
_TAKES = {"dpo": {"pair"}, "reward": {"pair"}, **dict.fromkeys(("kto", "csft", "ppo"), {"pair", "labelled"})}
_OBJECTIVE_OF = {"single": "sft", "pair": "dpo", "labelled": "kto"}
_SAID = {"single": "single answers", "pair": "pairs (chosen and rejected)", "labelled": "labelled answers"}


@dataclass(frozen=True)
class Piece:
    """A tokenized part. Its examples have the keys from `start` on."""

    store: Store
    counts: Counts
    start: int

    @property
    def keys(self) -> Keys:
        return np.arange(self.start, self.start + len(self.store))


class Pool:
    """Every example that was read, by key."""

    def __init__(self, options: Options, tokenizer: Any, cache: Path) -> None:
        date = (options.chat_template_date or datetime.date.today()) if prints_date(tokenizer.chat_template) else None
        self.options, self.encoder, self.cache = options, Encoder(tokenizer, date), cache
        limits = Limits(options.max_length, options.max_prompt_length, tokenizer.bos_token_id)
        self.recipe = Recipe(fingerprint(tokenizer), limits, _USE[options.objective], str(date) if date else None)
        self.pieces: list[Piece] = []

    def add(self, source: Source, parts: Iterable[Part], limit: int | None) -> Keys:
        keys, rules = [np.empty(0, np.int64)], RowRules.of(self.options, source)
        for part in parts:
            if limit == 0:
                break
            store, counts = tokenized(part, rules, limit, self.encoder, self.recipe, self.cache)
            _check_named(source.columns, counts.columns, part.name)
            self.pieces.append(Piece(store, counts, sum(len(piece.store) for piece in self.pieces)))
            keys.append(self.pieces[-1].keys)
            limit = limit and limit - counts.rows
        return np.concatenate(keys)

    def __getitem__(self, key: int) -> Example:
        piece = next(piece for piece in reversed(self.pieces) if piece.start <= key)
        return piece.store.example(int(key) - piece.start, int(key))

    def column(self, name: str) -> Keys:
        return np.concatenate([piece.store.column(name) for piece in self.pieces])

    def row_ids(self) -> Keys:
        """The same for the two halves of a split pair, and distinct otherwise."""
        return np.concatenate([piece.store.column("row") + (index << 40) for index, piece in enumerate(self.pieces)])


@dataclass(frozen=True)
class Corpus:
    pool: Pool
    objective: str
    train: Keys
    held_out: Keys

    def examples(self, keys: Iterable[int]) -> list[Example]:
        return [self.pool[key] for key in keys]

    def digests(self, keys: Keys) -> Keys:
        """One number for each example's tokens, loss mask and label."""
        return self.pool.column("digest")[keys]

    def digest(self, keys: Keys) -> str:
        """Of the examples' content and order, whatever file they came from."""
        return xxhash.xxh3_64_hexdigest(self.digests(keys).tobytes())

    @property
    def longest(self) -> int:
        """The longest prompt with one answer."""
        context, first, length = map(self.pool.column, ("context", "first", "length"))
        return int(np.maximum(context + first, length - first)[np.concatenate([self.train, self.held_out])].max())

    def summary(self) -> dict[str, Any]:
        digests, lengths = self.pool.column("digest"), self.pool.column("length")[self.train]
        distinct = digests[np.unique(self.train)]
        prompts = self.pool.column("prompt_digest")
        return {
            "train_examples": len(self.train),
            "held_out_examples": len(self.held_out),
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
            "held_out_in_train": int(np.isin(digests[self.held_out], distinct).sum()),
            "held_out_prompts_in_train": int(
                (
                    np.isin(prompts[self.held_out], prompts[self.train])
                    & (self.pool.column("context")[self.held_out] > 1)
                ).sum()
            ),
            "sources": [{"name": piece.store.name, **asdict(piece.counts)} for piece in self.pool.pieces],
        }

    def announce_sources(self) -> None:
        for piece in {(piece.store.name, piece.counts.rows): piece for piece in self.pool.pieces}.values():
            console.say(f"Data: {piece.store.name}: {piece.counts.rows:,} rows in the {piece.counts.format} format")
            for surprise in piece.counts.surprises():
                console.notice(f"{piece.store.name}: {surprise}")

    def announce(self) -> None:
        self.announce_sources()
        summary = self.summary()
        lengths = ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items())
        console.say(
            f"Data: {len(self.train):,} examples to train {self.objective} on, {len(self.held_out):,} held out; "
            f"{summary['train_tokens']:,} tokens, {summary['learned_tokens']:,} learned; length {lengths}"
        )
        if summary["duplicates"]:
            console.notice(f"{summary['duplicates']:,} training examples are duplicates of others; they are kept")
        if summary["held_out_in_train"] or summary["held_out_prompts_in_train"]:
            console.notice(
                f"overlap: {summary['held_out_in_train']:,} held-out examples are also in the training data, and "
                f"{summary['held_out_prompts_in_train']:,} share a prompt with it, "
                "which flatters the held-out loss (see --eval_dataset)"
            )


def _check_named(renames: dict[str, str], columns: list[str], where: str) -> None:
    for ours, theirs in renames.items():
        if theirs and tidy(theirs) not in map(tidy, columns):
            raise UserError(f"--columns {ours}={theirs}: {where} has no column {theirs}, only {', '.join(columns)}.")


def _objective(options: Options, pieces: list[Piece]) -> str:
    kinds = {piece.counts.kind: piece.store.name for piece in pieces if piece.counts.kind}
    takes = _TAKES.get(options.objective or "", set(_SAID))
    if options.objective == "ppo" and options.reward_model:
        takes = set(_SAID)
    if wrong := [kind for kind in kinds if kind not in takes]:
        needed = " or ".join(_SAID[kind] for kind in sorted(takes))
        raise UserError(
            f"--objective {options.objective} needs {needed}, and {kinds[wrong[0]]} holds {_SAID[wrong[0]]}."
        )
    if options.objective is None and len(kinds) > 1:
        found = "; ".join(f"{name} holds {_SAID[kind]}" for kind, name in kinds.items())
        raise UserError(f"the sources suit different objectives ({found}). Choose one with --objective.")
    return options.objective or _OBJECTIVE_OF[next(iter(kinds), "single")]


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


def _hold_out(pool: Pool, keys: Keys, options: Options, pinned: Keys | None) -> tuple[Keys, Keys]:
    rows = pool.row_ids()[keys]
    if pinned is not None and (held := np.isin(rows, rows[np.isin(pool.column("digest")[keys], pinned)])).any():
        return keys[~held], keys[held]
    distinct = np.unique(rows)
    count = min(math.ceil(round(options.eval_fraction * len(distinct), 6)), len(distinct) - 1)
    count = count if options.max_eval_examples is None else min(count, options.max_eval_examples)
    held = np.isin(rows, distinct[shuffled(len(distinct), options.seed, 1)[: max(0, count)]])
    return keys[~held], keys[held]


def _training_share(pool: Pool, keys: Keys, weight: float, options: Options) -> Keys:
    labels = pool.column("label")[keys]
    shares = {-1: 1.0, 0: options.undesirable_share, 1: options.desirable_share}
    keys = np.sort(
        np.concatenate([_sample(keys[labels == label], share, options.seed, 2) for label, share in shares.items()])
    )
    return np.concatenate([np.tile(keys, int(weight)), _sample(keys, weight % 1, options.seed, 3)])


def _why_empty(pieces: list[Piece]) -> Iterator[str]:
    for piece in pieces:
        yield from (f"\n{piece.store.name}: {surprise}" for surprise in piece.counts.surprises())


def check_sources(options: Options) -> None:
    """What can be found wrong with the data options in an instant, before any library is imported."""
    for source in map(Source.parse, (*options.dataset_name, *options.eval_dataset)):
        source.local_path()
        RowRules.of(options, source)


def load_corpus(options: Options, tokenizer: Any, pinned: Keys | None = None, cache: Path | None = None) -> Corpus:
    """`pinned` are the digests of the examples to hold out in place of a random --eval_fraction of the rows."""
    pool = Pool(options, tokenizer, cache or disk.cache_folder())
    train, held_out = [], []
    for source in map(Source.parse, options.dataset_name):
        parts, own_split = open_source(source, options.eval_split)
        keys = pool.add(source, parts, source.limit)
        if options.eval_fraction and not options.eval_dataset:
            keys, held = (
                (keys, pool.add(source, own_split, None)) if own_split else _hold_out(pool, keys, options, pinned)
            )
            held_out.append(held)
        train.append(_training_share(pool, keys, source.weight, options))
    for source in map(Source.parse, options.eval_dataset):
        held_out.append(pool.add(source, open_source(source, options.eval_split, held_out=True)[0], source.limit))

    columns = list(dict.fromkeys(name for piece in pool.pieces for name in piece.counts.columns))
    _check_named(dict(pair.split("=", 1) for pair in options.columns), columns, "the data")
    objective = _objective(options, pool.pieces)
    if not sum(map(len, train)):
        raise UserError("the data has nothing to learn: no example is left." + "".join(_why_empty(pool.pieces)))
    held_out = [np.empty(0, np.int64), *_first(held_out, options.max_eval_examples)]
    return Corpus(pool, objective, np.concatenate(_first(train, options.max_examples)), np.concatenate(held_out))
