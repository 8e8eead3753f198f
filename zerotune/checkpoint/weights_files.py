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
from zerotune.checkpoint.rounding import ExportDtypes
from zerotune.model.source.layout import SourceLayout

_CARRIED = "carried:"


class Unread(NamedTuple):
    """A tensor that is read when its file is written."""

    nbytes: int
    read: Callable[[], Tensor]


def _layers(names: Iterable[str]) -> Iterator[list[str]]:
    """A layer's tensors stay together, because converting back to the source's layout may join some of them."""
    for _, group in itertools.groupby(names, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        yield list(group)


def _files(tensors: Mapping[str, Unread], limit: int) -> Iterator[list[str]]:
    file: list[str] = []
    size = 0
    for names in _layers(tensors):
        needed = sum(tensors[name].nbytes for name in names)
        if file and size + needed > limit:
            yield file
            file, size = [], 0
        file, size = file + names, size + needed
    yield file


def write(
    target: Path,
    layout: SourceLayout,
    own: Mapping[str, Unread],
    carried: Mapping[str, Unread],
    dtypes: ExportDtypes,
    limit: int,
) -> None:
    """`own` has the model's tensors by its names for them. The source's tensors in `carried` take precedence."""
    # The two kinds of name may coincide, so a carried tensor gets a prefix while the files are planned.
    planned = {**own, **{_CARRIED + key: tensor for key, tensor in carried.items()}}
    groups = list(_files(planned, limit))
    files: dict[str, str] = {}
    total = 0
    for number, names in enumerate(groups, 1):
        weights: dict[str, Tensor] = {}
        for layer in _layers(name for name in names if name in own):
            restored = layout.restore({name: own[name].read() for name in layer})
            weights |= {key: dtypes.cast(key, tensor) for key, tensor in restored.items() if key not in carried}
        for key in (name.removeprefix(_CARRIED) for name in names if name not in own):
            weights[key] = dtypes.cast(key, carried[key].read()).clone(memory_format=torch.contiguous_format)
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
        save_file(weights, target / file, {"format": "pt"})
        files |= dict.fromkeys(weights, file)
        total += sum(tensor.nbytes for tensor in weights.values())
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        disk.write_json(target / "model.safetensors.index.json", index)
