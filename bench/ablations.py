"""One rank of zerotune with one technique switched off, for `bench.compare --ablate`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from zerotune import cli, console

_DEEPSPEEDS_SIZES = {
    "reduce_bucket_size": 500_000_000,
    "allgather_bucket_size": 500_000_000,
    "sub_group_size": 1_000_000_000,
    "stage3_prefetch_bucket_size": 50_000_000,
    "stage3_param_persistence_threshold": 100_000,
    "stage3_max_live_parameters": 1_000_000_000,
    "stage3_max_reuse_distance": 1_000_000_000,
}


def _replace(target: str, new: Callable[..., object]) -> None:
    patch(f"zerotune.{target}", new).start()


def _change_path(**changes: Any) -> None:
    from zerotune.model.selfcheck import choose_path

    _replace("model.selfcheck.choose_path", lambda *args: replace(choose_path(*args), **changes))


def _no_balance() -> None:
    from zerotune.packing.balance import Rounds, balance
    from zerotune.packing.work import Bin, ExampleWork

    def in_turn(work: Sequence[ExampleWork], ranks: int, *limits: int) -> Rounds:
        count = len(balance(work, ranks, *limits)) * ranks
        bins = [Bin(work) for _ in range(count)]
        for index in range(len(work)):
            bins[index % count].add(index)
        return [bins[start : start + ranks] for start in range(0, count, ranks)]

    _replace("packing.split.balance", in_turn)


def _whole_recomputation() -> None:
    import torch

    _replace("model.transforms.linear._plain", torch.nn.Linear.forward)


def _stock_zero() -> None:
    _change_path(leaf_layers=False)
    _replace("engine.config.ZeroSettings.derived_sizes", lambda *_: _DEEPSPEEDS_SIZES)


def _stock_collectives() -> None:
    _replace("distributed.cpu_speed.use_direct_sends", lambda: None)


def _stock_allocator() -> None:
    _replace("distributed.cpu_speed.keep_freed_memory", lambda: None)


DIRECT_SENDS = "direct sends"
ALLOCATOR = "the allocator settings"
WITHOUT: dict[str, Callable[[], None]] = {
    "packing": lambda: _change_path(backends=()),
    "packing and the chunked head": lambda: _change_path(backends=(), chunked_head=False),
    "balance between ranks": _no_balance,
    "recomputation that stops early": _whole_recomputation,
    "leaf layers and derived sizes": _stock_zero,
    DIRECT_SENDS: _stock_collectives,
    ALLOCATOR: _stock_allocator,
}

if __name__ == "__main__":
    console.quiet_libraries()
    WITHOUT[sys.argv[1]]()
    cli.main(sys.argv[2:])
