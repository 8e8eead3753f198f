"""The corpus of a stored run: its own tokens, unless the user has changed the data or the options that shape it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from zerotune import console, objects, ownership
from zerotune.checkpoint.identity import TRAINING_DATA
from zerotune.checkpoint.past import Past
from zerotune.checkpoint.tokens import EVALUATION, TRAINING, StoredTokens, preprocessor_of
from zerotune.data.corpus import Corpus
from zerotune.data.images import files
from zerotune.data.images.record import StoredImage
from zerotune.data.needs import DataSpec, holds_out
from zerotune.data.order import Keys
from zerotune.data.pipeline import Pipeline
from zerotune.data.pool import NO_KEYS
from zerotune.data.read.parts import SourcePart
from zerotune.data.read.sources import DataSource, open_source
from zerotune.data.selection import Selection, TokenizedSource, select_eval, select_training
from zerotune.data.stream_sample import sample_of
from zerotune.errors import UserError
from zerotune.formats import StoredPart, StoredSource
from zerotune.migration.tokens import pipeline_class

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_COMPARED_BY_CONTENT = {TRAINING, EVALUATION, "preprocessor", "chat_template"}
"""These name files, which may move."""
_SIZE_OF_THE_SPLIT = ("eval_fraction", "eval_rows", "max_eval_examples")


def verified_tokens(past: Past) -> StoredTokens | None:
    """The run's tokens, if it has stored any and they are intact. This reads all of them, so one rank calls it."""
    name = past.record["tokens"]
    if name is None:
        return None
    stored = StoredTokens.open(past.folder, name)
    if stored and stored.is_intact():
        return stored
    console.notice(f"{past.folder / ownership.TOKENS / name} is missing or damaged, so the data is tokenized again")
    return None


def _what_shapes(spec: DataSpec, option: str) -> list[object]:
    """All that decides the examples which this option gives, apart from the files and the tokenizer."""
    unrelated = set(_COMPARED_BY_CONTENT)
    if option == TRAINING and not holds_out(spec):
        unrelated.add("max_eval_examples")
    return [spec.options.model_dump(exclude=unrelated), holds_out(spec), spec.seed, replace(spec.needs, sampling=None)]


def _has_same_content(
    parts: list[SourcePart], stored: list[StoredPart], limit: int | None, max_examples: int | None = None
) -> bool:
    has_reached_the_limit = sum(part["counts"]["rows"] for part in stored) == limit
    if has_reached_the_limit or max_examples:  # The later parts were never read.
        parts = parts[: len(stored)]
    return [part.digest() for part in parts] == [part["digest"] for part in stored]


def _changed_image(source: TokenizedSource) -> StoredImage | None:
    images = itertools.chain.from_iterable(part.store.images() for part in (*source.used, *source.own_split))
    return next(itertools.filterfalse(files.is_unchanged, images), None)


def is_moved_data(past: Past, texts: Sequence[str]) -> bool:
    """Whether these sources are the run's own training data, in another place on this machine."""
    tokens = StoredTokens.open(past.folder, past.record["tokens"] or "")
    stored = tokens.index["selections"][TRAINING]["sources"] if tokens else []
    if tuple(texts) == past.settings.data.dataset_name or len(texts) != len(stored):
        return False
    spec = past.settings.data_spec
    for source, before in zip(map(DataSource.parse, texts), stored, strict=True):
        if not source.local_path():
            return False
        with console.collecting_notices():
            parts, _ = open_source(source)
        if spec.options.streaming:
            parts, _ = sample_of(spec, source, parts, [])
        if not _has_same_content(parts, before["used"], source.limit, spec.options.max_examples):
            return False
    return True


