"""The peak memory of a whole run, from tokenizing to the export, with few and with many distinct images.

Each run is one epoch of a tiny model on one CPU rank, with an empty cache. Its images are files, or bytes in Parquet.
They keep their size on disk, and --max_pixels makes them cheap to train on.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from bench.synthetic import WORDS
from bench.synthetic_images import PIXELS_PER_TOKEN, picture, write_vision_model
from zerotune import console
from zerotune.formats import Json

_MIB = 2**20
_POLL_SECONDS = 0.2
_BATCH_SIZE = 50


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[1_000, 10_000], help="the sizes of the data sets")
    parser.add_argument("--edge", type=int, default=384, help="of a picture, in pixels")
    parser.add_argument("--row_group", type=int, default=100, help="rows per Parquet row group, as datasets has it")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/image-memory"), help="for results.md and .json")
    return parser.parse_args()


def _jpeg(index: int, edge: int) -> bytes:
    buffer = io.BytesIO()
    picture(index, edge, edge).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def write_data(folder: Path, count: int, edge: int, row_group: int) -> dict[str, Path]:
    """The same rows in both layouts, by the layout's name."""
    (folder / "pictures").mkdir()
    image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    schema = pa.schema({"image": image_type, "question": pa.string(), "answer": pa.string()})
    paths = {"files": folder / "rows.jsonl", "Parquet": folder / "rows.parquet"}
    with paths["files"].open("w") as lines, pq.ParquetWriter(paths["Parquet"], schema) as writer:
        for start in range(0, count, row_group):
            group = []
            for index in range(start, min(count, start + row_group)):
                content = _jpeg(index, edge)
                name = f"pictures/{index}.jpg"
                (folder / name).write_bytes(content)
                texts = {"question": "w1 w2 w3", "answer": WORDS[index % len(WORDS)]}
                print(json.dumps({"image": name} | texts), file=lines)
                group.append({"image": {"bytes": content, "path": None}} | texts)
            writer.write_table(pa.Table.from_pylist(group, schema))
    return paths


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _resident_bytes(process: psutil.Process) -> int:
    """Of the process and its workers together. A page that they share counts once for each."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def measure(model: Path, data: Path, folder: Path, log: Path) -> Json:
    """Train in `folder`, which also holds the run's cache."""
    line: list[object] = [sys.executable, "-m", "zerotune", "train", "--model_name", model, "--dataset_name", data]
    line += ["--output_dir", folder / "run", "--num_train_epochs=1", "--eval_fraction=0", "--batch_size", _BATCH_SIZE]
    line += ["--max_pixels", 4 * PIXELS_PER_TOKEN, "--gradient_checkpointing=none"]
    # On a GPU host, the run stays on the CPU, so that all its memory is counted.
    environment = os.environ | {"ZEROTUNE_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as file:
        process = psutil.Popen(list(map(str, line)), stdout=file, stderr=subprocess.STDOUT, env=environment)
    peak_with_workers = 0
    while True:
        # Unlike the samples, the kernel's own high-water mark misses no short peak.
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        if ended:
            break
        peak_with_workers = max(peak_with_workers, _resident_bytes(process))
        time.sleep(_POLL_SECONDS)
    if status:
        raise SystemExit(f"The run failed: see {log}")
    return {
        "peak_bytes": usage.ru_maxrss * 1024,
        "peak_bytes_with_workers": peak_with_workers,
        "output_bytes": _folder_bytes(folder / "run"),
        "cache_bytes": _folder_bytes(folder / "cache"),
    }


def table(runs: list[Json]) -> str:
    columns = {
        "image_bytes": "MiB of images",
        "peak_bytes": "Peak resident MiB",
        "peak_bytes_with_workers": "With its workers, sampled",
        "output_bytes": "Output folder, MiB",
        "cache_bytes": "Cache after the run, MiB",
    }
    lines = [f"| Layout | Images | {' | '.join(columns.values())} |", "| --- " * (2 + len(columns)) + "|"]
    for run in sorted(runs, key=lambda run: run["layout"].lower()):
        sizes = " | ".join(f"{run[key] / _MIB:,.1f}" for key in columns)
        lines.append(f"| {run['layout']} | {run['images']:,} | {sizes} |")
    return "\n".join(lines)


def main() -> None:
    parsed = arguments()
    console.quiet_libraries()
    output: Path = parsed.output_dir
    write_vision_model(output / "model", "tiny")
    runs = []
    for count in parsed.images:
        with tempfile.TemporaryDirectory(dir=output) as name:
            folder = Path(name)
            for layout, data in write_data(folder, count, parsed.edge, parsed.row_group).items():
                run = {"layout": layout, "images": count, "image_bytes": _folder_bytes(folder / "pictures")}
                run |= measure(output / "model", data, folder / layout, output / f"{layout}_{count}.log")
                runs.append(run)
                print(f"{count:,} images in {layout}: {run['peak_bytes'] / _MIB:,.0f} MiB", flush=True)
                (output / "results.json").write_text(json.dumps({"runs": runs}, indent=2))
                (output / "results.md").write_text(table(runs) + "\n")
    print(f"\n{table(runs)}")


if __name__ == "__main__":
    main()
