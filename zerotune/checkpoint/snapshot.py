"""Bring a rank's state to the host: as a whole snapshot, so that training can continue, or one block at a time."""

import itertools
import math
import mmap
import socket
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from zerotune import console
from zerotune.checkpoint.shards import PIECE_BYTES
from zerotune.distributed import host_memory
from zerotune.distributed.device import local_ranks
from zerotune.distributed.ranks import Ranks
from zerotune.errors import is_out_of_memory

_SHARE_OF_AVAILABLE = 0.7
"""The most that a node's snapshots may take of its available memory. The rest is for growth and the page cache."""


def _block(length: int, device: torch.device) -> Tensor:
    """Host memory that starts on a page, as direct I/O needs. Pinning it makes a copy from a GPU much faster."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # A new thread's current device is the first, where it would open a context.
            return torch.empty(length, dtype=torch.uint8, pin_memory=True)
    memory = torch.empty(length + mmap.PAGESIZE, dtype=torch.uint8)
    to_next_page = -memory.data_ptr() % mmap.PAGESIZE
    return memory[to_next_page : to_next_page + length]


def _fill(blocks: Iterator[Tensor], pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    """Copy the byte tensors end to end, and yield each block's filled part. A copy from a GPU may be under way."""
    block = next(blocks)
    used = 0
    for piece in pieces:
        while len(piece):
            if used == len(block):
                yield block
                block = next(blocks)
                used = 0
            count = min(len(piece), len(block) - used)
            block[used : used + count].copy_(piece[:count], non_blocking=True)
            piece = piece[count:]
            used += count
    yield block[:used]


def _wait_for_copies(device: torch.device) -> None:
    if device.type == "cuda":  # Only this thread's stream: the main thread's may be stuck in a collective.
        torch.cuda.current_stream(device).synchronize()


class Streamer:
    """One block of host memory. It is allocated ahead, because pinning would wait for a stuck collective."""

    def __init__(self, device: torch.device, block_bytes: int = PIECE_BYTES) -> None:
        self.device = device
        self.block = _block(block_bytes, device)

    def __call__(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """The same bytes through the block, each part valid until the next is asked for."""
        for part in _fill(itertools.repeat(self.block), pieces):
            _wait_for_copies(self.device)
            yield part


class Snapshot:
    """A copy of a rank's state in host memory. The memory is reused from one save to the next."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.blocks: list[Tensor] = []
        self.is_refused = False

    def _allocate(self, size: int) -> bool:
        try:
            # PyTorch rounds a pinned allocation up to a power of two, so large ones would waste memory.
            while size > 0:
                self.blocks.append(_block(min(PIECE_BYTES, size), self.device))
                size -= len(self.blocks[-1])
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        return size <= 0

    def prepare(self, size: int) -> None:
        """Allocate and touch the memory ahead of the first save, which would otherwise spend most of its stall on that.

        The ranks need not agree here, because `reserve` has the last word.
        """
        fits = size * local_ranks() <= _SHARE_OF_AVAILABLE * host_memory.available_bytes()
        if fits and self._allocate(size):
            for block in self.blocks:
                block[:: mmap.PAGESIZE] = 0  # The system provides a page only when it is first written to.

    def reserve(self, size: int, ranks: Ranks) -> bool:
        """Whether every rank has memory for its `size` bytes. All ranks call this, and a refusal is for good."""
        if self.is_refused:
            return False
        missing = max(0, size - sum(map(len, self.blocks)))
        node = socket.gethostname()
        # This is read before the gather, and so before any rank of the node has allocated its part.
        available = host_memory.available_bytes() if missing else math.inf
        # The ranks of a node share its memory, so their needs add up.
        needed = 0
        for rank_node, rank_missing in ranks.gather((node, missing)):
            if rank_node == node:
                needed += rank_missing
        has_failed = needed > _SHARE_OF_AVAILABLE * available or not self._allocate(missing)
        # If any rank has no room then all stream, so that they go on making the same collectives.
        if ranks.first_of(has_failed):
            self.blocks = []
            self.is_refused = True
            console.notice(
                f"host memory has no room for a snapshot of {console.size(size)} per rank, so training waits while "
                "each checkpoint is streamed to disk"
            )
        return not self.is_refused

    def take(self, pieces: Iterable[Tensor]) -> list[Tensor]:
        """Copy the byte tensors into the reserved blocks."""
        filled = list(_fill(iter(self.blocks), pieces))
        _wait_for_copies(self.device)
        return filled
