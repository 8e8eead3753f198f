"""The way from a source to tokenized examples: read its rows, parse them, and tokenize them through the cache."""

import datetime
import functools
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from zerotune import disk, objects
from zerotune.data import cache, split
from zerotune.data.builder import ExampleBuilder, Tokenization
from zerotune.data.chat.date import prints_date
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.encode import Encoder
from zerotune.data.fit import NO_LIMIT, Limits
from zerotune.data.images.attach import ImageRules
from zerotune.data.images.processor import ImageProcessor, why_blind
from zerotune.data.needs import DataSpec, holds_out
from zerotune.data.order import Keys
from zerotune.data.pool import ExamplePool, TokenizedPart
from zerotune.data.read.parts import SourcePart
from zerotune.data.read.sources import DataSource, open_source
from zerotune.data.rows import RowRules, Rows
from zerotune.data.stream_sample import sample_of
from zerotune.data.tokenizer import check_stop_tokens, fingerprint, has_own_template, model_stop_tokens, writes_headings
from zerotune.errors import UserError
from zerotune.preprocess.detect import listed, tidy
from zerotune.preprocess.fields import IMAGE_COLUMNS
from zerotune.preprocess.shapes import AsChat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DOCUMENT_LENGTH = 2048


def check_named(renames: dict[str, str], columns: list[str], where: str) -> None:
    """Refuse a `--columns` that names a column which the data does not have."""
    for ours, theirs in renames.items():
        for name in theirs.split("+") if ours in IMAGE_COLUMNS else [theirs]:
            if name and tidy(name) not in map(tidy, columns):
                raise UserError(f"--columns {ours}={theirs}: {where} has no column {name}, only {listed(columns)}.")


