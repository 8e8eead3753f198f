"""Tokenize a part once: the result is kept under a key of everything that went into it."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from filelock import FileLock
from pydantic import TypeAdapter

from zerotune import console, disk
from zerotune.data import store
from zerotune.data.counts import Counts
from zerotune.data.encode import Draft, Encoded, Encoder
from zerotune.data.fit import Dropped, Limits, Tokens, check_answers
from zerotune.data.rows import RowRules, Rows
from zerotune.data.sources import Part
from zerotune.data.tokenizer import CONTROL_TOKENS
from zerotune.errors import UserError, WriteFailed
from zerotune.preprocess.fields import BadRow
from zerotune.preprocess.shapes import Sample

_BATCH_ROWS, _BATCH_CHARACTERS = 1024, 1 << 20
_COUNTS = TypeAdapter(Counts)


@dataclass(frozen=True)
class Recipe:
    """What is made of the samples."""

    tokenizer: str
    limits: Limits
    use: str
    """`whole`; `best` (the chosen or desirable answers); `split` (a pair as two labelled rows); or `control` (split,
    with conditional SFT's token)."""
    date: str | None = None
    """For a chat template that prints one."""


@functools.cache
def _own_source() -> str:
    """The cache needs no version number: any change to the code that fills it changes the key."""
    files = [
        file for package in ("zerotune.preprocess", "zerotune.data") for file in resources.files(package).iterdir()
    ]
    sources = [file.read_bytes() for file in sorted(files, key=str) if file.name.endswith(".py")]
    return xxhash.xxh3_64_hexdigest(b"".join(sources))


class _Builder:
    def __init__(self, rows: Rows, encoder: Encoder, recipe: Recipe) -> None:
        self.rows, self.counts, self.encoder, self.recipe = rows, rows.counts, encoder, recipe

    def _for_use(self, sample: Sample, row: int) -> Sample:
        if self.recipe.use == "best":
            if sample.label is False:
                raise Dropped("undesirable")
            if len(sample.answers) == 2:
                self.counts.add("rejected_unused", row)
            sample = sample._replace(answers=sample.answers[:1], label=None)
        check_answers(sample)
        return sample

    def _drafts(self) -> Iterator[list[tuple[int, Draft]]]:
        batch, characters = [], 0
        for row, line, sample in self.rows:
            try:
                draft = self.encoder.draft(self._for_use(sample, row))
            except Dropped as reason:
                self.counts.add(str(reason), row)
            except BadRow as error:
                self.rows.reject(row, line, error)
            else:
                batch.append((row, draft))
                characters += sum(map(len, draft.texts))
            if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _examples(self, draft: Draft, sides: list[Encoded]) -> list[Tokens]:
        groups = [(sides, draft.sample.label)]
        if self.recipe.use in ("split", "control") and len(sides) == 2 and sides[0] != sides[1]:
            groups = [(sides[:1], True), (sides[1:], False)]
        examples = []
        for group, label in groups:
            controlled = self.recipe.use == "control" and label is not None
            control = self.encoder.tokenizer.convert_tokens_to_ids(CONTROL_TOKENS[bool(label)]) if controlled else None
            examples.append(self.recipe.limits.fit(group, label, control, draft.remarks))
        return examples

    def batches(self) -> Iterator[pa.RecordBatch]:
        for batch in self._drafts():
            rows: list[int] = []
            examples: list[Tokens] = []
            for (row, draft), sides in zip(batch, self.encoder.encode([draft for _, draft in batch]), strict=True):
                try:
                    made = self._examples(draft, sides)
                except Dropped as reason:
                    self.counts.add(str(reason), row)
                    continue
                rows += [row] * len(made)
                examples += made
                for remark in sorted(draft.remarks):
                    self.counts.add(remark, row)
            self.counts.examples += len(examples)
            yield store.to_batch(rows, examples)


def _checksums(path: Path) -> bytes:
    return f"{disk.checksum(path)} {disk.checksum(path.with_suffix('.json'))}".encode()


def _build(path: Path, rows: Rows, encoder: Encoder, recipe: Recipe) -> None:
    with (
        disk.replacing(path) as file,
        console.progress(f"Tokenizing {console.printable(rows.part.name)}", None, " rows") as bar,
        pa.ipc.new_file(file, store.SCHEMA) as writer,
    ):
        for batch in _Builder(rows, encoder, recipe).batches():
            writer.write_batch(batch)
            bar.update(rows.counts.rows - bar.n)
    disk.write_bytes(path.with_suffix(".json"), _COUNTS.dump_json(rows.counts))
    disk.write_bytes(path.with_suffix(".xxh3"), _checksums(path))


def _is_intact(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.with_suffix(".xxh3").read_bytes() == _checksums(path)
    return False


def tokenized(
    part: Part, rules: RowRules, limit: int | None, encoder: Encoder, recipe: Recipe, folder: Path
) -> tuple[store.Store, Counts]:
    """From the cache in `folder`, which needs to be writable only if the part is missing from it or damaged."""
    reading: dict[str, Any] = vars(rules) | {"plugin": rules.plugin and rules.plugin.digest}
    key = json.dumps([_own_source(), part.digest(), reading, limit, asdict(recipe)], sort_keys=True)
    path = folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.arrow"
    try:
        if not _is_intact(path):
            folder.mkdir(parents=True, exist_ok=True)
            # The first rank on a node to get here does the work. The others wait on a lock, which has no time-out.
            with FileLock(path.with_suffix(".lock")):
                if not _is_intact(path):
                    if path.with_suffix(".xxh3").exists():
                        console.notice(f"the token cache of {part.name} is damaged, and is built again")
                    _build(path, Rows(part, rules, limit), encoder, recipe)
    except (OSError, WriteFailed) as error:
        raise UserError(
            f"cannot write the token cache in {folder}: {error.__cause__ or error}. "
            "Set ZEROTUNE_CACHE to another folder."
        ) from None
    return store.Store(path, part.name), _COUNTS.validate_json(path.with_suffix(".json").read_bytes())
