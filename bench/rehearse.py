"""Rehearse large runs with no GPU, and hold each one's peak memory against the plan's.

A rehearsal loads the model and trains three steps, as `bench.simulation` describes.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bench import simulation, synthetic
from bench.hollow import Hollow
from zerotune import console
from zerotune.data.example import Example
from zerotune.engine.runner import MicroBatch, Runner
from zerotune.formats import Json
from zerotune.hardware import GIB, known_gpu
from zerotune.options.resolved import Execution
from zerotune.planning.job import Job
from zerotune.planning.memory import footprint
from zerotune.settings import request
from zerotune.training.resolve import resolve
from zerotune.training.step import LoadedStep

TOLERANCE = 0.15
LONG_TOLERANCE = 0.1
_K = 1024


class Case(NamedTuple):
    shape: str
    options: Json
    pairs: bool = False
    median: int = 250
    """Tokens in a prompt, and in an answer."""
    ranks: int = 8
    gpu: str = "h100"
    layers: int | None = None
    """Fewer than the shape has, for a quick rehearsal at true width."""
    lengths: tuple[int, ...] = ()
    """The tokens in each row, for long context. The plan must then be within `LONG_TOLERANCE`."""


_LORA = {"lora_r": 16}
_QLORA = _LORA | {"load_in_4bit": True}
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
CASES = {
    "8b-full": Case("8b", {"batch_size": 128}),
    "70b-qlora": Case("70b", {"batch_size": 32, "optimizer": "adamw_8bit", **_QLORA}, pairs=True),
    # By the plan this does not fit, so the default would be the smallest budget, with next to no activations.
    "30b-moe": Case("qwen3-30b-a3b", {"batch_size": 64, "micro_batch_tokens": 8192}),
    "8b-full-defaults": Case("8b", {}, median=50),
    "8b-full-checkpointed": Case("8b", {"batch_size": 512, "gradient_checkpointing": "all"}),
    "8b-lora-one-gpu": Case("8b", {"batch_size": 32, "lora_r": 16}, ranks=1),
    "70b-qlora-24gb": Case("70b", {"batch_size": 32, **_QLORA}, gpu="4090"),
    "30b-moe-16-ranks": Case("qwen3-30b-a3b", {"batch_size": 256}, ranks=16),
    "8b-qlora-24gb": Case("8b", {"batch_size": 16, **_QLORA}, ranks=1, gpu="4090"),
    "1b-dpo": Case("1b", {"batch_size": 64}, pairs=True),
    "1.5b-zero2": Case("qwen2.5-1.5b", {"batch_size": 128, "deepspeed_config": "zero2"}),
    "30b-moe-qlora-attention": Case("qwen3-30b-a3b", _QLORA | {"lora_targets": _ATTENTION}, ranks=1, gpu="4090"),
    "30b-moe-qlora": Case("qwen3-30b-a3b", _QLORA, ranks=1, gpu="a100-40gb"),
    "gemma3-4b": Case("gemma3-4b", {"batch_size": 64}, gpu="l40s"),
    "8b-lora-128k": Case("8b", _LORA, ranks=1, lengths=(128 * _K,)),
    "8b-lora-512k": Case("8b", _LORA, ranks=1, lengths=(512 * _K,)),
    "8b-full-1m": Case("8b", {}, lengths=(1024 * _K,)),
    "8b-full-3m": Case("8b", {}, lengths=(3072 * _K,)),
    "8b-lora-dpo-256k": Case("8b", _LORA, pairs=True, ranks=1, lengths=(256 * _K,)),
    "8b-qlora-64k-24gb": Case("8b", _QLORA, ranks=1, gpu="4090", lengths=(64 * _K,)),
    "30b-moe-qlora-256k": Case("qwen3-30b-a3b", _QLORA, ranks=1, lengths=(256 * _K,)),
    "1.5b-full-1m": Case("qwen2.5-1.5b", {}, lengths=(1024 * _K,)),
}


class Result(NamedTuple):
    """Bytes of tensors on one rank. The plan's allowance for the CUDA runtime is left out, as no tensor holds it."""

    budget: int
    checkpointed: str
    planned: int
    loading: int
    training: int
    long_context: str
    planned_host: int
    host: int
    """The pinned memory that offloaded activations have taken."""

    @property
    def error(self) -> float:
        return self.planned / max(self.loading, self.training) - 1


