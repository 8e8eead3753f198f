"""Scores of a model that does not change, computed once and kept: reference log-probs, and rewards."""

import time
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash

from zerotune import console, disk
from zerotune.data.example import Example
from zerotune.engine.runner import Runner
from zerotune.engine.stop import StopRequest

FORMAT_VERSION = 1
_SAVE_EVERY_SECONDS = 60

Values = dict[int, np.ndarray]


class ScoreCache:
    """Arrays by `Example.digest`. The folder's name is the model's fingerprint, so nothing stale is ever found."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.values: Values = {}
        for path in sorted(folder.glob("*.npz")) if folder else []:
            try:
                with np.load(path) as part:
                    if part.zip.testzip():  # NumPy alone stops reading before the CRC if the shape is what was hit.
                        raise zipfile.BadZipFile
                    if part["format_version"] == FORMAT_VERSION:
                        self.values |= zip(
                            part["digests"].tolist(), np.split(part["values"], part["ends"]), strict=False
                        )
            except Exception:  # One flipped bit can make zipfile or NumPy raise nearly anything.
                console.notice(f"{path} is damaged; what it held is computed again")

    def _write(self, new: Values) -> None:
        if self.folder and new:
            digests, ends = np.fromiter(new, np.uint64), np.cumsum([len(each) for each in new.values()])
            with disk.replacing(self.folder / f"{xxhash.xxh3_64_hexdigest(digests.tobytes())}.npz") as file:
                np.savez(
                    file,
                    format_version=FORMAT_VERSION,
                    digests=digests,
                    ends=ends,
                    values=np.concatenate(list(new.values())),
                )
        new.clear()

    def fill(
        self,
        runner: Runner,
        examples: Iterable[Example],
        stop: StopRequest,
        view: Callable[[Example], Example] | None = None,
    ) -> None:
        """Score the examples that are missing. `view` gives an example as this model's own tokenizer has it."""
        ranks, name = runner.ranks, runner.scorer.main_output
        missing = list(
            {digest: example for example in examples if (digest := example.digest) not in self.values}.values()
        )
        what = "Reward pass" if name == "rewards" else "Reference pass"
        if missing:
            console.say(f"{what}: {len(missing):,} examples")
        unsaved: Values = {}
        saved_at = time.monotonic()
        with console.progress(what, len(missing), " examples") as bar:
            for block in runner.blocks(len(missing)):
                measured = runner.measure([view(each) if view else each for each in missing[block]])
                new = {example.digest: each[name] for example, each in zip(missing[block], measured, strict=True)}
                self.values |= new
                unsaved |= new if ranks.is_first else {}
                bar.update(len(new))
                reason = ranks.first_of(stop.reason())
                with ranks.together():
                    if reason or block.stop >= len(missing) or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                        self._write(unsaved)
                        saved_at = time.monotonic()
                if reason:
                    raise stop.error(reason, f"in the {what.lower()}", self.folder is not None)
