"""zerotune against TRL: the same rows, model, ranks, precision and gradient checkpointing, in interleaved runs.

The first round tries each of TRL's settings, then both programs without gradient checkpointing, and then both at their
own defaults. The later rounds repeat zerotune, with and without checkpointing, and TRL's fastest setting.
"""

import argparse
import statistics
from pathlib import Path

from bench.contenders import Arena, Contenders, trl_needs_deepspeed
from bench.results import OURS, Measurement, write_results
from bench.workload import Workload, choose_rows
from zerotune import console
from zerotune.errors import ZerotuneError
from zerotune.settings import request


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--dataset_name", required=True, help="single answers for SFT, or pairs for DPO")
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M", help="a hub id or a folder")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/compare"), help="for results.md, .json and .svg")
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--batch_size", type=int, default=8, help="a multiple of --ranks, which TRL needs")
    parser.add_argument("--warmup_steps", type=int, default=1, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=5, help="timed steps per run")
    parser.add_argument("--repeats", type=int, default=3, help="rounds")
    parser.add_argument("--max_length", type=int, default=2048, help="as zerotune's; the baseline pads to it")
    parser.add_argument("--longest", type=int, help="take only rows under this many tokens; --max_length if not given")
    parser.add_argument("--chat_template", help="as zerotune's; TRL gets each of a chat's sequences as a row")
    parser.add_argument(
        "--micro_batches", type=int, nargs="+", help="TRL's to try; all that divide a rank's share if not given"
    )
    parser.add_argument(
        "--trl_engine",
        choices=("auto", "deepspeed", "ddp"),
        default="auto",
        help="auto is PyTorch's DDP where the model fits, except for full fine-tuning on a CPU",
    )
    parser.add_argument("--lora_r", type=int, default=0, help="0 trains the whole model")
    parser.add_argument("--precision", default="auto", help="as zerotune's")
    parser.add_argument("--random_init", action="store_true", help="build the model from its config")
    parser.add_argument("--no_checkpointing", action="store_true", help="turn gradient checkpointing off")
    parser.add_argument("--no_baseline", action="store_true", help="leave the padded baseline out")
    parser.add_argument("--always_checkpoint", action="store_true", help="leave out the runs without checkpointing")
    parser.add_argument("--no_defaults", action="store_true", help="leave out the runs at each program's defaults")
    parser.add_argument("--ablate", action="store_true", help="compare with zerotune less one technique, not with TRL")
    parser.add_argument("--each_kernel", action="store_true", help="also run zerotune with each kernel on and off")
    parser.add_argument("--kernels", default="auto", help="as zerotune's")
    parsed = parser.parse_args()
    if parsed.batch_size % parsed.ranks:
        parser.error("--batch_size must be a multiple of --ranks")
    return parsed


