"""Rehearse large runs with no GPU, and hold each one's peak memory against the plan's.

A rehearsal is the first rank of several, in a fake process group. It loads the model and trains three steps through
zerotune's own code and DeepSpeed's, with the config, attention operator and fused kernels that a GPU would get.
"""

import argparse
import contextlib
import functools
import io
import json
import math
import multiprocessing
import os
import struct
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from bench import synthetic
from bench.hollow import Hollow
from zerotune import console
from zerotune.data.example import Example
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.startup import start_deepspeed
from zerotune.distributed.stop import StopRequest
from zerotune.engine.build import build
from zerotune.engine.runner import MicroBatch, Runner
from zerotune.formats import Json
from zerotune.hardware import GIB, known_gpu
from zerotune.inference.frozen import RunModels
from zerotune.model import head, kernels, selfcheck
from zerotune.model.blueprint import skeleton
from zerotune.model.wrapper import ForwardPath
from zerotune.options.resolved import ModelSpec
from zerotune.plan.job import Job, prepare
from zerotune.plan.memory import footprint
from zerotune.settings import resolve
from zerotune.training.step import LoadedStep, Trainer

T = TypeVar("T")
TOLERANCE = 0.15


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


_QLORA = {"lora_r": 16, "load_in_4bit": True}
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
}


class Result(NamedTuple):
    """Bytes of tensors on one rank. The plan's allowance for the CUDA runtime is left out, as no tensor holds it."""

    budget: int
    checkpointed: str
    planned: int
    loading: int
    training: int

    @property
    def error(self) -> float:
        return self.planned / max(self.loading, self.training) - 1


class _LikeRanks(Ranks):
    def gather(self, value: T) -> list[T]:
        return [value] * self.count


def _write_empty_weights(folder: Path) -> None:
    """Sparse safetensors files, one for each tensor, since 4-bit loading needs files to read."""
    files = {}
    for name, parameter in skeleton(AutoConfig.from_pretrained(folder), ModelSpec(str(folder))).named_parameters():
        size = 2 * parameter.numel()
        header = json.dumps({name: {"dtype": "BF16", "shape": parameter.shape, "data_offsets": [0, size]}}).encode()
        header = header.ljust(8 * math.ceil(len(header) / 8))
        files[name] = f"{name}.safetensors"
        (folder / files[name]).write_bytes(struct.pack("<Q", len(header)) + header)
        os.truncate(folder / files[name], 8 + len(header) + size)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _prepare(case: Case, folder: Path) -> Job:
    synthetic.write_model(folder, case.shape, **{"num_hidden_layers": case.layers} if case.layers else {})
    synthetic.write_data(folder / "data.jsonl", case.pairs, case.median)
    if is_quantized := case.options.get("load_in_4bit", False):
        _write_empty_weights(folder)
    values = {
        "model_name": folder,
        "tokenizer_name": folder / "tokenizer",
        "dataset_name": str(folder / "data.jsonl"),
        "random_init": not is_quantized,
        "max_steps": 3,
        "eval_fraction": 0,
        "kernels": "compiled",
    }
    device = known_gpu(case.gpu)
    assert device is not None
    return prepare(resolve(values | case.options, case.ranks), device, node_size=8)


@contextlib.contextmanager
def _as_on_a_gpu(memory: Hollow) -> Iterator[None]:
    """The self-check compares values, so its verdict is given. Inductor's partitioner decides what a kernel saves."""
    compiler = aot_autograd(
        fw_compiler=memory.as_one_kernel,
        partition_fn=functools.partial(min_cut_rematerialization_partition, compiler="inductor"),
        decompositions=select_decomp_table(),
    )
    compile_function = torch.compile
    with (
        patch.object(selfcheck, "choose_path", lambda *_: ForwardPath("sdpa", ("torch-flash",), True, True)),
        patch.object(torch, "compile", lambda function, **_: compile_function(function, backend=compiler)),
        patch.object(kernels, "fuse", memory.computing()(kernels.fuse)),
        patch.dict(head.CHUNK_ELEMENTS, cpu=head.CHUNK_ELEMENTS["cuda"]),
        patch.dict(head.ALIGNMENT, cpu=head.ALIGNMENT["cuda"]),
        memory,
    ):
        yield


def _fullest_share(runner: Runner, examples: Sequence[Example]) -> list[MicroBatch]:
    """The micro-batches of whichever rank has the step's largest, since the plan is for that rank."""
    everyone = (replace(runner, ranks=replace(runner.ranks, index=index)) for index in range(runner.ranks.count))
    shares = (other.pack(examples) for other in everyone)
    return max(shares, key=lambda share: max(micro.batch.input_ids.numel() for micro in share))


def _rehearse(case: Case, folder: Path) -> Result:
    os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(case.ranks)}
    os.environ |= {"LOCAL_SIZE": "1", "ZEROTUNE_CACHE": str(folder / "cache")}
    torch.distributed.init_process_group("fake", rank=0, world_size=case.ranks, store=FakeStore())
    start_deepspeed(cpu := torch.device("cpu"))
    job, memory = _prepare(case, folder), Hollow()
    objective, ranks = job.objective, _LikeRanks(0, case.ranks, cpu, None)
    models = RunModels(objective, job.setup, job.corpus, ranks, StopRequest(None), cache=None)
    with _as_on_a_gpu(memory), contextlib.redirect_stdout(io.StringIO()):
        runner = build(
            job.setup, ranks, objective.needs.outputs, job.settings.optimizer_spec, verifies_base=False
        ).runner
        loading = memory.take_peak()
        if objective.needs.reference:
            examples = job.corpus.examples(job.order.visited())
            list(runner.forward_without_gradients(examples[next(runner.blocks(len(examples)))]))
            models.reference_logps = {example.digest: np.zeros(example.targets, np.float32) for example in examples}
        for step in job.order.steps():
            update = objective.prepare(examples := job.corpus.examples(step.keys), models)
            loaded = LoadedStep(step, examples, (update, _fullest_share(runner, update.examples)))
            Trainer(runner, objective, models, seed=0).step(loaded, learning_rate=1e-5)
    planned = footprint(job.scenario)
    checkpointed = f"{job.setup.execution.checkpointed_layers} of {job.setup.sizes.layers}"
    return Result(
        runner.token_budget, checkpointed, planned.peak - planned.parts["runtime"], loading, memory.take_peak()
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
    print("| Case | GPUs | Token budget | Checkpointed layers | Loading GiB | Training GiB | Planned GiB | Error |")
    print("| --- " * 8 + "|")
    missed = []
    for name in names:
        case, result = CASES[name], rehearse(CASES[name])
        sizes = (f"{size / GIB:.1f}" for size in (result.loading, result.training, result.planned))
        cells = [name, f"{case.ranks} x {case.gpu}", f"{result.budget:,}", result.checkpointed, *sizes]
        print(f"| {' | '.join(cells)} | {result.error:+.0%} |", flush=True)
        missed += [name] * (abs(result.error) > TOLERANCE)
    if missed:
        raise SystemExit(f"The plan is more than {TOLERANCE:.0%} off for {', '.join(missed)}.")


if __name__ == "__main__":
    main()
