"""zerotune against TRL and a padded baseline: same rows, model, ranks, precision and checkpointing, interleaved.

The first round tries each of TRL's settings, and the later rounds repeat its fastest.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from bench.launch import for_stock_collectives, launch
from bench.results import Measurement, write_results
from bench.workload import Workload, choose_rows
from zerotune import console
from zerotune.checkpoint.folder import read_metrics
from zerotune.errors import ZerotuneError
from zerotune.formats import Json
from zerotune.settings import resolve


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--dataset_name", required=True, help="single answers for SFT, or pairs for DPO")
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M", help="a hub id or a folder")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/compare"), help="for results.md, .json and .svg")
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--batch_size", type=int, default=8, help="a multiple of --ranks, which TRL needs")
    parser.add_argument("--warmup_steps", type=int, default=1, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=3, help="timed steps per run")
    parser.add_argument("--repeats", type=int, default=3, help="rounds")
    parser.add_argument("--max_length", type=int, default=2048, help="what the baseline pads to")
    parser.add_argument(
        "--longest", type=int, default=2048, help="take only rows whose sequences are under this many tokens"
    )
    parser.add_argument(
        "--micro_batches", type=int, nargs="+", help="TRL's to try; all that divide a rank's share if not given"
    )
    parser.add_argument("--lora_r", type=int, default=0, help="0 trains the whole model")
    parser.add_argument("--precision", default="auto", help="as zerotune's")
    parser.add_argument("--random_init", action="store_true", help="build the model from its config")
    parser.add_argument("--no_checkpointing", action="store_true", help="turn gradient checkpointing off")
    parser.add_argument("--no_baseline", action="store_true", help="leave the padded baseline out")
    parsed = parser.parse_args()
    if parsed.batch_size % parsed.ranks:
        parser.error("--batch_size must be a multiple of --ranks")
    return parsed


@dataclass
class Bench:
    work: Workload
    flags: Json
    folder: Path
    on_gpu: bool
    matmul_throughputs: list[float] = field(default_factory=list)

    def zerotune(self) -> Measurement:
        home = self.folder / "zerotune"
        (options := self.folder / "zerotune.yaml").write_text(json.dumps(self.flags | {"output_dir": str(home)}))
        if not launch(self.folder / "zerotune.log", self.work.ranks, "zerotune", "--config", options):
            raise SystemExit(1)
        bench, lines = json.loads((home / "bench.json").read_text()), read_metrics(home)
        self.matmul_throughputs.append(bench["peak_tflops_per_device"] * 1e12)
        seconds = sum(line["seconds"] for line in lines[self.work.warmup_steps :]) + bench["reference_seconds"]
        return Measurement("zerotune", seconds, bench["peak_memory_bytes"], [line["loss"] for line in lines])

    def peer(self, name: str, kind: str, *words: object) -> Measurement | None:
        log, output = self.folder / f"{name.replace(' ', '_')}.log", self.folder / "peer.json"
        files = (self.folder / "workload.json", self.folder / f"{kind}.json", output)
        if not launch(
            log, self.work.ranks, "bench.peer", kind, *files, *words, huge_pages="--own_allocator" not in words
        ):
            return None
        result = json.loads(output.read_text())
        seconds = sum(result["seconds"][self.work.warmup_steps :]) + result["reference_seconds"]
        return Measurement(name, seconds, result["peak_memory_bytes"], result["losses"])

    def trl_settings(self, micro_batches: list[int] | None) -> dict[str, list[object]]:
        share = self.work.batch_size // self.work.ranks
        sizes = micro_batches or [size for size in range(share, 0, -1) if share % size == 0]
        common: list[object] = []
        if self.on_gpu and importlib.util.find_spec("flash_attn"):
            common += ["--attention", "flash_attention_2"]
        if liger := self.on_gpu and importlib.util.find_spec("liger_kernel"):
            common += ["--liger"]
        settings = {f"TRL padded, micro-batch {size}": ["--micro_batch", size] for size in sizes}
        if not self.work.has_pairs:
            settings[f"TRL padding-free, micro-batch {sizes[0]}"] = ["--micro_batch", sizes[0], "--padding_free"]
        return {f"{name}, Liger" if liger else name: [*words, *common] for name, words in settings.items()}


def write_peer_configs(config: Json, on_gpu: bool, folder: Path) -> None:
    del config["managed_gradient_accumulation"]
    if not on_gpu:
        config["zero_optimization"] |= for_stock_collectives()
    (folder / "padded.json").write_text(json.dumps(config))
    auto = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    (folder / "trl.json").write_text(json.dumps(config | auto))


def prepare(parsed: argparse.Namespace) -> tuple[Bench, list[int], list[float]]:
    """Also each step's useful tokens and necessary FLOPs, which are the same whoever runs it."""
    from zerotune.distributed import device as devices
    from zerotune.plan.job import prepare as prepare_job

    folder = parsed.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    shared = ("model_name", "batch_size", "max_length", "lora_r", "precision", "random_init")
    flags = {name: getattr(parsed, name) for name in shared} | {"eval_fraction": 0, "no_shuffle": True}
    settings = resolve(flags | {"dataset_name": parsed.dataset_name})
    count = (parsed.warmup_steps + parsed.steps) * parsed.batch_size
    choose_rows(parsed.dataset_name, settings, count, min(parsed.longest, parsed.max_length), folder / "rows.jsonl")
    flags |= {
        "dataset_name": str(folder / "rows.jsonl"),
        "bench_start": parsed.warmup_steps,
        "bench_steps": parsed.steps,
        "lr_scheduler": "constant",
        "warmup": 0,
        "weight_decay": 0,
        "gradient_checkpointing": "none" if parsed.no_checkpointing else "all",
    }
    device = devices.describe(devices.local_device(), parsed.ranks)
    job = prepare_job(resolve(flags, parsed.ranks), device, node_size=parsed.ranks)
    examples = job.corpus.examples(job.corpus.train)
    if job.corpus.kind not in ("single", "pair"):
        raise SystemExit("The comparison takes single answers or pairs.")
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
    )
    work.save(folder / "workload.json")
    on_gpu = job.device.is_gpu
    write_peer_configs(job.setup.deepspeed_config(), on_gpu, folder)
    return (
        Bench(work, flags, folder, on_gpu),
        [example.tokens for example in examples],
        list(map(job.setup.sizes.flops, examples)),
    )


