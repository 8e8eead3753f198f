"""Write a model's weights as safetensors files, holding one file's tensors at a time."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from zerotune import disk
from zerotune.model.layout import SourceLayout


class Unread(NamedTuple):
    """A tensor that is read when its file is written."""

    nbytes: int
    read: Callable[[], Tensor]


def _files(tensors: Mapping[str, Unread], limit: int) -> Iterator[list[str]]:
    """A layer's tensors stay together, because converting back to the source's layout may join some of them."""
    file: list[str] = []
    size = 0
    for _, group in itertools.groupby(tensors, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        names = list(group)
        needed = sum(tensors[name].nbytes for name in names)
        if file and size + needed > limit:
            yield file
            file, size = [], 0
        file, size = file + names, size + needed
    yield file


def write(
    target: Path, layout: SourceLayout, own: Mapping[str, Unread], carried: Mapping[str, Unread], limit: int
) -> None:
    """`own` has the model's tensors by its names for them, and `carried` those that only the source has."""
    groups = list(_files({**own, **carried}, limit))
    files: dict[str, str] = {}
    total = 0
    for number, names in enumerate(groups, 1):
        weights = layout.restore({name: own[name].read() for name in names if name in own})
        weights |= {name: carried[name].read().clone() for name in names if name in carried}
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
        save_file(weights, target / file, {"format": "pt"})
        files |= dict.fromkeys(weights, file)
        total += sum(tensor.nbytes for tensor in weights.values())
    if len(groups) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        disk.write_json(target / "model.safetensors.index.json", index)
