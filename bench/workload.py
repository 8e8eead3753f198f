"""The rows that every contender trains on: tokenized once, and in one order."""

import json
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

    @property
    def has_pairs(self) -> bool:
        return len(self.rows[0]) == 2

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
    from zerotune.data.sources import Source, open_source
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
    records = open_source(Source.parse(source))[0][0].records(settings.data.encoding, COLUMNS, print)
    found = {index: record.value for index, record in enumerate(records) if index in set(wanted)}
    destination.write_text("".join(json.dumps(found[index]) + "\n" for index in wanted))
