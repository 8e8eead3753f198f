"""Count the work of one training step on a GPU, and estimate its time, without a GPU and without doing the arithmetic.

It takes the flags of a run. --model_name may also be a config.json, or one of the shapes in bench/synthetic.py, such as
8b. Without --dataset_name, the rows are made up, with the lengths of short code instructions.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from transformers import AutoConfig

from bench import counter, simulation, synthetic
from bench.counter import Count, Counter
from zerotune import console
from zerotune.errors import UserError, ZerotuneError
from zerotune.formats import Json
from zerotune.hardware import GPUS, known_gpu
from zerotune.planning.job import Job
from zerotune.settings import request
from zerotune.settings.flags import Parser, given_values
from zerotune.training.resolve import resolve

_STEPS = 3
"""The last one is counted. The first ones compile, and let ZeRO-3 record its trace."""
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
"""For real rows and a model that is only a config."""


def _with_inputs(values: Json, folder: Path) -> Json:
    """The options, with a model of the same config and without weights, and with data if there is none."""
    name = str(values.get("model_name", "8b"))
    is_only_config = name in synthetic.SHAPES or Path(name).is_file()
    is_only_config |= Path(name).is_dir() and not any(Path(name).glob("tokenizer*"))
    if name.endswith(".json") and not Path(name).is_file():
        raise UserError(f"--model_name: {name} does not exist.")
    synthetic.write_model(folder, name if name in synthetic.SHAPES else "tiny")
    if name not in synthetic.SHAPES:
        try:
            AutoConfig.from_pretrained(name, revision=values.get("model_revision")).save_pretrained(folder)
        except (OSError, ValueError) as error:
            raise UserError(
                f"--model_name {name} is no config and none of {', '.join(synthetic.SHAPES)}: {error}"
            ) from None

    inputs: Json = {"tokenizer_name": _TOKENIZER if is_only_config else name}
    if "dataset_name" not in values:
        synthetic.write_data(folder / "data.jsonl", pairs=False, median=55, rows=8000, system_prompt=4)
        inputs = {"dataset_name": str(folder / "data.jsonl"), "tokenizer_name": str(folder / "tokenizer")}
    fixed = {"model_name": str(folder), "model_revision": None, "output_dir": str(folder / "run"), "max_steps": _STEPS}
    return inputs | values | fixed | {"eval_fraction": 0}


def _prepare(values: Json, ranks: int, gpu: str, folder: Path) -> Job:
    device = known_gpu(gpu)
    if device is None:
        raise UserError(f"--gpu {gpu} is unknown. Choose among {', '.join(one.name for one in GPUS)}.")
    values = _with_inputs(values, folder)
    if request(values, ranks).checked().adapters.load_in_4bit:
        simulation.write_empty_weights(folder)
    else:
        values["random_init"] = True
    job = resolve(request(values, ranks), device, node_size=8)
    needs = job.objective.needs
    if needs.samples or needs.inference_passes or needs.teacher_model or needs.reward_model:
        raise UserError(f"a step of {job.objective.name} depends on a model's outputs, which are not computed here.")
    if job.scenario.is_padded:
        raise UserError("only packed rows can be counted, and this run would be padded.")
    return job


def _total(counts: Mapping[tuple[str, str], Count], parts: Sequence[str] = (), kinds: Sequence[str] = ()) -> Count:
    chosen = [
        count for (part, kind), count in counts.items() if part in (parts or [part]) and kind in (kinds or [kind])
    ]
    return sum(chosen, Count())


def _summary(counts: Mapping[tuple[str, str], Count], tokens: float, flops: float, rated: float) -> Json:
    total = _total(counts)
    between_steps = _total(counts, parts=[counter.OPTIMIZER])
    projections = [counter.ATTENTION_PROJECTIONS, counter.MLP_PROJECTIONS]
    base = _total(counts, projections, [counter.BASE])
    beside_base = _total(counts, projections, [counter.ADAPTER, counter.OTHER])
    return {
        "seconds": total.seconds,
        "tokens_per_second_per_gpu": tokens / total.seconds,
        "mfu": flops / total.seconds / rated,
        "added_to_base_matmuls": beside_base.seconds / base.seconds if base.seconds else 0.0,
        "neither_matmul_nor_attention": _total(counts, kinds=[counter.OTHER, counter.COMMUNICATION]).seconds
        / total.seconds,
        "bytes_gathered_in_micro_batches": total.gathered_bytes - between_steps.gathered_bytes,
        "synchronizations_in_micro_batches": total.synchronizations - between_steps.synchronizations,
        "synchronizations_in_optimizer_step": between_steps.synchronizations,
    }


def count_step(values: Json, ranks: int, gpu: str) -> Json:
    """The first rank's work in one step. A process can call this only once."""
    with tempfile.TemporaryDirectory() as folder:
        job = _prepare(values, ranks, gpu, Path(folder))
        fake_ranks = simulation.join(ranks)
        mode = Counter(job.device, ranks)
        with simulation.as_on_a_gpu(mode):
            trainer = simulation.load(job, fake_ranks)
            mode.follow(trainer.runner)
            for loaded in trainer.prefetched(job.order.steps()):
                mode.counts.clear()
                with mode.recording(trainer.runner):
                    report = trainer.step(loaded, learning_rate=1e-5)
    assert loaded.packed is not None
    execution = job.setup.execution
    rows = [{"part": part, "kind": kind, **asdict(count)} for (part, kind), count in mode.counts.items()]
    return {
        "gpu": job.device.name,
        "ranks": ranks,
        "zero_stage": job.scenario.zero["stage"],
        "checkpointed_layers": execution.checkpointed_layers,
        "micro_batch_tokens": [micro.batch.input_ids.numel() for micro in loaded.packed[1]],
        "rows": sorted(rows, key=lambda row: -row["seconds"]),
        "total": asdict(_total(mode.counts)),
        **_summary(mode.counts, report.tokens / ranks, report.flops / ranks, job.device.flops or 1.0),
    }


