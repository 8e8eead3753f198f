"""What each technique contributes: the same benchmark with one of them switched off, interleaved and repeated.

Flags that this program does not know go to zerotune, which must be given --bench_start and --bench_steps.
Give it --micro_batch_tokens too where memory is short, or the variants may choose different budgets.
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from bench.launch import for_stock_collectives, launch
from bench.results import with_range
from zerotune import cli, console
from zerotune.checkpoint.folder import read_metrics
from zerotune.options.resolved import LOSS_TOLERANCE

Runs = dict[str, list[tuple[float, float]]]
"""By what is switched off: each run's seconds per step, and peak GiB."""


def _replace(target: str, new: Callable[..., object]) -> None:
    patch(f"zerotune.{target}", new).start()


def _change_path(**changes: Any) -> None:
    from zerotune.model.selfcheck import choose_path

    _replace("model.selfcheck.choose_path", lambda *args: replace(choose_path(*args), **changes))


def _no_balance() -> None:
    from zerotune.packing.balance import pack

    def in_turn(tokens: Sequence[int], *args: Any) -> list[list[list[int]]]:
        plan = pack(tokens, *args)
        rounds, ranks = len(plan), len(plan[0])
        bins = [list(range(start, len(tokens), rounds * ranks)) for start in range(rounds * ranks)]
        return [bins[start : start + ranks] for start in range(0, len(bins), ranks)]

    _replace("engine.runner.pack", in_turn)


def _whole_recomputation() -> None:
    import torch

    _replace("model.layers._plain_linear", torch.nn.Linear.forward)


def _stock_zero() -> None:
    _change_path(leaf_layers=False)
    _replace(
        "engine.config.ZeroSettings.derived_sizes", lambda *_: {"reduce_bucket_size": 500_000_000}
    )  # DeepSpeed's own


def _stock_host() -> None:
    _replace("distributed.patches.use_direct_sends", lambda: None)
    _replace("distributed.device.keep_freed_memory", lambda: None)


WITHOUT: dict[str, Callable[[], None]] = {
    "nothing": lambda: None,
    "packing": lambda: _change_path(backend=None),
    "packing and the chunked head": lambda: _change_path(backend=None, chunked_head=False),
    "balance between ranks": _no_balance,
    "recomputation that stops early": _whole_recomputation,
    "leaf layers and derived sizes": _stock_zero,
    "direct sends and the allocator settings": _stock_host,
}


def _rank(name: str, words: list[str]) -> None:
    console.quiet_libraries()
    WITHOUT[name]()
    cli.main(words)


def _measure(folder: Path, ranks: int, repeats: int, words: list[str]) -> Runs:
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "deepspeed.json"
    runs: Runs = {name: [] for name in WITHOUT}
    expected: list[float] = []
    for name in [*WITHOUT] * repeats:
        stock = WITHOUT[name] is _stock_host
        zero = {"stage": 3, **(for_stock_collectives() if stock else {})}
        config.write_text(json.dumps({"bf16": {"enabled": "auto"}, "zero_optimization": zero}))
        own = ["--without", name, "--output_dir", folder, "--deepspeed_config", config]
        if not launch(folder / "run.log", ranks, "bench.ablate", *own, *words, huge_pages=not stock):
            raise SystemExit(1)
        bench, losses = json.loads((folder / "bench.json").read_text()), [line["loss"] for line in read_metrics(folder)]
        expected = expected or losses
        tolerance = LOSS_TOLERANCE[json.loads((folder / "run.json").read_text())["options"]["precision"]]
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(expected, losses, strict=True)):
            raise SystemExit(f"Without {name} the losses differ.")
        seconds = bench["seconds_per_step"]["mean"] + bench["reference_seconds"] / bench["steps"]
        runs[name].append((seconds, bench["peak_memory_bytes"] / 2**30))
        print(f"without {name}: {seconds:.2f} s per step", flush=True)
    return runs


def _table(runs: Runs) -> str:
    lines = ["| Without | Seconds per step | Times as long | Peak GiB per rank |", "| --- " * 4 + "|"]
    base = statistics.median(seconds for seconds, _ in runs["nothing"])
    for name, measured in runs.items():
        times, memory = zip(*measured, strict=True)
        middle = statistics.median(times)
        spread = with_range(np.array(times))
        lines.append(f"| {name} | {spread} | {middle / base:.2f} | {statistics.median(memory):.2f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/ablate"))
    parser.add_argument("--without", choices=WITHOUT, help=argparse.SUPPRESS)
    parsed, words = parser.parse_known_args()
    folder = parsed.output_dir
    if parsed.without:
        _rank(parsed.without, [*words, "--output_dir", str(folder)])
    else:
        print(_table(_measure(folder, parsed.ranks, parsed.repeats, words)))


if __name__ == "__main__":
    main()
