"""Print the longest row that the plan fits, for some models and GPUs. It needs no GPU and no network."""

import bisect
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import synthetic
from zerotune import console
from zerotune.formats import Json
from zerotune.hardware import GIB, known_gpu
from zerotune.planning import host, memory
from zerotune.planning.choices import choose_execution
from zerotune.planning.data_sizes import DataSizes
from zerotune.planning.scenario import Scenario
from zerotune.settings import request
from zerotune.training.resolve import resolve

_K = 1024
_LENGTHS = range(8 * _K, 8192 * _K, 8 * _K)
_TRAINING: dict[str, Json] = {"full": {}, "LoRA": {"lora_r": 16}, "QLoRA": {"lora_r": 16, "load_in_4bit": True}}
_NAMES = {"8b": "Llama 3.1 8B", "70b": "Llama 3.1 70B", "qwen3-30b-a3b": "Qwen3-30B-A3B"}


class Job(NamedTuple):
    shape: str
    training: str
    ranks: int
    gpu: str


JOBS = (
    Job("8b", "QLoRA", 1, "4090"),
    Job("8b", "LoRA", 1, "h100"),
    Job("8b", "LoRA", 1, "h200"),
    Job("8b", "LoRA", 8, "h100"),
    Job("8b", "full", 8, "h100"),
    Job("qwen3-30b-a3b", "QLoRA", 1, "h100"),
    Job("70b", "QLoRA", 1, "h100"),
    Job("70b", "LoRA", 8, "h100"),
)


def with_lengths(scenario: Scenario, lengths: list[int]) -> Scenario:
    """The plan for one step of single answers of these lengths, without tokenizing any."""
    sizes = np.array(lengths)
    data = DataSizes(sizes, sizes, np.ones_like(sizes), np.array([0]), max(lengths), 1.0, len(lengths))
    return choose_execution(replace(scenario.with_options(batch_size=len(lengths)), data=data))


def _longest(scenario: Scenario) -> int:
    first_too_long = bisect.bisect_left(
        _LENGTHS, True, key=lambda length: not memory.fits(with_lengths(scenario, [length]))
    )
    return _LENGTHS[first_too_long - 1] if first_too_long else 0


def _row(job: Job, folder: Path) -> list[str]:
    synthetic.write_model(folder, job.shape)
    synthetic.write_long_rows(folder / "data.jsonl", [64])
    names = {"model_name": folder, "tokenizer_name": folder / "tokenizer", "dataset_name": str(folder / "data.jsonl")}
    device = known_gpu(job.gpu)
    assert device is not None
    scenario = resolve(request(names | _TRAINING[job.training], job.ranks), device, node_size=8).scenario

    on_device = scenario.with_options(activation_offloading="false")
    whole = on_device.with_options(mlp_tile_tokens=0, sequence_parallel=1)
    lengths = [_longest(choice) for choice in (whole, on_device, scenario)]
    host_bytes = host.memory_bytes(with_lengths(scenario, lengths[-1:]))
    cells = [f"{_NAMES[job.shape]}, {job.training}", f"{job.ranks} x {job.gpu.upper()}"]
    return [*cells, *(f"{length // _K:,}K" for length in lengths), f"{host_bytes / GIB:,.0f} GiB"]


def main() -> None:
    console.quiet_libraries()
    columns = [
        "Model",
        "GPUs",
        "Checkpointing alone",
        "With tiles and divided rows",
        "With offloading",
        "Its host memory",
    ]
    print(f"| {' | '.join(columns)} |")
    print("| --- " * len(columns) + "|")
    for job in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(_row(job, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
