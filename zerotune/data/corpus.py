"""The training and eval examples of a run, from all of its sources."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from zerotune import console, disk
from zerotune.data import classes
from zerotune.data.example import Example
from zerotune.data.needs import DataSpec
from zerotune.data.order import Keys
from zerotune.data.pipeline import Pipeline, check_named
from zerotune.data.pool import ExamplePool, TokenizedPart
from zerotune.data.read.sources import DataSource
from zerotune.data.rows import RowRules
from zerotune.data.selection import Selection, select_eval, select_training
from zerotune.data.served_template import ServedTemplate, choose_template
from zerotune.errors import UserError
from zerotune.formats import DataSummary
from zerotune.options.resolved import UsedTokens
from zerotune.options.sections import Data
from zerotune.preprocess import FORMATS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SAID = {
    "single": "single answers",
    "pair": "pairs (chosen and rejected)",
    "labelled": "labelled answers",
    "classification": "texts with class labels",
}
_INSTEAD_OF_CLASSES = (
    "Leave --objective out to train a classifier. To learn each label as the answer to its text, pass "
    "--columns prompt=text completion=label. To learn only the text, pass --columns label=."
)
_MARGIN_FOR_LATER_ROWS = 2
_LENGTH_PERCENTILES = {"min": 0, "median": 50, "p95": 95, "max": 100}


@dataclass(frozen=True)
class Corpus:
    """A run's examples. `train` and `eval` are keys into the `pool`."""

    pipeline: Pipeline
    training: Selection
    """What --dataset_name gives, which may include held-out examples."""
    evaluation: Selection
    """What --eval_dataset gives."""
    pinned: Keys | None = None
    """The digests of the held-out examples, if an earlier version of the data has decided them."""
    recorded_stop_tokens: tuple[str, ...] | None = None
    """If the tokens are a stored run's, the stop tokens that they were made with."""
    classes: tuple[str, ...] = ()
    """A classifier's, once they are decided."""

    @property
    def spec(self) -> DataSpec:
        return self.pipeline.spec

    @property
    def is_sample(self) -> bool:
        """Whether the training examples are only the first of a stream."""
        return self.spec.options.streaming

    @cached_property
    def pool(self) -> ExamplePool:
        return ExamplePool([*self.training.parts, *self.evaluation.parts], self.spec.needs.sampling)

    @property
    def train(self) -> Keys:
        return self.training.train

    @cached_property
    def eval(self) -> Keys:
        offset = sum(len(part.store) for part in self.training.parts)
        return np.concatenate([self.training.eval, offset + self.evaluation.eval])

    @property
    def eval_sources(self) -> dict[str, int]:
        """See `Selection.eval_sources`."""
        return self.training.eval_sources | self.evaluation.eval_sources

    @property
    def kind(self) -> str:
        """What the first source's rows are: one of `shapes.Kind`."""
        return next(iter(self._kinds()), "single")

    def _kinds(self) -> dict[str, str]:
        """Each kind of row, with the name of a file that has it."""
        return {part.counts.kind: part.store.name for part in self.pool.parts if part.counts.kind}

    def _notices(self, part: TokenizedPart) -> Iterable[str]:
        needed_length = max(other.counts.needed_length for other in self.pool.parts)
        return part.counts.notices(self.spec.context_length, needed_length)

    def check(self) -> None:
        """Refuse data that does not suit the options or the objective, or that leaves nothing to train on."""
        spec = self.spec
        renames = dict(pair.split("=", 1) for pair in spec.options.columns)
        check_named(renames, self._file_columns(), "the data")
        kinds = self._kinds()
        for kind, name in kinds.items():
            if kind not in spec.needs.kinds:
                needed = " or ".join(_SAID[kind] for kind in sorted(spec.needs.kinds))
                problem = f"--objective {spec.objective} needs {needed}, and {name} holds {_SAID[kind]}."
                if kind == "classification":
                    problem += f" {_INSTEAD_OF_CLASSES}"
                elif "classification" in spec.needs.kinds:
                    problem += " Name the two columns with --columns text=COLUMN label=COLUMN."
                raise UserError(problem)
        if spec.objective is None and len(kinds) > 1:
            found = "; ".join(f"{name} holds {_SAID[kind]}" for kind, name in kinds.items())
            raise UserError(f"the sources suit different objectives ({found}). Choose one with --objective.")
        if self.is_sample:
            self._check_can_stream()
        if not len(self.train):
            lines = ["there is nothing to train on, because no example is left."]
            for part in self.pool.parts:
                lines += [f"{part.store.name}: {notice}" for notice in self._notices(part)]
            raise UserError("\n".join(lines))

    def _check_can_stream(self) -> None:
        for part in self.training.parts:
            format = FORMATS.get(part.counts.format)
            if format and format.has_memory:
                raise UserError(
                    f"{part.store.name}: in the {format.name} format a row depends on those above it, and a stream "
                    "could not resume among them. Leave --streaming out."
                )
        if self.spec.options.no_shuffle and any(source.source.weight != 1 for source in self.training.sources):
            raise UserError("with --no_shuffle, --streaming reads one source after another, so none can have a weight.")

    def examples(self, keys: Iterable[int]) -> list[Example]:
        """Read the examples with these keys."""
        return [self.pool[key] for key in keys]

    def _file_columns(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.pool.parts for name in part.counts.columns))

    def columns(self) -> list[str]:
        """The names of the rows' columns, with those that a preprocessor has added to the first prompt."""
        names = self._file_columns()
        if record := self.pool[self.train[0]].record:
            names += json.loads(record)["columns"]
        return list(dict.fromkeys(names))

    def digests(self, keys: Keys) -> Keys:
        """One number for each example's tokens, loss mask and label."""
        return self.pool.column("digest")[keys]

    def digest(self, keys: Keys) -> str:
        """A digest of the examples' content and order, whatever file they came from."""
        return xxhash.xxh3_64_hexdigest(self.digests(keys).tobytes())

    @property
    def identity(self) -> str:
        """The number of training examples and their digest, which a resume must match."""
        return f"{len(self.train):,} examples with digest {self.digest(self.train)}"

    @property
    def longest(self) -> int:
        """The number of tokens in the longest sequence or, in a stream, in the longest that is planned for."""
        found = self.longest_found
        if not self.is_sample:
            return found
        limit = self.spec.options.max_length
        context = self.spec.context_length
        expected = _MARGIN_FOR_LATER_ROWS * found
        if limit and limit != context:  # The user has set the limit, so rows are likely to reach it.
            expected = limit + self.longest_completion
        return max(found, min(expected, context or expected))

    @property
    def longest_found(self) -> int:
        """The number of tokens in the longest sequence that has been tokenized."""
        return int(self.pool.sizes("longest")[np.concatenate([self.train, self.eval])].max())

    @property
    def longest_completion(self) -> int:
        """How many of those may be sampled."""
        sampling = self.spec.needs.sampling
        return sampling.max_new_tokens if sampling else 0

    @property
    def has_chats(self) -> bool:
        return any(part.counts.chat for part in self.pool.parts)

    @property
    def templates_strings(self) -> bool:
        """Whether rows of strings get the prompt that the export's template writes, as instruction rows always do."""
        options = self.spec.options
        formats = [FORMATS.get(part.counts.format) for part in self.training.parts]
        has_instructions = any(format.has_headings for format in formats if format)
        makes_chats = options.apply_chat_template or options.system_prompt is not None or self.spec.needs.agent
        return has_instructions or bool(makes_chats)

    @property
    def has_images(self) -> bool:
        return bool(self.pool.column("image_count").any())

    @property
    def has_tools(self) -> bool:
        return any(part.counts.tools for part in self.pool.parts)

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens that a server must stop at. With conversations, the first is the one that ends an answer."""
        if self.recorded_stop_tokens is not None:
            return self.recorded_stop_tokens
        if self.has_chats:
            return self.pipeline.encoder.chat.stop_tokens
        return self.spec.options.stop_tokens

    @cached_property
    def served_template(self) -> ServedTemplate:
        """The chat template that an export must have to give the prompts that are trained on."""
        witnesses = []
        for source in self.training.sources:
            for part in source.used:
                witnesses += part.counts.witnesses
        return choose_template(self.pipeline.encoder, witnesses, self.has_chats)

    @cached_property
    def used_tokens(self) -> UsedTokens:
        """The tokenizer's added tokens that occur in the data. This reads all of its tokens."""
        return self.pool.used_tokens(self.pipeline.tokenizer.added_tokens_decoder)

    def summary(self) -> DataSummary:
        """The statistics that run.json records."""
        column = self.pool.column
        lengths = column("tokens")[self.train]
        trained = self.digests(np.unique(self.train))  # Repeats by a source's weight are not duplicates.
        prompts = column("prompt_digest")
        shares_a_prompt = np.isin(prompts[self.eval], prompts[self.train]) & self.pool.has_prompt()[self.eval]
        if self.spec.needs.agent.environment:  # The task may be in any column, or in what `reset` adds.
            shares_a_prompt[:] = False
        return {
            "train_examples": len(self.train),
            "held_out_examples": len(self.eval),
            "eval_digest": self.digest(self.eval),
            "train_tokens": int(lengths.sum()),
            "learned_tokens": int(column("targets")[self.train].sum()),
            "lengths": {name: int(np.percentile(lengths, rank)) for name, rank in _LENGTH_PERCENTILES.items()},
            "duplicates": len(trained) - len(np.unique(trained)),
            "held_out_in_train": int(np.isin(self.digests(self.eval), trained).sum()),
            "held_out_prompts_in_train": int(shares_a_prompt.sum()),
            "sources": [{"name": part.store.name, **part.counts.summary()} for part in self.pool.parts],
        }

    def announce_sources(self) -> None:
        """Print each source's format, and the notices about its rows."""
        distinct = {(part.store.name, part.counts.rows): part for part in self.pool.parts}
        for part in distinct.values():
            rows = console.counted(part.counts.rows, "row")
            console.say(f"Data: {part.store.name}: {rows} in the {part.counts.format} format")
            for notice in self._notices(part):
                console.notice(f"{part.store.name}: {notice}")

    def _announce_stream(self) -> None:
        console.say("Data: streaming. The following figures are those of the first rows, which also give the eval set")
        sources = [tokenized.source for tokenized in self.training.sources]
        if len(sources) > 1 and not self.spec.options.no_shuffle:
            total = sum(source.weight for source in sources)
            shares = ", ".join(f"{source.location} {source.weight / total:.3g}" for source in sources)
            console.say(f"Data: each source's share of the rows, for as long as it lasts (see ::weight=): {shares}")

    def announce(self, objective: str) -> None:
        """Print the sources, the statistics, and the notices about both."""
        if self.is_sample:
            self._announce_stream()
        self.announce_sources()
        if self.has_chats and self.stop_tokens:
            console.say(f"Stop tokens: {' '.join(self.stop_tokens)}")
        summary = self.summary()
        lengths = ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items())
        learned = f"{summary['learned_tokens']:,} of them in the loss"
        if self.spec.needs.sampling:
            learned = "all in prompts"
        elif self.classes:
            learned = "all in texts to classify"
        console.say(
            f"Data: {len(self.train):,} training examples for {objective}, and {len(self.eval):,} eval examples; "
            f"{summary['train_tokens']:,} tokens, {learned}; length {lengths}"
        )
        if self.classes:
            classes.announce(self.pool, self.train, self.classes, self.is_sample)
        if self.has_images:
            images = int(self.pool.column("image_count")[self.train].sum())
            tokens = int(self.pool.column("image_tokens")[self.train].sum())
            console.say(f"Data: {console.counted(images, 'image')} in the training examples, with {tokens:,} tokens")
        if summary["duplicates"]:
            console.notice(f"{summary['duplicates']:,} training examples are duplicates of others; they are kept")
        if summary["held_out_in_train"] or summary["held_out_prompts_in_train"]:
            console.notice(
                f"overlap: {summary['held_out_in_train']:,} eval examples are also in the training data, and "
                f"{summary['held_out_prompts_in_train']:,} share a prompt with it, "
                "which flatters the eval loss (see --eval_dataset)"
            )


