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
        self.folder = folder
        self.home = folder  # It is `folder` under a type that cannot be None.
        self.ranks = ranks
        # One rank lists the folder, so that all divide the same list among them to verify the checksums.
        found = ranks.on_first(self._file_names)
        assigned = found[ranks.index :: ranks.count]
        self.own_files = [name for name in assigned if self._is_intact(name)]
        self._share_files()

    def _file_names(self) -> list[str]:
        return sorted(path.name for path in self.home.glob("*") if _NAME.fullmatch(path.name))

    def _is_intact(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            if name.startswith(disk.checksum(self.home / name)):
                return True
        console.notice(f"{self.home / name} is damaged; what it held is computed again")
        return False

    def _share_files(self) -> None:
        # Any rank may train on any example, so each one indexes the files of all.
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
                    digests = file.get_tensor("digests")  # [examples]
                    edges = file.get_tensor("edges")  # [examples + 1]
                entries.append(np.stack([digests, np.full_like(digests, number), edges[:-1], edges[1:]], 1))
        index = np.concatenate(entries)
        # Sorted by digest, the index allows a binary search.
        self.index = index[np.argsort(index[:, 0])]
        self.digests = np.ascontiguousarray(self.index[:, 0])

    @override
    def __contains__(self, digest: int) -> bool:
        position = self.digests.searchsorted(np.uint64(digest))
        return bool(position < len(self.digests) and self.digests[position] == np.uint64(digest))

    @override
    def __getitem__(self, digest: int) -> np.ndarray:
        if digest not in self:
            raise KeyError(digest)
        position = self.digests.searchsorted(np.uint64(digest))
        _, number, start, end = self.index[position].tolist()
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
            arrays = list(self.unsaved.values())
            tensors = {
                "digests": np.fromiter(self.unsaved, np.uint64),
                "edges": np.cumsum([0, *map(len, arrays)], dtype=np.uint64),
                "values": np.concatenate(arrays),
            }
            content = safetensors.numpy.save(tensors)
            name = f"{xxhash.xxh3_128_hexdigest(content)}.safetensors"
            self.own_files.append(name)
            disk.write_bytes(self.home / name, content)
        self.unsaved.clear()

    @override
    def _finish(self) -> None:
        self._share_files()
