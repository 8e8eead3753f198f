"""A run's files, as the tables of the report."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from zerotune import console, ownership
from zerotune.checkpoint import folder
from zerotune.data.counts import Counts
from zerotune.errors import UserError
from zerotune.formats import BenchResult, Json, RunRecord
from zerotune.objectives.base import MEAN_REWARD
from zerotune.report import charts
from zerotune.settings import Settings

_SAMPLES_SHOWN = 50
_SUMMARIZED = {
    "loss": "Loss",
    "eval_loss": "Eval loss",
    MEAN_REWARD: "Reward",
    "eval_reward": "Eval reward",
    "eval_accuracy": "Eval accuracy",
    "eval_mean_token_accuracy": "Eval token accuracy",
    "eval_perplexity": "Eval perplexity",
}


def _adapter(settings: Settings) -> str:
    spec = settings.model_spec
    kind = "QLoRA" if spec.load_in_4bit else "LoRA"
    if lora := spec.new_lora:
        return f"{kind}, rank {lora.rank}, alpha {lora.alpha:g}, on {', '.join(lora.targets) or 'all linear layers'}"
    return f"{kind}, continued from {spec.stored_lora}" if spec.stored_lora else "none"


def _some_rollouts(path: Path) -> list[Json]:
    lines = path.read_bytes().split(b"\n")[:-1] if ownership.is_ours(path) else []
    rollouts = list(map(json.loads, lines))
    steps = {rollouts[index]["step"] for index in (0, len(rollouts) // 2, -1)} if rollouts else set()
    return [rollout for rollout in rollouts if rollout["step"] in steps]


@dataclass(frozen=True)
class RunFiles:
    """The files of one output folder."""

    name: str
    record: RunRecord
    lines: list[Json]
    bench: BenchResult | None
    samples: dict[int, list[dict[str, str]]]
    rollouts: list[Json]
    """Those of the first, the middle and the last step."""

    @classmethod
    def read(cls, path: Path, name: str) -> "RunFiles":
        """Read the folder at `path`. The page calls the run `name`."""
        if not (record := folder.read_run(path)):
            raise UserError(f"{path} is not a run's folder: it has no {ownership.RUN}.")
        bench = next(
            (file for file in (path / ownership.BENCH, path.parent / ownership.BENCH) if ownership.is_ours(file)), None
        )
        measured = bench is not None and record["options"]["bench_start"] >= 0
        samples = {
            int(epoch.group(1)): [json.loads(line) for line in file.read_bytes().splitlines()]
            for file in path.glob(f"{ownership.SAMPLES}/*.jsonl")
            if (epoch := re.fullmatch(r"samples_epoch_(\d+)", file.stem)) and ownership.is_ours(file)
        }
        return cls(
            name,
            record,
            folder.read_metrics(path),
            json.loads(bench.read_bytes()) if bench and measured else None,
            dict(sorted(samples.items())),
            _some_rollouts(path / ownership.ROLLOUTS),
        )

    def summary(self) -> dict[str, str]:
        """The rows of the table at the top of the page."""
        options, hardware = self.record["options"], self.record["hardware"]
        steps = [line for line in self.lines if "loss" in line]
        settings, planned = Settings.recorded(self.record), self.record.get("planned_steps")
        rows = {
            "Model": options["model_name"],
            "Data": "\n".join(settings.data.dataset_name),
            "Objective": str(settings.make_objective()),
            "Learning rate": f"{options['learning_rate']:g}, {options['lr_scheduler']}, "
            f"batch size {options['batch_size']}",
            "Adapter": _adapter(settings),
            "Hardware": f"{hardware['ranks']} × {hardware['device']}, {options['precision']}"
            + (" with fp8 matmuls" if options.get("fp8") else ""),
            "Forward pass": self.record["model"]["path"],
            "Kernels": console.pairs(self.record["model"].get("kernels", {})) or "not recorded",
            "Trainable parameters": f"{self.record['model']['trainable']:,}",
            "Steps": f"{len(steps):,} of {planned or self.record['steps']:,}" + ", stopped early" * bool(planned),
        }
        for key, title in _SUMMARIZED.items():
            if values := charts.series(self.lines, key)[1]:
                rows[title] = f"{console.metric(values[0])} → {console.metric(values[-1])}"
        if steps:
            seconds = sum(line["seconds"] for line in steps)
            rows["Time in steps"] = f"{seconds / 60:,.1f} min" if seconds > 120 else f"{seconds:.1f} s"
            rows["Tokens per second"] = f"{sum(line['tokens'] for line in steps) / seconds:,.0f}"
            rows["Peak memory per rank"] = console.size(max(line["peak_memory_bytes"] for line in steps))
        if bench := self.bench:
            rows["Benchmark: time per step"] = ", ".join(
                f"{name} {value:.3f} s" for name, value in bench["seconds_per_step"].items()
            )
            rows["Benchmark: tokens per second"] = f"{bench['tokens_per_second']:,.0f}"
            rows["Benchmark: MFU"] = f"{bench['mfu']:.1%} of the {bench['peak_tflops_source']} peak"
            rows["Benchmark: padding"] = f"{bench['padding_fraction']:.2%}"
        return rows

    def sources(self) -> list[tuple[str, Counts]]:
        """The name and the counts of each file or split."""
        return [
            (source["name"], TypeAdapter(Counts).validate_python(source)) for source in self.record["data"]["sources"]
        ]

    def options(self) -> Json:
        """Every option, including those that did not exist yet when the run was made."""
        return Settings.recorded(self.record).as_json()

    def sample_rows(self) -> dict[str, list[str]]:
        """Each prompt's response in each epoch. The starting model may have answered other prompts."""
        epochs = [{row["prompt"]: row["response"] for row in rows} for rows in self.samples.values()]
        prompts = list(dict.fromkeys(prompt for epoch in reversed(epochs) for prompt in epoch))
        return {prompt: [epoch.get(prompt, "") for epoch in epochs] for prompt in prompts[:_SAMPLES_SHOWN]}
