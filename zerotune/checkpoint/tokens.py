"""The files in tokens/. They hold a run's examples, so that no later change to the tokenization can reach the run."""

import contextlib
import json
import re
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.numpy
import xxhash
from pydantic import TypeAdapter

from zerotune import disk, ownership
from zerotune.data.corpus import Corpus
from zerotune.data.counts import Counts
from zerotune.data.pipeline import Pipeline
from zerotune.data.pool import TokenizedPart
from zerotune.data.read.sources import DataSource
from zerotune.data.selection import Selection, TokenizedSource
from zerotune.data.store import Store
from zerotune.formats import StoredCorpus, StoredPart, StoredSelection

FORMAT_VERSION = 1
TRAINING = "dataset_name"
EVALUATION = "eval_dataset"
_INDEX = "corpus.json"
_KEYS = "keys.safetensors"
_COUNTS = TypeAdapter(Counts)


def _name_of(index: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(index)


def preprocessor_of(pipeline: Pipeline, source: DataSource) -> str:
    """What identifies the function that converts this source's rows, wherever its file lies."""
    rules = pipeline.row_rules(source)
    converter = rules.plugin.whole_digest if rules.plugin else rules.preprocessor
    return converter + rules.offered_tools


@dataclass(frozen=True)
class StoredTokens:
    """One folder in tokens/. A run has a second one only while a checkpoint needs the data as it was before."""

    path: Path
    index: StoredCorpus

    @classmethod
    def open(cls, run: Path, name: str) -> "StoredTokens | None":
        """None if it is missing or its index is damaged. The other files are not read."""
        path = run / ownership.TOKENS / name
        with contextlib.suppress(OSError):
            index = (path / _INDEX).read_bytes()
            if _name_of(index) == name:
                return cls(path, json.loads(index))
        return None

    def is_intact(self) -> bool:
        """Whether every file has its recorded checksum."""
        with contextlib.suppress(OSError):
            return all(ownership.file_entry(self.path / name) == entry for name, entry in self.index["files"].items())
        return False

    def part(self, stored: StoredPart, name: str) -> TokenizedPart:
        """Open one of its parts, which messages are to call `name`."""
        return TokenizedPart(
            Store(self.path / stored["file"], name), _COUNTS.validate_python(stored["counts"]), stored["digest"]
        )

    def selection(self, option: str, sources: list[TokenizedSource]) -> Selection:
        """The examples that `TRAINING` or `EVALUATION` gave, from its opened sources."""
        keys = safetensors.numpy.load_file(self.path / _KEYS)
        eval_sources = self.index["selections"][option]["eval_sources"]
        return Selection(sources, keys[f"{option}.train"], keys[f"{option}.eval"], eval_sources)

    def copy_to(self, run: Path) -> None:
        """Give another output folder these tokens too."""
        with disk.replacing_folder(run / ownership.TOKENS / self.path.name, _INDEX) as target:
            for name in (*self.index["files"], _INDEX):
                if (self.path / name).is_file():
                    disk.link_or_copy(self.path / name, target / name)

    def delete(self) -> None:
        """Delete it, apart from any file that the user has added or changed."""
        ownership.move_out_foreign(self.path, self.index["files"], [_INDEX])
        # It is renamed first, so that a kill never leaves half of it under its own name.
        shutil.rmtree(self.path.rename(disk.temporary_name(self.path)), ignore_errors=True)


def _described(selection: Selection, pipeline: Pipeline, files: dict[Path, str]) -> StoredSelection:
    """`files` collects the name that each file of tokens gets in the run."""

    def described(part: TokenizedPart) -> StoredPart:
        file = files.setdefault(part.store.path, f"part_{len(files)}.arrow")
        return {"name": part.store.name, "digest": part.digest, "file": file, "counts": asdict(part.counts)}

    stored: StoredSelection = {"sources": [], "eval_sources": selection.eval_sources}
    for source, used, own_split in selection.sources:
        stored["sources"].append(
            {
                "preprocessor": preprocessor_of(pipeline, source),
                "used": list(map(described, used)),
                "own_split": list(map(described, own_split)),
            }
        )
    return stored


def store(corpus: Corpus, run: Path) -> str:
    """Put the corpus into the run's tokens/, unless it is there already. Returns the name of its folder."""
    files: dict[Path, str] = {}
    selections = {}
    arrays = {}
    for option, selection in {TRAINING: corpus.training, EVALUATION: corpus.evaluation}.items():
        selections[option] = _described(selection, corpus.pipeline, files)
        arrays[f"{option}.train"] = selection.train
        arrays[f"{option}.eval"] = selection.eval
    keys = safetensors.numpy.save(arrays)
    listing = {name: ownership.file_entry(path) for path, name in files.items()}
    listing[_KEYS] = {"bytes": len(keys), "xxh3_128": xxhash.xxh3_128_hexdigest(keys)}
    content: StoredCorpus = {
        "format_version": FORMAT_VERSION,
        "tokenizer": corpus.pipeline.tokenization.tokenizer,
        "stop_tokens": list(corpus.stop_tokens),
        "selections": selections,
        "files": listing,
    }
    index = disk.as_json(content)
    name = _name_of(index)

    present = StoredTokens.open(run, name)
    if present and present.is_intact():
        return name
    home = run / ownership.TOKENS
    if not home.is_dir():
        ownership.move_aside(home)
    with disk.replacing_folder(home / name, _INDEX) as target:
        for path, file in files.items():
            disk.link_or_copy(path, target / file)
        (target / _KEYS).write_bytes(keys)
        (target / _INDEX).write_bytes(index)
        ownership.move_out_foreign(home / name, {}, [*listing, _INDEX])
    return name


def bytes_to_copy(corpus: Corpus, run: Path) -> int:
    """The size of the corpus's files that lie on another file system than the output folder, and cannot be linked."""
    existing = next(folder for folder in (run.absolute(), *run.absolute().parents) if folder.exists())
    files = {part.store.path: part.store.path.stat() for part in corpus.pool.parts}
    return sum(file.st_size for file in files.values() if file.st_dev != existing.stat().st_dev)


def prune(run: Path, needed: Collection[str | None]) -> None:
    """Delete the tokens that are not `needed`, and what a killed start has left behind."""
    home = run / ownership.TOKENS
    with disk.writing(home):
        for path in disk.contents(home):
            if re.fullmatch(r"\.[0-9a-f]{16}\.partial", path.name):
                shutil.rmtree(path, ignore_errors=True)
        for path in disk.contents(home):
            stored = StoredTokens.open(run, path.name)
            if stored and path.name not in needed and not path.is_symlink():
                stored.delete()
