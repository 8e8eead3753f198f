"""The ranks of a run, and the few collectives that zerotune makes itself."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from zerotune.distributed import gloo
from zerotune.errors import ZerotuneError, first_line

T = TypeVar("T")

_LOST = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited", "Read error")


@dataclass(frozen=True)
class Ranks:
    """This rank among all ranks. Its methods are collectives, which all ranks must call in the same order."""

    index: int
    count: int
    device: torch.device
    group: dist.ProcessGroup | None
    """A Gloo group, so that a collective on Python objects does not wait for the GPU's queue. None with one rank."""

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_first_on_node(self) -> bool:
        return os.environ["LOCAL_RANK"] == "0"

    def own_share(self, count: int) -> range:
        """This rank's share of `range(count)`, with no collective. The first rank has an item even if there are few."""
        start = math.ceil(count * self.index / self.count)
        end = math.ceil(count * (self.index + 1) / self.count)
        return range(start, end)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_by_index(self, mine: dict[int, T]) -> list[T]:
        """Merge the ranks' shares of a list, each a dictionary by index, on every rank."""
        merged = {index: value for theirs in self.gather(mine) for index, value in theirs.items()}
        return [merged[index] for index in range(len(merged))]

    def barrier(self) -> None:
        """Wait until every rank has got here."""
        self.gather(None)

    def first_of(self, value: T) -> T | None:
        """The first truthy value among the ranks' values, on every rank."""
        return next(filter(None, self.gather(value)), None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises a ZerotuneError on one rank, all ranks raise it. The block must hold no collective."""
        failure = None
        try:
            yield
        except ZerotuneError as error:
            failure = error
        if shared := self.first_of(failure):
            shared.on_all_ranks = True
            raise shared

    def on_first(self, function: Callable[[], T]) -> T:
        """Run on the first rank alone. Its result, or its error, reaches all."""
        with self.together():
            result = [function() if self.is_first else None]
        if self.count > 1:  # A gather would allocate the result's size once for each rank, on every rank.
            dist.broadcast_object_list(result, src=0, group=self.group)
        return cast(T, result[0])

    @contextlib.contextmanager
    def for_a_thread(self) -> Iterator["Ranks"]:
        """The same ranks in a process group of their own, whose collectives cannot mix with the main thread's."""
        group = gloo.new_group()
        yield replace(self, group=group)
        if group is not None:  # After an error the group is left alone, since destroying it may wait for a lost rank.
            dist.destroy_process_group(group)

    @contextlib.contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turn the error of a collective that has lost a rank into a message."""
        try:
            yield
        except ZerotuneError as error:
            if error.on_all_ranks:  # The first rank may still be closing its hooks, and a launcher must not end it yet.
                with contextlib.suppress(RuntimeError):
                    self.barrier()
            raise
        except RuntimeError as error:
            if not any(sign in str(error) for sign in _LOST):
                raise
            raise ZerotuneError(
                f"rank {self.index} lost another rank, which has died or been killed ({first_line(error)[-120:]}). "
                "The same command resumes from the last checkpoint."
            ) from None


ALONE = Ranks(0, 1, torch.device("cpu"), None)
"""For a command that runs in one process, without a launcher."""
