"""The tensor files of a checkpoint. They hold ranges of flattened parameters, so any set of ranks can read them.

A rank's file has flat tensors named `BUFFER.KIND`, where a kind is `weight` or a key of the optimizer's state. Its
metadata says which range of which parameter lies where in each buffer.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from zerotune.distributed.optimizer_state import Flat
from zerotune.distributed.parameters import Fragment
from zerotune.errors import UserError
from zerotune.formats import Json

PIECE_BYTES = 32 << 20
_HEADER_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, as a little-endian integer of this size."""
_ALIGNMENT = 8
"""The size of the widest element."""
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


class Buffer(NamedTuple):
    """Flat tensors that share a layout, such as master weights and their two Adam moments."""

    fragments: list[Fragment]
    tensors: Mapping[str, Flat]
    """The tensors by their kind, such as `weight` or `exp_avg`."""


def _layout(buffers: Sequence[Buffer]) -> tuple[bytes, list[Flat]]:
    """The safetensors header, and the tensors in file order: widest elements first, which keeps all of them aligned."""
    named = []
    for index, buffer in enumerate(buffers):
        for kind, flat in buffer.tensors.items():
            named.append((f"{index}.{kind}", flat))
    named.sort(key=lambda item: -item[1].dtype.itemsize)
    fragments = [buffer.fragments for buffer in buffers]
    header: Json = {"__metadata__": {"fragments": json.dumps(fragments)}}
    start = 0
    for name, flat in named:
        end = start + len(flat) * flat.dtype.itemsize
        header[name] = {"dtype": _DTYPE_NAMES[flat.dtype], "shape": [len(flat)], "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _ALIGNMENT)  # The first tensor follows the header, and must be aligned too.
    length = len(text).to_bytes(_HEADER_LENGTH_BYTES, "little")
    return length + text, [flat for _, flat in named]


def file_size(buffers: Sequence[Buffer]) -> int:
    """The bytes in the file that `serialize` makes of these buffers."""
    header, tensors = _layout(buffers)
    return len(header) + sum(len(flat) * flat.dtype.itemsize for flat in tensors)


def serialize(buffers: Sequence[Buffer], piece_bytes: int = PIECE_BYTES) -> Iterator[Tensor]:
    """A rank's file as a series of byte tensors, which are views of the state on its own device.

    The safetensors library would copy all tensors to the host before it wrote the first.
    """
    header, tensors = _layout(buffers)
    yield torch.frombuffer(bytearray(header), dtype=torch.uint8)
    for flat in tensors:
        count = piece_bytes // flat.dtype.itemsize
        for start in range(0, len(flat), count):
            yield flat[start : start + count].detach().view(torch.uint8)


class Reader(contextlib.ExitStack):
    """Reads only the ranges that are asked for."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._where: dict[str, list[tuple[Fragment, safe_open, int]]] = defaultdict(list)
        for path in sorted(folder.glob("rank_*.safetensors")):
            file = self.enter_context(safe_open(path, "pt"))
            for index, fragments in enumerate(json.loads(file.metadata()["fragments"])):
                for fragment in map(Fragment._make, fragments):
                    self._where[fragment.name].append((fragment, file, index))

    def read_into(self, target: Tensor, name: str, kind: str, start: int = 0) -> None:
        """Fill a flat tensor with a parameter's elements from `start` on."""
        filled = 0
        for fragment, file, index in self._where[name]:
            # The overlap of the wanted range and the fragment is counted in elements of the flattened parameter.
            low = max(start, fragment.start)
            high = min(start + len(target), fragment.start + fragment.length)
            if low < high:
                buffer = file.get_slice(f"{index}.{kind}")
                shift = fragment.offset - fragment.start
                target[low - start : high - start] = buffer[low + shift : high + shift]
                filled += high - low
        if filled != len(target):
            raise UserError(f"{self.folder} does not hold all of {name}, so it is not a checkpoint of this model.")

    def whole(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """One parameter's weights, put together from the files of all ranks."""
        tensor = torch.empty(shape, dtype=dtype)
        self.read_into(tensor.view(-1), name, "weight")
        return tensor