def _prepare(case: Case, folder: Path) -> Job:
    changes = {"num_hidden_layers": case.layers} if case.layers else {}
    steps: Json = {"max_steps": 3}
    if case.lengths:
        changes["max_position_embeddings"] = max(case.lengths)
        synthetic.write_long_rows(folder / "data.jsonl", case.lengths, case.pairs)
        steps["max_steps"] = 2
    else:
        synthetic.write_data(folder / "data.jsonl", case.pairs, case.median)
    synthetic.write_model(folder, case.shape, **changes)
    if is_quantized := case.options.get("load_in_4bit", False):
        simulation.write_empty_weights(folder)
    values = {
        "model_name": folder,
        "tokenizer_name": folder / "tokenizer",
        "dataset_name": str(folder / "data.jsonl"),
        "random_init": not is_quantized,
        "eval_fraction": 0,
        "kernels": "compiled",
    }
    device = known_gpu(case.gpu)
    assert device is not None
    return resolve(request(values | steps | case.options, case.ranks), device, node_size=8)


def _fullest_share(runner: Runner, examples: Sequence[Example]) -> list[MicroBatch]:
    """The micro-batches of whichever rank has the step's largest, since the plan is for that rank."""
    everyone = (replace(runner, ranks=replace(runner.ranks, index=index)) for index in range(runner.ranks.count))
    shares = (other.pack(examples) for other in everyone)
    return max(shares, key=lambda share: max(micro.batch.input_ids.numel() for micro in share))


def _measures(execution: Execution) -> str:
    measures = []
    if execution.mlp_tile_tokens:
        measures.append("tiles")
    if execution.offloaded_above is not None:
        measures.append("offload")
    if execution.ranks_per_row > 1:
        measures.append(f"{execution.ranks_per_row} ranks per row")
    return ", ".join(measures)


def _rehearse(case: Case, folder: Path) -> Result:
    os.environ["ZEROTUNE_CACHE"] = str(folder / "cache")
    ranks = simulation.join(case.ranks)
    job = _prepare(case, folder)
    memory = Hollow()
    with simulation.as_on_a_gpu(memory):
        trainer = simulation.load(job, ranks)
        runner = trainer.runner
        loading = memory.take_peak()
        if job.objective.needs.reference:
            examples = job.corpus.examples(job.order.visited())
            list(runner.forward_without_gradients(examples[next(runner.blocks(len(examples)))]))
        for step in job.order.steps():
            examples = job.corpus.examples(step.keys)
            update = job.objective.prepare(examples, trainer.models)
            loaded = LoadedStep(step, examples, (update, _fullest_share(runner, update.examples)))
            trainer.step(loaded, learning_rate=1e-5)
    planned = footprint(job.scenario)
    checkpointed = f"{job.setup.execution.checkpointed_layers} of {job.setup.sizes.layers}"
    return Result(
        budget=runner.token_budget,
        checkpointed=checkpointed,
        planned=planned.peak - planned.parts["runtime"],
        loading=loading,
        training=memory.take_peak(),
        long_context=_measures(job.setup.execution),
        planned_host=planned.host,
        host=memory.host,
    )


def rehearse(case: Case) -> Result:
    """In a process of its own, since a process has one process group."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(
            1, mp_context=multiprocessing.get_context("spawn"), initializer=console.quiet_libraries
        ) as pool,
    ):
        return pool.submit(_rehearse, case, Path(folder)).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    console.quiet_libraries()  # Each case's process inherits the variables that this sets.
    columns = ["Case", "GPUs", "Token budget", "Checkpointed layers", "Long context"]
    columns += ["Loading GiB", "Training GiB", "Planned GiB", "Error"]
    print(f"| {' | '.join(columns)} |")
    print("| --- " * len(columns) + "|")
    missed = []
    for name in names:
        case, result = CASES[name], rehearse(CASES[name])
        sizes = (f"{size / GIB:.1f}" for size in (result.loading, result.training, result.planned))
        cells = [
            name,
            f"{case.ranks} x {case.gpu}",
            f"{result.budget:,}",
            result.checkpointed,
            result.long_context,
            *sizes,
        ]
        print(f"| {' | '.join(cells)} | {result.error:+.0%} |", flush=True)
        tolerance = LONG_TOLERANCE if case.lengths else TOLERANCE
        if abs(result.error) > tolerance:
            missed.append(f"{name} is more than {tolerance:.0%} off")
        if result.host != result.planned_host:
            missed.append(f"{name} has pinned {result.host:,} bytes, and not {result.planned_host:,}")
    if missed:
        raise SystemExit(f"The plan is wrong: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
