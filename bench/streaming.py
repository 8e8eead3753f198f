"""The start-up time and the peak memory of a streaming run, on a small and on a large file of generated rows.

Each run trains a tiny model on one CPU rank for the same number of steps, with an empty cache. The first file is also
trained on without --streaming.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.synthetic import WORDS, write_model
from zerotune import console, ownership
from zerotune.formats import Json

_MIB = 2**20
_POLL_SECONDS = 0.02
_GROUP_ROWS = 10_000
_WORDS_PER_TEXT = 12
_BATCH_SIZE = 200


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 5_000_000], help="the sizes of the files")
    parser.add_argument("--steps", type=int, default=200, help=f"of {_BATCH_SIZE} rows each")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/streaming"), help="for results.md and .json")
    return parser.parse_args()


def _groups(count: int) -> Iterator[list[Json]]:
    generator = np.random.default_rng(0)
    words = np.array(WORDS, object)
    for start in range(0, count, _GROUP_ROWS):
        drawn = generator.choice(words, (min(_GROUP_ROWS, count - start), 2, _WORDS_PER_TEXT))
        yield [{"prompt": " ".join(prompt) + " ", "completion": " ".join(answer)} for prompt, answer in drawn]


def write_data(folder: Path, count: int) -> dict[str, Path]:
    """The same rows in both layouts, by the layout's name."""
    paths = {"JSON Lines": folder / "rows.jsonl", "Parquet": folder / "rows.parquet"}
    schema = pa.schema({"prompt": pa.string(), "completion": pa.string()})
    with paths["JSON Lines"].open("w") as lines, pq.ParquetWriter(paths["Parquet"], schema) as writer:
        for group in _groups(count):
            lines.writelines(json.dumps(row) + "\n" for row in group)
            writer.write_table(pa.Table.from_pylist(group, schema))
    os.sync()  # Otherwise writing a large file back would slow the next run down.
    return paths


def _has_trained(output: Path) -> bool:
    metrics = output / ownership.METRICS
    return metrics.exists() and '"loss"' in metrics.read_text()


def measure(model: Path, data: Path, folder: Path, steps: int, streams: bool, log: Path) -> Json:
    """Train in `folder`, which also holds the run's cache."""
    line: list[object] = [sys.executable, "-m", "zerotune", "train", "--model_name", model, "--random_init"]
    line += ["--dataset_name", data, f"--streaming={streams}", "--output_dir", folder / "run"]
    line += ["--max_steps", steps, "--batch_size", _BATCH_SIZE, "--gradient_checkpointing=none"]
    # On a GPU host, the run stays on the CPU, so that all its memory is counted.
    environment = os.environ | {"ZEROTUNE_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    started = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, line)), stdout=file, stderr=subprocess.STDOUT, env=environment)
    while not _has_trained(folder / "run"):
        if process.poll() is not None:
            raise SystemExit(f"The run failed: see {log}")
        time.sleep(_POLL_SECONDS)
    first_step = time.monotonic() - started
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The run failed: see {log}")
    return {
        "first_step_seconds": first_step,
        "seconds": time.monotonic() - started,
        "peak_bytes": usage.ru_maxrss * 1024,
    }


def table(runs: list[Json]) -> str:
    lines = [
        "| Layout | Rows | File, MiB | To the first step, s | Whole run, s | Peak resident MiB |",
        "| --- " * 6 + "|",
    ]
    for run in sorted(runs, key=lambda run: run["layout"]):
        seconds = f"{run['first_step_seconds']:.1f} | {run['seconds']:.1f}"
        size = run["file_bytes"] / _MIB
        lines.append(
            f"| {run['layout']} | {run['rows']:,} | {size:,.0f} | {seconds} | {run['peak_bytes'] / _MIB:,.0f} |"
        )
    return "\n".join(lines)


def main() -> None:
    parsed = arguments()
    console.quiet_libraries()
    output: Path = parsed.output_dir
    write_model(output / "model", "tiny")
    runs: list[Json] = []
    for count in parsed.rows:
        with tempfile.TemporaryDirectory(dir=output) as name:
            folder = Path(name)
            files = write_data(folder, count)
            cases = [(layout, data, True) for layout, data in files.items()]
            if not runs:
                cases.append(("JSON Lines, not streamed", files["JSON Lines"], False))
            for layout, data, streams in cases:
                run = {"layout": layout, "rows": count, "file_bytes": data.stat().st_size}
                log = output / f"{len(runs)}.log"
                runs.append(run | measure(output / "model", data, folder / layout, parsed.steps, streams, log))
                (output / "results.json").write_text(json.dumps({"runs": runs}, indent=2))
                (output / "results.md").write_text(table(runs) + "\n")
    print(table(runs))


if __name__ == "__main__":
    main()