def table_lines(result: Json) -> list[str]:
    """A line for each of a count's rows, and one for their total."""
    lines = [
        "| Part | Kind | Kernels | Host syncs | GB moved | GB gathered | TFLOP | Estimated ms | Share |",
        "| --- " * 9 + "|",
    ]
    for row in [*result["rows"], {"part": "all", "kind": "all", **result["total"]}]:
        cells = [
            f"{row['part']} | {row['kind']} | {row['kernels']:,} | {row['synchronizations']:,}",
            f"{row['bytes'] / 1e9:,.1f} | {row['gathered_bytes'] / 1e9:,.2f} | {row['flops'] / 1e12:,.1f}",
            f"{row['seconds'] * 1e3:,.1f} | {row['seconds'] / result['seconds']:.1%}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def in_words(result: Json) -> str:
    """The table and the summary."""
    lines = [
        f"One step on the first of {result['ranks']} x {result['gpu']}: ZeRO-{result['zero_stage']}, gradient "
        f"checkpointing on {result['checkpointed_layers']} layers. "
        f"Tokens in each micro-batch: {', '.join(map(str, result['micro_batch_tokens']))}.",
        "",
        *table_lines(result),
        "",
        f"Estimated: {result['tokens_per_second_per_gpu']:,.0f} tokens per second per GPU, MFU {result['mfu']:.1%}.",
        f"Adapters and other work in the projections add {result['added_to_base_matmuls']:.1%} to the base matmuls.",
        f"What is neither a matmul nor attention takes {result['neither_matmul_nor_attention']:.1%} of the step.",
        f"The micro-batches gather {result['bytes_gathered_in_micro_batches'] / 1e9:,.2f} GB of weights, and have "
        f"{result['synchronizations_in_micro_batches']} host synchronizations.",
    ]
    return "\n".join(lines)


def main(words: Sequence[str]) -> None:
    parser = Parser("roofline", __doc__, "[flags]")
    parser.prog = "python -m bench.roofline"
    parser.add_argument("--ranks", type=int, default=1, help="The number of GPUs.")
    parser.add_argument("--gpu", default="h100", help="The GPU whose rated speeds give the estimate.")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of the table.")
    try:
        parsed: argparse.Namespace = parser.add_options().read(words)
        if parsed.ranks < 1:
            raise UserError("--ranks must be 1 or more.")
        console.quiet_libraries()
        print("Following a step. For a large model, this takes a few minutes.", file=sys.stderr)
        result = count_step(given_values(parsed), parsed.ranks, parsed.gpu)
    except ZerotuneError as error:
        raise SystemExit(f"error: {error}") from None
    print(json.dumps(result) if parsed.json else in_words(result))


if __name__ == "__main__":
    main(sys.argv[1:])
