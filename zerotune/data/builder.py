"""Turn the parsed rows of one file or split into batches of tokenized examples."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from zerotune.data import store
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.counts import OVER_MAX_LENGTH
from zerotune.data.encode import Answer, Encoder, RenderedRow
from zerotune.data.example import Example, TokenSequence
from zerotune.data.fit import Limits, check_answers
from zerotune.data.fit_images import NumberedImages
from zerotune.data.rows import Rows
from zerotune.data.witnesses import Witnesses, unexpanded
from zerotune.preprocess.fields import BadRow, Dropped
from zerotune.preprocess.shapes import ParsedRow, has_headings

_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Tokenization:
    """How parsed rows become examples. It is part of the cache's key."""

    tokenizer: str
    """The tokenizer's fingerprint."""
    limits: Limits
    answers: str
    control_tokens: tuple[str, ...]
    """`DataNeeds` describes this field and the one before."""
    chat: ChatRules
    truncation_side: str
    """The tokenizer's, which a text to classify follows. The fingerprint lacks it, and stored runs record that."""


class _Waiting(NamedTuple):
    """A rendered row that waits for its batch to be tokenized."""

    row: int
    item: int
    """It counts the examples that a preprocessor has made of this row."""
    rendered: RenderedRow


class ExampleBuilder:
    """Tokenizes rows a batch at a time, which lets the tokenizer use several cores. It adds to the rows' counts."""

    def __init__(self, rows: Rows, encoder: Encoder, tokenization: Tokenization) -> None:
        self.rows = rows
        self.counts = rows.counts
        self.encoder = encoder
        self.tokenization = tokenization
        self.witnesses = Witnesses(self.counts.witnesses)

    def _used_answers(self, parsed: ParsedRow, row: int) -> ParsedRow:
        if self.tokenization.answers == "best":
            if parsed.label is False:
                raise Dropped("undesirable")
            if len(parsed.answers) == 2:
                self.counts.add("rejected_unused", row)
            parsed = parsed._replace(answers=parsed.answers[:1], label=None)
        check_answers(parsed)
        return parsed

    def _render(self, parsed: ParsedRow, row: int) -> RenderedRow:
        if parsed.class_name:
            return self.encoder.text_to_classify(parsed)
        return self.encoder.render(self._used_answers(parsed, row))

    def _rendered(self) -> Iterator[list[_Waiting]]:
        batch: list[_Waiting] = []
        characters = 0
        for row, items in itertools.groupby(self.rows, key=lambda item: item.row):
            for index, (_, line, parsed) in enumerate(items):
                try:
                    rendered = self._render(parsed, row)
                except Dropped as reason:
                    self.counts.add(str(reason), row)
                except BadRow as error:
                    self.rows.reject(row, line, error)
                else:
                    batch.append(_Waiting(row, index, rendered))
                    characters += rendered.size
                if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
                    yield batch
                    batch = []
                    characters = 0
        yield batch

    def groups(self, rendered: RenderedRow, answers: list[Answer]) -> list[tuple[list[Answer], bool | None]]:
        """The answers and the label of each example that a row makes."""
        limits = self.tokenization.limits
        if self.tokenization.answers == "labelled" and len(answers) == 2 and answers[0] != answers[1]:
            return [(answers[:1], True), (answers[1:], False)]
        if rendered.parsed.is_document and len(answers[0][0].ids) > limits.document_length:
            rendered.remarks.add("document_split")
            return [([[piece]], None) for piece in limits.pieces(answers[0][0])]
        return [(answers, rendered.parsed.label)]

    def _fitted(self, rendered: RenderedRow, answers: list[Answer]) -> list[Example]:
        examples = []
        for group, label in self.groups(rendered, answers):
            examples.append(self.tokenization.limits.fit(group, label, self._control(label), rendered.cuts))
        return examples

    def _fitted_with_images(self, rendered: RenderedRow, answers: list[Answer]) -> list[Example]:
        assert self.encoder.images is not None
        images = NumberedImages(self.encoder.images.placeholder)
        numbered = []
        for turns, answer in zip(rendered.parsed.answers, answers, strict=True):
            in_order = self.encoder.chat.images_of(rendered.parsed, turns)
            numbered.append([images.numbered(sequence, in_order) for sequence in answer])
        examples = self._fitted(rendered, numbered)
        if "prompt_cut" in rendered.cuts:
            raise Dropped("image_cut")
        return list(map(images.restored, examples))

    def _examples(self, rendered: RenderedRow, answers: list[Answer]) -> list[Example]:
        fit = self._fitted_with_images if rendered.parsed.images else self._fitted
        examples = fit(rendered, answers)
        if rendered.parsed.prompt == []:
            greetings = self.encoder.chat.greetings(rendered.parsed.answers[0])
            examples = [replace(example, greetings=greetings) for example in examples] if greetings else examples
        if rendered.chats and ("turns_dropped" in rendered.cuts or "turns_dropped" in rendered.remarks):
            rendered.cuts["turns_dropped"] = self._tokens_of_dropped_turns(rendered.parsed, examples)
        return examples

    def _tokens_of_dropped_turns(self, parsed: ParsedRow, examples: list[Example]) -> int:
        kept: Counter[tuple[int, str]] = Counter()  # For each answer, the number of its turns that are learned.
        for index, example in enumerate(examples):
            for sequence in example.sequences:
                starts_a_turn = sequence.loss_mask[1:] & ~sequence.loss_mask[:-1]
                kept[index, sequence.side] += int(np.count_nonzero(starts_a_turn))
        answers = zip(parsed.answers, kept.values(), strict=True)
        return sum(self.encoder.chat.tokens_after(parsed, answer, count) for answer, count in answers)

    def _control(self, label: bool | None) -> list[int]:
        """The token that goes before an answer with this label, if the objective has such tokens."""
        if not self.tokenization.control_tokens or label is None:
            return []
        desirable, undesirable = self.tokenization.control_tokens
        return [self.encoder.tokenizer.convert_tokens_to_ids(desirable if label else undesirable)]

    def _length_needed(self, rendered: RenderedRow, answers: list[Answer]) -> int:
        """A --max_length that would keep the whole row."""
        parsed = rendered.parsed
        if rendered.chats and self.encoder.chat.longest:  # Its turns were tokenized only up to the limit.
            length = max(self.encoder.chat.length_needed(parsed, answer) for answer in parsed.answers)
        else:
            length = max(len(sequence.ids) for answer in answers for sequence in answer)
        return length + bool(self.tokenization.control_tokens)

    def _count_remarks(self, row: int, remarks: set[str], cuts: Counter[str], needed_length: int = 0) -> None:
        for remark in sorted(remarks.union(cuts)):
            self.counts.add(remark, row, cuts[remark], needed_length)

    def _count_unused_images(self, parsed: ParsedRow, examples: Iterable[Example] = ()) -> None:
        """With other content, such as a smaller picture, they might be used. So the cache must watch them too."""
        if not parsed.images:
            return
        used = {image.digest for example in examples for image in example.images}
        for image in parsed.images.values():
            if image.stored.digest not in used:
                self.counts.unused_images[image.stored.path] = image.stored.stamp

    def _witness(self, row: int, parsed: ParsedRow, prompt: Iterable[int], remarks: set[str]) -> None:
        if parsed.images:  # A template writes one token for an image, whatever the processor then makes of it.
            prompt = self._last_prompt(parsed._replace(images=unexpanded(parsed.images)))
        if has_headings(parsed.prompt):
            self.witnesses.see_instruction(row, parsed, prompt)
        elif isinstance(parsed.prompt, list) and self.tokenization.chat.sequences == "per_turn":
            self.witnesses.see_chat(row, parsed, prompt, remarks, self.encoder.chat)

    def _count_answers(self, row: int, rendered: RenderedRow, answers: list[Answer]) -> None:
        if OVER_MAX_LENGTH.isdisjoint(rendered.remarks.union(rendered.cuts)):
            self._count_remarks(row, rendered.remarks, rendered.cuts)
            last = answers[0][-1]
            last_start, _ = last.spans[-1]
            self._witness(row, rendered.parsed, itertools.islice(last.ids, last_start), rendered.remarks)
            return
        self._count_remarks(row, rendered.remarks, rendered.cuts, self._length_needed(rendered, answers))
        if has_headings(rendered.parsed.prompt):
            [sequence] = answers[0]
            self._witness(row, rendered.parsed, sequence.ids[: sequence.spans[0][0]], rendered.remarks)
        elif rendered.chats:  # The prompt of its last turn was never tokenized, so it is now.
            self._witness(row, rendered.parsed, self._last_prompt(rendered.parsed), rendered.remarks)

    def _last_prompt(self, parsed: ParsedRow) -> Iterator[int]:
        """This is a generator, so that the work is done only for a row that becomes a witness."""
        yield from self.encoder.prompt_ids(parsed._replace(prompt=self.encoder.chat.last_request(parsed)))

    def _prompts(self) -> Iterator[tuple[tuple[int, int], Example]]:
        for row, line, parsed in self.rows:
            cuts: Counter[str] = Counter()
            ids: list[int] = []
            try:
                ids, remarks = self.encoder.training_prompt(parsed, cuts)
                images = self.encoder.prompt_images(parsed, ids)
                if not cuts:
                    self._witness(row, parsed, ids, remarks)
                example = self.tokenization.limits.fit_prompt(ids, images, parsed.record, cuts)
            except Dropped as reason:
                self.counts.add(str(reason), row, needed_length=len(ids))
                self._count_unused_images(parsed)
            except BadRow as error:
                self.rows.reject(row, line, error)
            else:
                self.counts.examples += 1
                self._count_remarks(row, remarks, cuts)
                yield (row, 0), example

    def _prompt_batches(self) -> Iterator[pa.RecordBatch]:
        places: list[tuple[int, int]] = []
        examples: list[Example] = []
        size = 0
        for place, example in self._prompts():
            places.append(place)
            examples.append(example)
            size += example.prompt_length + len(example.record)
            if len(examples) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield store.to_batch(places, examples)
                places = []
                examples = []
                size = 0
        if examples:
            yield store.to_batch(places, examples)

    def _to_classify(self, rendered: RenderedRow, ids: list[int]) -> Example:
        limits = self.tokenization.limits
        if not ids:
            raise Dropped("empty_text")
        if len(ids) > limits.max_length:
            if limits.drops_long_rows:
                raise Dropped("long_row")
            rendered.cuts["text_cut"] += len(ids) - limits.max_length
        kept = self.encoder.text.truncated_as_called(ids, limits.max_length)
        sequence = TokenSequence(np.array(kept, np.int32), loss_mask=np.zeros(len(kept), bool))
        return Example((sequence,), len(kept), class_name=rendered.parsed.class_name)

    def _tokenized_texts(self, batch: list[_Waiting]) -> pa.RecordBatch | None:
        """`_tokenized` for texts to classify."""
        places: list[tuple[int, int]] = []
        examples: list[Example] = []
        encoded = self.encoder.text.as_called([waiting.rendered.texts[0] for waiting in batch])
        for (row, item, rendered), ids in zip(batch, encoded, strict=True):
            try:
                examples.append(self._to_classify(rendered, ids))
            except Dropped as reason:
                self.counts.add(str(reason), row, needed_length=len(ids))
                continue
            places.append((row, item))
            self._count_remarks(row, rendered.remarks, rendered.cuts, len(ids))
        self.counts.examples += len(examples)
        return store.to_batch(places, examples) if examples else None

    def _tokenized(self, batch: list[_Waiting]) -> pa.RecordBatch | None:
        """None if all of the batch's rows are dropped."""
        if self.counts.kind == "classification":
            return self._tokenized_texts(batch)
        places: list[tuple[int, int]] = []
        examples: list[Example] = []
        encoded = self.encoder.encode([waiting.rendered for waiting in batch])
        for (row, item, rendered), answers in zip(batch, encoded, strict=True):
            try:
                made = self._examples(rendered, answers)
            except Dropped as reason:
                needed_length = self._length_needed(rendered, answers) if str(reason) in OVER_MAX_LENGTH else 0
                self.counts.add(str(reason), row, needed_length=needed_length)
                self._count_unused_images(rendered.parsed)
                continue
            self._count_unused_images(rendered.parsed, made)
            places += [(row, item)] * len(made)
            examples += made
            self._count_answers(row, rendered, answers)
        self.counts.examples += len(examples)
        return store.to_batch(places, examples) if examples else None

    def batches(self) -> Iterator[pa.RecordBatch]:
        """All examples, in the rows' order and in the schema of a `Store`."""
        if self.rows.rules.only_prompts:
            return self._prompt_batches()
        return filter(None, map(self._tokenized, self._rendered()))