def main() -> None:
    parsed = arguments()
    console.quiet_libraries()
    try:
        bench, tokens, flops = prepare(parsed)
    except ZerotuneError as error:
        raise SystemExit(f"error: {error}") from None
    work, first = bench.work, bench.work.warmup_steps * bench.work.batch_size
    settings = bench.trl_settings(parsed.micro_batches)
    measured: list[Measurement] = []

    def keep(measurement: Measurement | None) -> None:
        if measurement:
            measured.append(measurement)
            print(f"{measurement.name}: {sum(tokens[first:]) / measurement.seconds:,.1f} tokens/s", flush=True)

    for round in range(parsed.repeats):
        keep(bench.zerotune())
        for name, words in settings.items():
            keep(bench.peer(name, "trl", *words))
        if not (ran := [run for run in measured if run.name in settings]):
            raise SystemExit("TRL ran with none of its settings.")
        fastest = min(ran, key=lambda run: run.seconds).name
        settings = {fastest: settings[fastest]}
        if round == 0 and not bench.on_gpu:  # as its users run it: slower, and in less memory
            keep(bench.peer(f"{fastest}, default allocator", "trl", *settings[fastest], "--own_allocator"))
        if round == 0 and not work.has_pairs and not parsed.no_baseline:
            keep(bench.peer(f"padded to {work.max_length}", "padded"))
        peak = statistics.median(bench.matmul_throughputs) * work.ranks
        table, agree = write_results(bench.folder, work, measured, sum(tokens[first:]), sum(flops[first:]) / peak)
    print(f"\n{table}")
    if not agree:
        raise SystemExit("The losses disagree, so the contenders did not do the same work.")


if __name__ == "__main__":
    main()
