"""A copy of a rank's state in host memory, so that training can go on while the copy is written."""

import math
import socket
from collections.abc import Iterable

import torch
from torch import Tensor

from zerotune import console
from zerotune.checkpoint.shards import PIECE_BYTES
from zerotune.engine import host_memory, meters
from zerotune.engine.ranks import Ranks
from zerotune.errors import is_out_of_memory

_SHARE_OF_AVAILABLE = 0.7
"""The most that a node's snapshots may take of its available memory. The rest is for growth and the page cache."""


class Snapshot:
    """Keeps its memory between saves. On a GPU the memory is pinned, which makes the copy several times faster."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.blocks: list[Tensor] = []
        self.is_refused = False

    def _allocate(self, size: int) -> bool:
        try:
            while (
                size > 0
            ):  # PyTorch rounds a pinned allocation up to a power of two, so large ones would waste memory.
                length = min(PIECE_BYTES, size)
                self.blocks.append(torch.empty(length, dtype=torch.uint8, pin_memory=self.device.type == "cuda"))
                size -= length
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        return size <= 0

    def reserve(self, size: int, ranks: Ranks) -> bool:
        """Whether every rank has memory for its `size` bytes. All ranks call this, and a refusal is for good."""
        if self.is_refused:
            return False
        more, node = max(0, size - sum(map(len, self.blocks))), socket.gethostname()
        available = host_memory.available_bytes() if more else math.inf
        needed = sum(theirs for name, theirs in ranks.gather((node, more)) if name == node)
        if ranks.first_of(needed > _SHARE_OF_AVAILABLE * available or not self._allocate(more)):
            self.blocks, self.is_refused = [], True
            console.notice(
                f"host memory has no room for a snapshot of {console.size(size)} per rank, so training waits while "
                "each checkpoint is streamed to disk"
            )
        return not self.is_refused

    def take(self, pieces: Iterable[Tensor]) -> list[Tensor]:
        """Copy the byte tensors end to end into the reserved blocks, and return the filled part of each block."""
        blocks, filled, room = iter(self.blocks), [], torch.empty(0)
        for piece in pieces:
            while len(piece):
                if not len(room):
                    filled.append(room := next(blocks))
                count = min(len(piece), len(room))
                room[:count].copy_(piece[:count], non_blocking=True)
                piece, room = piece[count:], room[count:]
        meters.synchronize(self.device)
        return [*filled[:-1], filled[-1][: len(filled[-1]) - len(room)]]
