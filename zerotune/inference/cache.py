"""The outputs of a frozen model, computed once and kept on disk: reference log-probs, or rewards."""

import itertools
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash

from zerotune import console, disk
from zerotune.data.example import Example
from zerotune.distributed.stop import StopRequest
from zerotune.engine.runner import Runner
from zerotune.model.outputs import Output

FORMAT_VERSION = 1
_SAVE_EVERY_SECONDS = 60

_PASSES = {"logps": "Reference pass", "rewards": "Reward pass", "top_k": "Teacher pass"}

Values = dict[int, np.ndarray]


class OutputCache:
    """Arrays by `Example.digest`. The folder's name is the model's fingerprint, so nothing stale is ever found."""

    def __init__(self, folder: Path | None, output: Output) -> None:
        self.folder, self.output = folder, output
        self.values: Values = {}
        self.unsaved: Values = {}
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

    def __contains__(self, digest: int) -> bool:
        return digest in self.values

    def __getitem__(self, digest: int) -> np.ndarray:
        return self.values[digest]

    def _compute(self, runner: Runner, examples: Sequence[Example], as_read: Sequence[Example]) -> None:
        results = zip(examples, runner.infer(as_read), strict=True)
        new = {example.digest: outputs[self.output] for example, outputs in results}
        self.values |= new
        self.unsaved |= new if runner.ranks.is_first else {}

    def _is_full(self) -> bool:
        return False

    def _finish(self) -> None:
        """Everything has been written."""

    def _write(self) -> None:
        if self.folder and (new := self.unsaved):
            digests, ends = np.fromiter(new, np.uint64), np.cumsum([len(array) for array in new.values()])
            with disk.replacing(self.folder / f"{xxhash.xxh3_64_hexdigest(digests.tobytes())}.npz") as file:
                np.savez(
                    file,
                    format_version=FORMAT_VERSION,
                    digests=digests,
                    ends=ends,
                    values=np.concatenate(list(new.values())),
                )
        self.unsaved.clear()

    def fill(
        self,
        runner: Runner,
        examples: Callable[[], Iterable[Example]],
        stop: StopRequest,
        retokenize: Callable[[Example], Example] = lambda example: example,
    ) -> None:
        """Run the model on the examples that are missing.

        They are read twice, so that they need not all be in memory.
        """
        ranks, what = runner.ranks, _PASSES[self.output]
        missing = {digest: at for at, example in enumerate(examples()) if (digest := example.digest) not in self}
        if missing:
            console.say(f"{what}: {len(missing):,} examples")
        positions = set(missing.values())
        remaining = (example for at, example in enumerate(examples()) if at in positions)
        saved_at = time.monotonic()
        with console.progress(what, len(missing), " examples") as bar:
            for block in runner.blocks(len(missing)):
                chunk = list(itertools.islice(remaining, block.stop - block.start))
                self._compute(runner, chunk, list(map(retokenize, chunk)))
                bar.update(len(chunk))
                reason = ranks.first_of(stop.reason())
                with ranks.together():
                    is_due = self._is_full() or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS
                    if reason or block.stop >= len(missing) or is_due:
                        self._write()
                        saved_at = time.monotonic()
                if reason:
                    raise stop.error(reason, f"in the {what.lower()}", self.folder is not None)
        self._finish()
