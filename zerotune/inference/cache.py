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
        self.folder = folder
        self.output = output
        self.values: Values = {}
        self.unsaved: Values = {}
        if folder:
            for path in sorted(folder.glob("*.npz")):
                try:
                    self._read(path)
                except Exception:  # One flipped bit can make zipfile or NumPy raise nearly anything.
                    console.notice(f"{path} is damaged; what it held is computed again")

    def _read(self, path: Path) -> None:
        with np.load(path) as part:
            if part.zip.testzip():  # NumPy alone stops reading before the CRC if the shape is what was hit.
                raise zipfile.BadZipFile
            if part["format_version"] == FORMAT_VERSION:
                digests = part["digests"].tolist()
                # Splitting at every end leaves one empty array over, which has no digest.
                arrays = np.split(part["values"], part["ends"])
                self.values.update(zip(digests, arrays, strict=False))

    def __contains__(self, digest: int) -> bool:
        return digest in self.values

    def __getitem__(self, digest: int) -> np.ndarray:
        return self.values[digest]

    def _compute(self, runner: Runner, examples: Sequence[Example], as_read: Sequence[Example]) -> None:
        results = zip(examples, runner.infer(as_read), strict=True)
        new = {example.digest: outputs[self.output] for example, outputs in results}
        self.values |= new
        if runner.ranks.is_first:  # Every rank has all the results, so one of them writes.
            self.unsaved |= new

    def _is_full(self) -> bool:
        return False

    def _finish(self) -> None:
        """Everything has been written."""

    def _write(self) -> None:
        if self.folder and self.unsaved:
            arrays = list(self.unsaved.values())
            digests = np.fromiter(self.unsaved, np.uint64)
            ends = np.cumsum([len(array) for array in arrays])
            with disk.replacing(self.folder / f"{xxhash.xxh3_64_hexdigest(digests.tobytes())}.npz") as file:
                np.savez(file, format_version=FORMAT_VERSION, digests=digests, ends=ends, values=np.concatenate(arrays))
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
        ranks = runner.ranks
        pass_name = _PASSES[self.output]
        missing = {}  # It has a position for each digest, so equal examples are computed once.
        for position, example in enumerate(examples()):
            digest = example.digest
            if digest not in self:
                missing[digest] = position
        if missing:
            console.say(f"{pass_name}: {console.counted(len(missing), 'example')}")
        positions = set(missing.values())
        remaining = (example for position, example in enumerate(examples()) if position in positions)
        saved_at = time.monotonic()
        with console.progress(pass_name, len(missing), " examples") as bar:
            for block in runner.blocks(len(missing)):
                chunk = list(itertools.islice(remaining, block.stop - block.start))
                self._compute(runner, chunk, list(map(retokenize, chunk)))
                bar.update(len(chunk))
                # A signal may reach only one rank, and all of them must stop after the same block.
                reason = ranks.first_of(stop.reason())
                # If one rank cannot write, all raise its error, so that none waits in the next collective.
                with ranks.together():
                    is_last = block.stop >= len(missing)
                    is_due = self._is_full() or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS
                    if reason or is_last or is_due:
                        self._write()
                        saved_at = time.monotonic()
                if reason:
                    raise stop.error(reason, f"in the {pass_name.lower()}", self.folder is not None)
        self._finish()
