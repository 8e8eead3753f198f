"""The rows that every contender trains on: tokenized once, and in one order."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from zerotune.settings import Settings


@dataclass(frozen=True)
class Workload:
    model: str
    objective: str
    precision: str
    ranks: int
    batch_size: int
    warmup_steps: int
    steps: int
    checkpointing: bool
    lora_r: int
    random_init: bool
    max_length: int
    learning_rate: float
    rows: list[list[tuple[list[int], list[int]]]]
    """For each example, the `input_ids` and `labels` of each of its sequences."""
    has_pairs: bool

    def one_row_per_sequence(self, multiple: int) -> tuple[list[tuple[list[int], list[int]]], int]:
        """The rows for a trainer that takes each turn of a chat as a row, and their number per step.

        Rows without targets fill each step up to the same number, so that it has the same loss as zerotune's.
        """
        starts = range(0, len(self.rows), self.batch_size)
        steps = [[one for row in self.rows[start : start + self.batch_size] for one in row] for start in starts]
        if all(len(step) == self.batch_size for step in steps):
            return [one for step in steps for one in step], self.batch_size
        count = math.ceil(max(map(len, steps)) / multiple) * multiple
        filler = ([0, 0], [-100, -100])  # Rows of similar length run at the same time, so that no rank waits long.
        full = [sorted(step + [filler] * (count - len(step)), key=lambda one: -len(one[0])) for step in steps]
        return [one for step in full for one in step], count

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Workload":
        return cls(**json.loads(path.read_text()))


def choose_rows(source: str, settings: Settings, count: int, longest: int, destination: Path) -> None:
    """Write a seeded sample of a data set's rows, unchanged, without those that any contender would truncate.

    If there are too few, they repeat, as in further epochs.
    """
    from zerotune.data.corpus import load_corpus
    from zerotune.data.read.parts import ReadOptions
    from zerotune.data.read.sources import DataSource, open_source
    from zerotune.data.tokenizer import load_tokenizer
    from zerotune.preprocess import COLUMNS

    corpus = load_corpus(settings.data_spec, load_tokenizer(settings.model_spec))
    if len(corpus.pool.parts) > 1:
        raise SystemExit(f"{source} is several files. Name one of them.")

    keys = np.random.RandomState(0).permutation(corpus.train)
    keys = keys[corpus.pool.column("longest")[keys] < longest]
    if len(keys) < settings.general.batch_size:  # A row would share all its tokens with its own repeat.
        raise SystemExit(f"{source} has {len(keys)} rows under {longest} tokens, which is less than one step.")
    wanted = np.resize(corpus.pool.column("row")[keys], count).tolist()
    records = open_source(DataSource.parse(source))[0][0].records(
        ReadOptions(settings.data.encoding, False, COLUMNS, print)
    )
    found = {index: record.value for index, record in enumerate(records) if index in set(wanted)}
    destination.write_text("".join(json.dumps(found[index]) + "\n" for index in wanted))
