"""The token cache. A file is tokenized once, and kept under a key of everything that went into the result."""

import contextlib
import functools
import gc
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock
from pydantic import TypeAdapter

from zerotune import console, disk
from zerotune.data import store
from zerotune.data.chat.encoder import ChatRules
from zerotune.data.counts import Counts
from zerotune.data.encode import Answer, Encoder, RenderedRow
from zerotune.data.example import Example
from zerotune.data.fit import Limits, check_answers
from zerotune.data.read.parts import SourcePart
from zerotune.data.rows import RowRules, Rows
from zerotune.errors import UserError, WriteFailed
from zerotune.formats import Json
from zerotune.preprocess.fields import BadRow, Dropped
from zerotune.preprocess.shapes import ParsedRow

_BATCH_ROWS, _BATCH_CHARACTERS = 1024, 1 << 20
_COUNTS = TypeAdapter(Counts)


@dataclass(frozen=True)
class Tokenization:
    """How parsed rows become examples. It is part of the cache's key."""

    tokenizer: str
    limits: Limits
    answers: str
    control_tokens: tuple[str, ...]
    """`DataNeeds` describes this field and the one before."""
    chat: ChatRules


@functools.cache
def _own_source() -> str:
    """The cache needs no version number: any change to the code that fills it changes the key."""
    packages = ("zerotune.preprocess", "zerotune.data", "zerotune.data.chat", "zerotune.data.read")
    files = [file for package in packages for file in resources.files(package).iterdir()]
    sources = [file.read_bytes() for file in sorted(files, key=str) if file.name.endswith(".py")]
    return xxhash.xxh3_64_hexdigest(b"".join(sources))


class _Builder:
    def __init__(self, rows: Rows, encoder: Encoder, tokenization: Tokenization) -> None:
        self.rows, self.counts, self.encoder, self.tokenization = rows, rows.counts, encoder, tokenization

    def _used_answers(self, parsed: ParsedRow, row: int) -> ParsedRow:
        if self.tokenization.answers == "best":
            if parsed.label is False:
                raise Dropped("undesirable")
            if len(parsed.answers) == 2:
                self.counts.add("rejected_unused", row)
            parsed = parsed._replace(answers=parsed.answers[:1], label=None)
        check_answers(parsed)
        return parsed

    def _rendered(self) -> Iterator[list[tuple[int, int, RenderedRow]]]:
        batch, characters, item, last_row = [], 0, 0, -1
        for row, line, parsed in self.rows:
            item, last_row = item + 1 if row == last_row else 0, row
            try:
                rendered = self.encoder.render(self._used_answers(parsed, row))
            except Dropped as reason:
                self.counts.add(str(reason), row)
            except BadRow as error:
                self.rows.reject(row, line, error)
            else:
                batch.append((row, item, rendered))
                characters += rendered.size
            if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _examples(self, rendered: RenderedRow, answers: list[Answer]) -> list[Example]:
        parsed, limits = rendered.parsed, self.tokenization.limits
        groups = [(answers, parsed.label)]
        if self.tokenization.answers == "labelled" and len(answers) == 2 and answers[0] != answers[1]:
            groups = [(answers[:1], True), (answers[1:], False)]
        elif parsed.is_document and len(answers[0][0].ids) > limits.max_length and self.rows.rules.data_version > 1:
            groups = [([[piece]], None) for piece in limits.pieces(answers[0][0])]
            rendered.remarks.add("document_split")
        examples = [limits.fit(group, label, self._control(label), rendered.cuts) for group, label in groups]
        if rendered.chats and ("turns_dropped" in rendered.cuts or "turns_dropped" in rendered.remarks):
            rendered.cuts["turns_dropped"] = self._tokens_of_dropped_turns(parsed, examples)
        return examples

    def _tokens_of_dropped_turns(self, parsed: ParsedRow, examples: list[Example]) -> int:
        kept: Counter[tuple[int, str]] = Counter()  # For each answer, the number of its turns that are learned.
        for index, example in enumerate(examples):
            for one in example.sequences:
                kept[index, one.side] += int(np.count_nonzero(one.loss_mask[1:] & ~one.loss_mask[:-1]))
        answers = zip(parsed.answers, kept.values(), strict=True)
        return sum(self.encoder.chat.tokens_after(parsed, answer, count) for answer, count in answers)

    def _control(self, label: bool | None) -> list[int]:
        tokens = self.tokenization.control_tokens
        return [self.encoder.tokenizer.convert_tokens_to_ids(tokens[not label])] if tokens and label is not None else []

    def _prompts(self) -> Iterator[tuple[tuple[int, int], Example]]:
        for row, line, parsed in self.rows:
            cuts: Counter[str] = Counter()
            try:
                ids, remarks = self.encoder.training_prompt(parsed, cuts)
                yield (row, 0), self.tokenization.limits.fit_prompt(ids, parsed.record, cuts)
            except Dropped as reason:
                self.counts.add(str(reason), row)
            except BadRow as error:
                self.rows.reject(row, line, error)
            else:
                self.counts.examples += 1
                for remark in sorted(remarks.union(cuts)):
                    self.counts.add(remark, row, cuts.get(remark, 0))

    def prompt_batches(self) -> Iterator[pa.RecordBatch]:
        prompts = self._prompts()
        while batch := list(itertools.islice(prompts, _BATCH_ROWS)):
            yield store.to_batch(*zip(*batch, strict=True))

    def batches(self) -> Iterator[pa.RecordBatch]:
        for batch in self._rendered():
            places: list[tuple[int, int]] = []
            examples: list[Example] = []
            encoded = self.encoder.encode([rendered for _, _, rendered in batch])
            for (row, item, rendered), answers in zip(batch, encoded, strict=True):
                try:
                    made = self._examples(rendered, answers)
                except Dropped as reason:
                    self.counts.add(str(reason), row)
                    continue
                places += [(row, item)] * len(made)
                examples += made
                for remark in sorted(rendered.remarks.union(rendered.cuts)):
                    self.counts.add(remark, row, rendered.cuts.get(remark, 0))
            self.counts.examples += len(examples)
            if examples:
                yield store.to_batch(places, examples)


