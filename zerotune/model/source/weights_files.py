"""Write a model's weights as safetensors files, holding one file's tensors at a time."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from zerotune import disk
from zerotune.model.source.layout import SourceLayout

_CARRIED = "carried:"


class Unread(NamedTuple):
    """A tensor that is read when its file is written."""

    nbytes: int
    read: Callable[[], Tensor]


def _layer_of(name: str) -> str:
    """The name up to its first number, such as model.layers.3 for model.layers.3.mlp.up_proj.weight."""
    return re.sub(r"(\.\d+)\..*", r"\1", name)


def _layers(names: Iterable[str]) -> Iterator[list[str]]:
    """A layer's tensors stay together, because converting back to the source's layout may join some of them."""
    for _, group in itertools.groupby(names, _layer_of):
        yield list(group)


def _files(tensors: Mapping[str, Unread], limit: int) -> Iterator[list[str]]:
    """The names in each file. A file exceeds `limit` bytes only if a single layer does."""
    file: list[str] = []
    size = 0
    for names in _layers(tensors):
        needed = sum(tensors[name].nbytes for name in names)
        if file and size + needed > limit:
            yield file
            file = []
            size = 0
        file.extend(names)
        size += needed
    yield file


def write(
    target: Path,
    layout: SourceLayout,
    model_tensors: Mapping[str, Unread],
    carried: Mapping[str, Unread],
    cast: Callable[[str, Tensor], Tensor],
    limit: int,
) -> None:
    """`model_tensors` go by the model's names for them. The source's tensors in `carried` take precedence.

    The model's tensors are read once each, in their order. `cast` is given each tensor with its name in the file.
    """
    # The two kinds of name may coincide, so a carried tensor gets a prefix while the files are planned.
    planned = dict(model_tensors)
    for key, unread in carried.items():
        planned[_CARRIED + key] = unread
    groups = list(_files(planned, limit))
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, names in enumerate(groups, 1):
        weights: dict[str, Tensor] = {}
        model_names = [name for name in names if name in model_tensors]
        carried_keys = [name.removeprefix(_CARRIED) for name in names if name not in model_tensors]
        for layer in _layers(model_names):
            restored = layout.restore({name: model_tensors[name].read() for name in layer})
            weights |= {key: cast(key, tensor) for key, tensor in restored.items() if key not in carried}
        for key in carried_keys:
            # safetensors refuses a tensor that is not contiguous, or that shares its memory with another.
            weights[key] = cast(key, carried[key].read()).clone(memory_format=torch.contiguous_format)
        file = "model.safetensors"
        if len(groups) > 1:
            file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        save_file(weights, target / file, {"format": "pt"})
        weight_map |= dict.fromkeys(weights, file)
        total_bytes += sum(tensor.nbytes for tensor in weights.values())
    if len(groups) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        disk.write_json(target / "model.safetensors.index.json", index)