@dataclass(frozen=True)
class _Comparison:
    """Holds the present command's sources against the stored ones."""

    pipeline: Pipeline
    recorded: DataSpec
    tokens: StoredTokens
    allows_changes: bool

    def _opened(self, source: DataSource, stored: StoredSource, parts: list[SourcePart] | None) -> TokenizedSource:
        """The stored tokens of a source. Given its present `parts`, they take their names."""
        described = [*stored["used"], *stored["own_split"]]
        names = [part["name"] for part in described] if parts is None else [part.name for part in parts]
        opened = list(map(self.tokens.part, described, names))
        used = len(stored["used"])
        return TokenizedSource(source, opened[:used], opened[used:])

    def _has_same_images(self, opened: TokenizedSource, parts: list[SourcePart]) -> bool:
        """If not, the data is read again. That finds images which have only moved, or which the cache has lost."""
        rules = self.pipeline.image_rules(opened.source)
        if rules is None:
            return True
        for tokenized, part in zip([*opened.used, *opened.own_split], parts, strict=True):
            if tokenized.counts.image_rules != rules.identity(part):
                return False
        if changed := _changed_image(opened):
            console.say(f"The image {changed.path} has changed or is gone, so the data is read again")
            return False
        return True

    def _without_its_file(self, source: DataSource, stored: StoredSource, is_eval: bool) -> TokenizedSource:
        """The stored tokens are enough, unless their images have gone too."""
        opened = self._opened(source, stored, None)
        if changed := _changed_image(opened):
            raise UserError(
                f"{source.location} cannot be read, and its image {changed.path} has changed or is gone. If the data "
                f"has moved, name its new place with --{EVALUATION if is_eval else TRAINING}."
            )
        console.notice(f"{source.location} cannot be read, so the run continues on the tokens that it has stored")
        return opened

    def _source(self, text: str, recorded_text: str, stored: StoredSource, is_eval: bool) -> TokenizedSource | None:
        """None if the source has changed."""
        source = DataSource.parse(text)
        before = DataSource.parse(recorded_text)
        has_same_settings = replace(source, location=before.location, format=before.format) == before
        if not has_same_settings or preprocessor_of(self.pipeline, source) != stored["preprocessor"]:
            return None
        may_keep = source.location == before.location and not self.allows_changes
        try:
            used, own_split = self.pipeline.open(source, is_eval)
        except UserError:
            if not may_keep:
                raise
            return self._without_its_file(source, stored, is_eval)
        if not holds_out(self.pipeline.spec):
            own_split = []
        max_examples = None if is_eval else self.recorded.options.max_examples
        has_same_rows = _has_same_content(used, stored["used"], source.limit, max_examples)
        if has_same_rows and _has_same_content(own_split, stored["own_split"], None):
            parts = [*used[: len(stored["used"])], *own_split]
            opened = self._opened(source, stored, parts)
            return opened if self._has_same_images(opened, parts) else None
        is_on_the_hub = source.local_path() is None and not objects.is_one(source.location)
        if may_keep and is_on_the_hub:  # As with a model, someone else may have moved the branch.
            console.notice(
                f"{source.location} has changed on the hub, and the run continues on the tokens that it has stored "
                "(--allow_changed_data takes the new data)"
            )
            return self._opened(source, stored, None)
        return None

    def selection(self, option: str) -> Selection | None:
        """The stored examples of `TRAINING` or `EVALUATION`, or None if anything that they came from has changed."""
        spec = self.pipeline.spec
        texts = getattr(spec.options, option)
        recorded_texts = getattr(self.recorded.options, option)
        has_same_tokenizer = self.pipeline.tokenization.tokenizer == self.tokens.index["tokenizer"]
        has_same_options = _what_shapes(spec, option) == _what_shapes(self.recorded, option)
        if not (has_same_tokenizer and has_same_options and len(texts) == len(recorded_texts)):
            return None
        sources = []
        stored_sources = self.tokens.index["selections"][option]["sources"]
        # If a source has changed, tokenizing opens all of them again, and gives their notices then.
        with console.collecting_notices() as notices:
            for text, recorded_text, stored in zip(texts, recorded_texts, stored_sources, strict=True):
                source = self._source(text, recorded_text, stored, is_eval=option == EVALUATION)
                if source is None:
                    return None
                sources.append(source)
        for notice in notices:
            console.notice(notice)
        return self.tokens.selection(option, sources)


def _held_out_before(past: Past, spec: DataSpec) -> Keys | None:
    """The digests of the run's eval examples, unless the user has asked for a split of another size."""
    recorded = past.settings.data
    has_same_size = all(getattr(spec.options, name) == getattr(recorded, name) for name in _SIZE_OF_THE_SPLIT)
    return past.examples.held_out if past.examples and has_same_size else None


def _names_eval_set_twice(past: Past, spec: DataSpec) -> bool:
    """An evaluation puts the eval set in the place of the training data, which it has no use for."""
    return spec.options.dataset_name == spec.options.eval_dataset != past.settings.data.dataset_name


def kept_corpus(
    past: Past, tokens: StoredTokens | None, spec: DataSpec, tokenizer: "PreTrainedTokenizerBase", allows_changes: bool
) -> Corpus:
    """The corpus with which to continue or evaluate a run. The caller compares its identity with the run's."""
    pipeline = pipeline_class(past.record, spec)(spec, tokenizer)
    held_out = _held_out_before(past, spec)
    pinned = held_out if past.examples and past.examples.is_pinned else None
    training = None
    evaluation = None
    stop_tokens = None
    if tokens:
        comparison = _Comparison(pipeline, past.settings.data_spec, tokens, allows_changes)
        evaluation = comparison.selection(EVALUATION)
        if evaluation and not allows_changes and _names_eval_set_twice(past, spec):
            training = Selection(evaluation.sources, evaluation.eval, NO_KEYS, {})
        else:
            training = comparison.selection(TRAINING)
        if training:
            stop_tokens = tuple(tokens.index["stop_tokens"])
    training = training or select_training(pipeline, pinned)
    corpus = Corpus(pipeline, training, evaluation or select_eval(pipeline, training), pinned, stop_tokens)
    corpus.check()

    has_changed = corpus.identity != past.record["identity"][TRAINING_DATA]
    if has_changed and allows_changes and held_out is not None and pinned is None:
        # A random split of other rows would hold out some that have been trained on.
        with console.collecting_notices():
            corpus = replace(corpus, training=select_training(pipeline, held_out), pinned=held_out)
    return corpus
