"""The tensor files of a checkpoint. They hold ranges of flattened parameters, so any set of ranks can read them.

A rank's file has flat tensors named `BUFFER.KIND`, where a kind is `weight` or a key of the optimizer's state. Its
metadata says which range of which parameter lies where in each buffer.
"""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from zerotune.errors import UserError


class Fragment(NamedTuple):
    name: str
    start: int
    """In the flattened parameter."""
    length: int
    offset: int
    """In the buffer."""


class Buffer(NamedTuple):
    fragments: list[Fragment]
    tensors: Mapping[str, Tensor]
    """By kind, all with the same layout."""


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    save_file(tensors, path, metadata)
    path.chmod(os.stat(path.parent).st_mode & 0o666)  # safetensors makes files that only their owner can read


def write(path: Path, buffers: Sequence[Buffer]) -> None:
    tensors = {
        f"{index}.{kind}": each.detach()
        for index, buffer in enumerate(buffers)
        for kind, each in buffer.tensors.items()
    }
    save_tensors(tensors, path, {"fragments": json.dumps([buffer.fragments for buffer in buffers])})


class Reader(contextlib.ExitStack):
    """Reads only the ranges that are asked for."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._where: dict[str, list[tuple[Fragment, Any, int]]] = defaultdict(list)
        for path in sorted(folder.glob("rank_*.safetensors")):
            file = self.enter_context(safe_open(path, "pt"))
            for index, fragments in enumerate(json.loads(file.metadata()["fragments"])):
                for fragment in map(Fragment._make, fragments):
                    self._where[fragment.name].append((fragment, file, index))

    def read_into(self, target: Tensor, name: str, kind: str, start: int = 0) -> None:
        """Fill a flat tensor with a parameter's elements from `start` on."""
        filled = 0
        for fragment, file, index in self._where[name]:
            low, high = max(start, fragment.start), min(start + len(target), fragment.start + fragment.length)
            if low < high:
                at = fragment.offset - fragment.start
                target[low - start : high - start] = file.get_slice(f"{index}.{kind}")[at + low : at + high]
                filled += high - low
        if filled != len(target):
            raise UserError(f"{self.folder} does not hold all of {name}, so it is not a checkpoint of this model.")

    def whole(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        self.read_into(tensor.view(-1), name, "weight")
        return tensor
