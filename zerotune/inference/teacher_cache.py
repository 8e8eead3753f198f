"""A teacher's top-k probabilities, in files that are mapped only while an example is read from them."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash
from typing_extensions import override

from zerotune import console, disk
from zerotune.data.example import Example
from zerotune.distributed.ranks import Ranks
from zerotune.engine.runner import Runner
from zerotune.errors import UserError
from zerotune.inference.cache import OutputCache

_FILE_BYTES = 32 << 20
_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")


class TeacherCache(OutputCache):
    """Each rank writes what it has computed, and a file's name is its checksum. Only an index stays in memory."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        super().__init__(None, "top_k")
        self.folder, self.home, self.ranks = folder, folder, ranks
        found = ranks.on_first(lambda: sorted(path.name for path in folder.glob("*") if _NAME.fullmatch(path.name)))
        self.own_files = list(filter(self._is_intact, found[ranks.index :: ranks.count]))
        self._share_files()

    def _is_intact(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            if name.startswith(disk.checksum(self.home / name)):
                return True
        console.notice(f"{self.home / name} is damaged; what it held is computed again")
        return False

    def _share_files(self) -> None:
        self.files = sum(self.ranks.gather(self.own_files), [])
        entries = [np.empty((0, 4), np.uint64)]  # Each has a digest, a file's number, and the first and the last row.
        with self.ranks.together():
            for number, name in enumerate(self.files):
                if not (self.home / name).exists():
                    raise UserError(
                        f"the ranks see different files in {self.home}: "
                        "--output_dir must be on storage that all nodes share."
                    )
                with safetensors.safe_open(self.home / name, "numpy") as file:
                    digests, edges = file.get_tensor("digests"), file.get_tensor("edges")
                entries.append(np.stack([digests, np.full_like(digests, number), edges[:-1], edges[1:]], 1))
        index = np.concatenate(entries)
        self.index = index[np.argsort(index[:, 0])]
        self.digests = np.ascontiguousarray(self.index[:, 0])

    @override
    def __contains__(self, digest: int) -> bool:
        at = self.digests.searchsorted(np.uint64(digest))
        return bool(at < len(self.digests) and self.digests[at] == np.uint64(digest))

    @override
    def __getitem__(self, digest: int) -> np.ndarray:
        if digest not in self:
            raise KeyError(digest)
        _, number, start, end = self.index[self.digests.searchsorted(np.uint64(digest))].tolist()
        with safetensors.safe_open(self.home / self.files[number], "numpy") as file:
            return np.array(file.get_slice("values")[start:end])

    @override
    def _compute(self, runner: Runner, examples: Sequence[Example], as_read: Sequence[Example]) -> None:
        for index, outputs in runner.infer_own(as_read).items():
            self.unsaved[examples[index].digest] = outputs[self.output]

    @override
    def _is_full(self) -> bool:
        return sum(values.nbytes for values in self.unsaved.values()) > _FILE_BYTES

    @override
    def _write(self) -> None:
        if self.unsaved:
            edges = np.cumsum([0, *map(len, self.unsaved.values())], dtype=np.uint64)
            tensors = {"digests": np.fromiter(self.unsaved, np.uint64), "edges": edges}
            content = safetensors.numpy.save(tensors | {"values": np.concatenate(list(self.unsaved.values()))})
            self.own_files.append(f"{xxhash.xxh3_128_hexdigest(content)}.safetensors")
            disk.write_bytes(self.home / self.own_files[-1], content)
        self.unsaved.clear()

    @override
    def _finish(self) -> None:
        self._share_files()