def prepare(parsed: argparse.Namespace) -> tuple[Arena, int]:
    """Choose and tokenize the rows. Also returns the useful tokens of the timed steps."""
    from zerotune.distributed import device as devices
    from zerotune.packing.work import work_of
    from zerotune.training.resolve import resolve

    folder = parsed.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    shared = ("model_name", "batch_size", "max_length", "lora_r", "precision", "random_init", "chat_template")
    flags = {name: getattr(parsed, name) for name in shared} | {"eval_fraction": 0, "no_shuffle": True}
    settings = request(flags | {"dataset_name": parsed.dataset_name}).checked()
    count = (parsed.warmup_steps + parsed.steps) * parsed.batch_size
    longest = min(parsed.longest or parsed.max_length, parsed.max_length)
    choose_rows(parsed.dataset_name, settings, count, longest, folder / "rows.jsonl")
    flags |= {
        "kernels": parsed.kernels,
        "dataset_name": str(folder / "rows.jsonl"),
        "bench_start": parsed.warmup_steps,
        "bench_steps": parsed.steps,
        "lr_scheduler": "constant",
        "warmup": 0,
        "weight_decay": 0,
        "gradient_checkpointing": "none" if parsed.no_checkpointing else "all",
    }
    device = devices.describe(devices.local_device(), parsed.ranks)
    job = resolve(request(flags, parsed.ranks), device, node_size=parsed.ranks)
    examples = job.corpus.examples(job.corpus.train)
    if job.corpus.kind not in ("single", "pair"):
        raise SystemExit("The comparison takes single answers or pairs.")
    if (has_pairs := job.corpus.kind == "pair") and any(len(example.sequences) > 2 for example in examples):
        raise SystemExit("TRL takes one sequence for each side of a pair, and this chat template makes more.")
    work = Workload(
        model=parsed.model_name,
        objective=job.objective.name,
        precision=job.setup.execution.precision,
        ranks=parsed.ranks,
        batch_size=parsed.batch_size,
        warmup_steps=parsed.warmup_steps,
        steps=parsed.steps,
        checkpointing=not parsed.no_checkpointing,
        lora_r=parsed.lora_r,
        random_init=parsed.random_init,
        max_length=parsed.max_length,
        learning_rate=job.settings.optimizer_spec.learning_rate,
        rows=[[sequence.as_lists() for sequence in example.sequences] for example in examples],
        has_pairs=has_pairs,
    )
    work.save(folder / "workload.json")
    timed, sizes = examples[parsed.warmup_steps * parsed.batch_size :], job.setup.sizes
    flops = sum(example.flops for example in work_of(timed, "flat", sizes))
    config = job.setup.deepspeed_config()
    trl_uses_deepspeed = trl_needs_deepspeed(job) if parsed.trl_engine == "auto" else parsed.trl_engine == "deepspeed"
    arena = Arena(work, flags, config, folder, job.device.is_gpu, flops, trl_uses_deepspeed, job.device.has_fp8)
    return arena, sum(example.tokens for example in timed)


def main() -> None:
    parsed = arguments()
    console.quiet_libraries()
    try:
        arena, tokens = prepare(parsed)
    except ZerotuneError as error:
        raise SystemExit(f"error: {error}") from None
    measured: list[Measurement] = []

    def write() -> tuple[str, bool]:
        peak_flops = statistics.median(arena.matmul_throughputs) * arena.work.ranks
        return write_results(arena.folder, arena.work, measured, tokens, peak_flops)

    def run(contenders: Contenders) -> list[Measurement]:
        results = []
        for name, contender in contenders.items():
            if result := contender(name):
                results.append(result)
                measured.append(result)
                write()  # A comparison that is stopped keeps what it has measured.
                print(f"{name}: {tokens / result.seconds:,.1f} tokens per second", flush=True)
        return results

    rivals = arena.ablations() if parsed.ablate else arena.trl_settings(parsed.micro_batches)
    spends_memory = not (parsed.no_checkpointing or parsed.always_checkpoint or parsed.ablate)
    for round in range(parsed.repeats):
        if not run(arena.ours()) or not (results := run(rivals)):
            raise SystemExit(f"The comparison needs a run of {OURS} and one of a rival.")
        if round == 0 and not parsed.ablate:
            fastest = min(results, key=lambda result: result.seconds).name
            rivals = {fastest: rivals[fastest]}
            run(arena.unsloth(parsed.micro_batches))
            run(arena.each_kernel(measured[0].kernels) if parsed.each_kernel else {})
            if spends_memory:
                run(arena.without_checkpointing(rivals))
            run({} if parsed.no_defaults else arena.at_defaults())
            run({} if parsed.no_baseline or any(len(row) > 1 for row in arena.work.rows) else arena.padded_baseline())
        if spends_memory:
            run(arena.without_checkpointing(arena.ours()))
    table, agree = write()
    print(f"\n{table}")
    if not agree:
        raise SystemExit("The losses disagree, so the contenders did not do the same work.")


if __name__ == "__main__":
    main()