def check_sources(options: Data) -> None:
    """Make the checks of the data options that take no time, before any slow library is imported."""
    if options.image_root and not Path(options.image_root).is_dir():
        raise UserError(f"--image_root {options.image_root} is not a folder.")
    for source in map(DataSource.parse, (*options.dataset_name, *options.eval_dataset)):
        source.local_path()
        if source.image_root and not disk.user_path(source.image_root).is_dir():
            raise UserError(f"{source.location}: image_root={source.image_root} is not a folder.")
        RowRules.of(options, source)


def tokenize_corpus(pipeline: Pipeline, pinned: Keys | None = None) -> Corpus:
    """Read and tokenize all sources, and split them. For `pinned`, see `select_training`."""
    training = select_training(pipeline, pinned)
    corpus = Corpus(pipeline, training, select_eval(pipeline, training), pinned)
    corpus.check()
    return corpus


def load_corpus(spec: DataSpec, tokenizer: "PreTrainedTokenizerBase", cache: Path | None = None) -> Corpus:
    """The corpus of a new run. `cache` is the token cache's folder, if not the usual one.

    Raises `ImagesFound` if the data has images that the spec does not expect yet.
    """
    pipeline = Pipeline(spec, tokenizer, cache)
    pipeline.looks_for_images = True
    return tokenize_corpus(pipeline)