class Pipeline:
    """Tokenizes sources for one run. A subclass can replace any stage."""

    rows_class: type[Rows] = Rows
    encoder_class: type[Encoder] = Encoder
    builder_class: type[ExampleBuilder] = ExampleBuilder
    stops_at_max_examples = True
    """Whether the rows beyond --max_examples are left unread, so that no eval example comes from them."""

    def __init__(self, spec: DataSpec, tokenizer: "PreTrainedTokenizerBase", cache_folder: Path | None = None) -> None:
        self.spec = spec
        self.tokenizer = tokenizer
        self.has_other_chats = False
        """Whether the run's data has conversations, whose template its instruction rows then get too."""
        self.cache_folder = cache_folder or disk.cache_folder()
        options = spec.options
        check_stop_tokens(options.stop_tokens, tokenizer)
        rules = self.chat_rules()
        self.encoder = self.encoder_class(tokenizer, rules)
        self.looks_for_images = False
        """Whether the first image raises `ImagesFound`, if the model could read it."""
        if spec.model and spec.model.loading.reads_images:
            self.encoder.images = ImageProcessor(spec.model, tokenizer)
        max_length = options.max_length or NO_LIMIT
        limits = Limits(
            max_length=max_length,
            max_prompt_length=options.max_prompt_length,
            bos=tokenizer.bos_token_id,
            per_turn=rules.sequences == "per_turn",
            document_length=min(max_length, options.document_length or options.max_length or DOCUMENT_LENGTH),
            opening=self.opening_of_pieces(),
            drops_long_rows=options.drop_long_rows,
        )
        needs = spec.needs
        self.tokenization = Tokenization(
            fingerprint(tokenizer), limits, needs.answers, needs.control_tokens, rules, tokenizer.truncation_side
        )

    def opening_of_pieces(self) -> tuple[int, ...]:
        """The tokens that each piece of a split document starts with."""
        return tuple(self.encoder.text.opening)

    def chat_rules(self) -> ChatRules:
        """All that decides a conversation's tokens."""
        options = self.spec.options
        date = None
        if prints_date(self.tokenizer.chat_template):
            date = options.chat_template_date or datetime.date.today()
        return ChatRules(
            sequences="scored" if self.spec.needs.is_scored else options.chat_sequences,
            date=date,
            kwargs=options.chat_template_kwargs,
            stop_tokens=options.stop_tokens,
            model_stop_tokens=model_stop_tokens(self.spec.model, self.tokenizer) if self.spec.model else (),
            max_length=options.max_length,
            max_prompt_length=options.max_prompt_length,
            system_prompt=options.system_prompt,
            checks_messages=True,
        )

    def _as_chat(self) -> AsChat:
        options = self.spec.options
        if self.spec.needs.agent:
            return "all strings"
        if options.apply_chat_template and writes_headings(self.tokenizer) and options.system_prompt is None:
            return "other strings"  # An instruction row knows where its input starts, which its message would not.
        if options.apply_chat_template or options.system_prompt is not None:
            return "all strings"
        has_template = self.has_other_chats or has_own_template(self.tokenizer)
        if options.apply_chat_template is None and has_template and not writes_headings(self.tokenizer):
            return "instructions"
        return "no strings"

    def row_rules(self, source: DataSource) -> RowRules:
        """How this source's rows are read."""
        rules = RowRules.of(self.spec.options, source, self.spec.needs, self._as_chat())
        return replace(rules, images=self.image_rules(source), why_no_images=self.why_no_images)

    def image_rules(self, source: DataSource) -> ImageRules | None:
        """How this source's images are read, in a run that has any."""
        options = self.spec.options
        if self.encoder.images is None:
            return None
        named_root = source.image_root or options.image_root
        root = disk.user_path(named_root) if named_root else None
        location = Path.cwd() if objects.is_one(source.location) else disk.user_path(source.location)
        own = location if location.exists() else None
        return ImageRules(
            self.encoder.images, root, own, options.fetch_images, options.apply_chat_template is not False
        )

    @functools.cached_property
    def _why_blind(self) -> str | None:
        reason = why_blind(self.spec.model) if self.spec.model else "no model is named"
        return reason and f"{reason} (see --model_name)"

    def why_no_images(self) -> str | None:
        """See `RowRules`."""
        if self.looks_for_images:
            return self._why_blind
        return self._why_blind or "this run's training data has none"

    def open(self, source: DataSource, is_eval: bool) -> tuple[list[SourcePart], list[SourcePart]]:
        """The parts of the source to use, and those of its own eval split, if it has one."""
        prefer = self.spec.options.eval_split
        used, own_split = open_source(source, prefer, is_eval, may_test=prefer == "test")
        if self.spec.options.streaming and not is_eval:
            return sample_of(self.spec, source, used, own_split if holds_out(self.spec) else [])
        return used, own_split

    def groupings(self, pool: ExamplePool) -> list[Keys]:
        """The ways to group examples that an eval split must not separate, from the most wanted to the least."""
        return [split.by_prompt(pool), split.by_content(pool)]

    def _tokenize_part(self, part: SourcePart, rules: RowRules, limit: int | None) -> TokenizedPart:
        def make_builder() -> ExampleBuilder:
            return self.builder_class(self.rows_class(part, rules, limit), self.encoder, self.tokenization)

        digest = part.digest()
        reading = vars(rules) | {"plugin": rules.plugin and rules.plugin.whole_digest, "toolbox": rules.offered_tools}
        reading["images"] = rules.images and rules.images.identity(part)
        reading["why_no_images"] = rules.skip_bad_rows and bool(rules.why_no_images())
        inputs = [type(self).__name__, digest, reading, limit, asdict(self.tokenization)]
        store, counts = cache.tokenized(self.cache_folder, inputs, part.name, rules.plugin, make_builder)
        return TokenizedPart(store, counts, digest)

    def tokenize(self, source: DataSource, parts: Iterable[SourcePart], limit: int | None) -> list[TokenizedPart]:
        """Tokenize these parts of a source, up to `limit` rows in all."""
        rules = self.row_rules(source)
        tokenized = []
        for part in parts:
            if limit == 0:
                break
            result = self._tokenize_part(part, rules, limit)
            check_named(source.columns, result.counts.columns, part.name)
            tokenized.append(result)
            if limit is not None:
                limit -= result.counts.rows
        return tokenized
