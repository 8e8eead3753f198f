"""A stored run that a command continues or evaluates."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from zerotune import ownership
from zerotune.checkpoint.examples import ExampleList
from zerotune.checkpoint.paths import seen_from_here
from zerotune.checkpoint.stored import STATE, Checkpoint
from zerotune.formats import Lineage
from zerotune.settings import Settings


@dataclass(frozen=True)
class Past:
    """What the run has settled: its options, its models' commits and its tokens."""

    folder: Path
    record: Lineage
    checkpoint: Checkpoint | None = None
    """The record is this checkpoint's state. Without one, it is the folder's run.json."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Past":
        """The run as it was at this checkpoint."""
        folder = checkpoint.path.parent
        return cls(folder, seen_from_here(checkpoint.state(), folder), checkpoint)

    @classmethod
    def without_checkpoint(cls, folder: Path, record: Lineage) -> "Past":
        """The run as its run.json describes it."""
        return cls(folder, seen_from_here(record, folder))

    @cached_property
    def settings(self) -> Settings:
        return Settings.recorded(self.record)

    @cached_property
    def examples(self) -> ExampleList | None:
        return ExampleList.read(self.checkpoint) if self.checkpoint else None

    @property
    def file(self) -> Path:
        """The file that holds the record."""
        return self.checkpoint.path / STATE if self.checkpoint else self.folder / ownership.RUN
