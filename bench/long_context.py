"""What MLP tiles, activation offloading and sequence parallelism each cost and save, on one long row per step.

Every rank has the same resources: one GPU, or one thread of a CPU. A CPU's peak includes the libraries, so there a run
on a very short row is subtracted, which leaves the activations.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from bench import synthetic
from zerotune import console, disk
from zerotune.formats import Json
from zerotune.options.resolved import LOSS_TOLERANCE

_SHORT_ROW = 64
_NONE = {"mlp_tile_tokens": 0, "activation_offloading": "false", "sequence_parallel": 1}
VARIANTS = ("whole", "tiles", "tiles and offload", "two ranks", "two ranks and tiles")


class Measured(NamedTuple):
    """One benchmark run."""

    seconds: float
    peak_bytes: int
    loss: float


def _options(variant: str, tile: int) -> Json:
    options: Json = dict(_NONE)
    if "tiles" in variant:
        options["mlp_tile_tokens"] = tile
    if "offload" in variant:
        options["activation_offloading"] = "true"
    if "two ranks" in variant:
        options["sequence_parallel"] = 2
    return options


def _run(parsed: argparse.Namespace, variant: str, tokens: int) -> Measured:
    folder = parsed.output_dir / f"{variant.replace(' ', '_')}_{tokens}"
    data = parsed.output_dir / f"{tokens}.jsonl"
    synthetic.write_long_rows(data, [tokens] * (1 + parsed.steps))
    options = _options(variant, parsed.tile) | {
        "model_name": parsed.output_dir / "model",
        "dataset_name": data,
        "output_dir": folder,
        "lora_r": parsed.lora_r,
        "batch_size": 1,
        "eval_fraction": 0,
        "gradient_checkpointing": "all",
        "bench_start": 1,
        "bench_steps": parsed.steps,
    }
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={options['sequence_parallel']}"]
    flags = [f"--{name}={value}" for name, value in options.items()]
    environment = dict(os.environ)
    if not torch.cuda.is_available():
        environment["OMP_NUM_THREADS"] = "1"
    subprocess.run([sys.executable, *launcher, "-m", "zerotune", "--random_init", *flags], env=environment, check=True)
    bench = json.loads((folder / "bench.json").read_bytes())
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    last_loss = [line["loss"] for line in lines if "loss" in line][-1]
    return Measured(bench["seconds_per_step"]["mean"], bench["peak_memory_bytes"], last_loss)


def _measure(parsed: argparse.Namespace) -> dict[str, Measured]:
    """The medians. The variants take turns, so that a machine's drift reaches all alike."""
    runs: dict[str, list[Measured]] = {variant: [] for variant in parsed.variants}
    for _ in range(parsed.repeats):
        for variant in parsed.variants:
            runs[variant].append(_run(parsed, variant, parsed.tokens))
    results = {}
    for variant, repeats in runs.items():
        peak = statistics.median_low(run.peak_bytes for run in repeats)
        if not torch.cuda.is_available():
            peak -= _run(parsed, variant, _SHORT_ROW).peak_bytes
        results[variant] = Measured(statistics.median(run.seconds for run in repeats), peak, repeats[0].loss)
    return results


def _table(results: dict[str, Measured]) -> str:
    memory = "Peak memory" if torch.cuda.is_available() else "Activation memory"
    lines = [f"| Variant | Seconds per step | Ratio | {memory} per rank | Ratio |", "| --- " * 5 + "|"]
    first = next(iter(results.values()))
    for variant, (seconds, peak, _) in results.items():
        ratios = (seconds / first.seconds, peak / max(1, first.peak_bytes))
        lines.append(f"| {variant} | {seconds:.1f} | {ratios[0]:.2f} | {console.size(peak)} | {ratios[1]:.2f} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="small", choices=synthetic.SHAPES)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--tile", type=int, default=2048)
    parser.add_argument("--lora_r", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one that warms up")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--variants", nargs="+", default=VARIANTS, choices=VARIANTS, help="the first is the yardstick")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/long-context"))
    parsed = parser.parse_args()

    synthetic.write_model(parsed.output_dir / "model", parsed.shape, max_position_embeddings=parsed.tokens)
    results = _measure(parsed)
    disk.write_json(
        parsed.output_dir / "results.json", {"variants": {name: run._asdict() for name, run in results.items()}}
    )
    disk.write_bytes(parsed.output_dir / "results.md", _table(results).encode())
    print(_table(results))
    losses = [run.loss for run in results.values()]
    tolerance = LOSS_TOLERANCE["bf16" if torch.cuda.is_available() else "fp32"]
    if max(losses) - min(losses) > tolerance * min(losses):
        raise SystemExit(f"The variants' losses differ: {losses}.")


if __name__ == "__main__":
    main()