def _checksums(path: Path) -> bytes:
    return f"{disk.checksum(path)} {disk.checksum(path.with_suffix('.json'))}".encode()


@contextlib.contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    """Every few batches, the garbage collector would walk all the libraries' objects, for a quarter of the time."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _build(path: Path, rows: Rows, encoder: Encoder, tokenization: Tokenization) -> None:
    with (
        _collecting_only_new_objects(),
        disk.replacing(path) as file,
        console.progress(f"Tokenizing {console.printable(rows.part.name)}", None, " rows") as bar,
        pa.ipc.new_file(file, store.SCHEMA) as writer,
    ):
        builder = _Builder(rows, encoder, tokenization)
        for batch in builder.prompt_batches() if rows.rules.only_prompts else builder.batches():
            writer.write_batch(batch)
            bar.update(rows.counts.rows - bar.n)
    disk.write_bytes(path.with_suffix(".json"), _COUNTS.dump_json(rows.counts))
    disk.write_bytes(path.with_suffix(".xxh3"), _checksums(path))


def _is_intact(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.with_suffix(".xxh3").read_bytes() == _checksums(path)
    return False


def tokenized(
    part: SourcePart, rules: RowRules, limit: int | None, encoder: Encoder, tokenization: Tokenization, folder: Path
) -> tuple[store.Store, Counts]:
    """The part's examples and counts, from the cache in `folder`. That must be writable only if they are missing."""
    reading: Json = vars(rules) | {"plugin": rules.plugin and rules.plugin.digest}
    key = json.dumps([_own_source(), part.digest(), reading, limit, asdict(tokenization)], sort_keys=True, default=str)
    path = folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.arrow"
    try:
        if not _is_intact(path):
            folder.mkdir(parents=True, exist_ok=True)
            # The first rank on a node to get here does the work. The others wait on a lock, which has no time-out.
            with FileLock(path.with_suffix(".lock")):
                if not _is_intact(path):
                    if path.with_suffix(".xxh3").exists():
                        console.notice(f"the token cache of {part.name} is damaged, and is built again")
                    _build(path, Rows(part, rules, limit), encoder, tokenization)
    except (OSError, WriteFailed) as error:
        raise UserError(
            f"cannot write the token cache in {folder}: {error.__cause__ or error}. "
            "Set ZEROTUNE_CACHE to another folder."
        ) from None
    return store.Store(path, part.name), _COUNTS.validate_json(path.with_suffix(".json").read_bytes())
