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
from zerotune.formats import BenchResult, ImageReference, Json, LoggedGroup, RunRecord, SavedSample
from zerotune.hooks.rewards import EVAL_REWARD, in_reward_terms
from zerotune.objectives.base import MEAN_REWARD
from zerotune.report import charts
from zerotune.report.confusion import ShownConfusion, read_confusion
from zerotune.settings import Settings

_SAMPLES_SHOWN = 50
_MOST_SECONDS_SHOWN = 120
"""A longer time is shown in minutes."""
_SUMMARIZED_FIRST = {MEAN_REWARD: "Reward", EVAL_REWARD: "Eval reward"}
_BEST_OF = {EVAL_REWARD: ("Best eval reward", max), "eval_loss": ("Best eval loss", min)}
_SUMMARIZED = {
    "loss": "Loss",
    "eval_loss": "Eval loss",
    "eval_accuracy": "Eval accuracy",
    "eval_macro_f1": "Eval macro F1",
    "eval_mean_token_accuracy": "Eval token accuracy",
    "eval_perplexity": "Eval perplexity",
}


def _adapter(settings: Settings) -> str:
    spec = settings.model_spec
    kind = "QLoRA" if spec.load_in_4bit else "LoRA"
    lora = spec.new_lora
    if lora:
        targets = ", ".join(lora.targets) or "all linear layers"
        return f"{kind}, rank {lora.rank}, alpha {lora.alpha:g}, on {targets}"
    if spec.stored_lora:
        return f"{kind}, continued from {spec.stored_lora}"
    return "none"


def _some_rollouts(path: Path) -> list[Json]:
    if not ownership.is_ours(path):
        return []
    # What follows the last newline is either empty or a line that a kill has cut short.
    lines = path.read_bytes().split(b"\n")[:-1]
    rollouts = list(map(json.loads, lines))
    if not rollouts:
        return []
    middle = len(rollouts) // 2
    steps = {rollouts[0]["step"], rollouts[middle]["step"], rollouts[-1]["step"]}
    return [rollout for rollout in rollouts if rollout["step"] in steps]


def _some_groups(path: Path) -> list[LoggedGroup]:
    if not ownership.is_ours(path):
        return []
    with path.open("rb") as file:
        lines = [line for line in file if line.endswith(b"\n")]  # A kill may have cut the last one short.
    if not lines:
        return []
    positions = sorted({0, len(lines) // 2, len(lines) - 1})
    return [json.loads(lines[position]) for position in positions]


def _metric_rows(lines: list[Json], titles: dict[str, str]) -> dict[str, str]:
    """Each metric's first and last value, and the best of the one that ranks the checkpoints."""
    rows = {}
    for key, title in titles.items():
        steps, values = charts.series(lines, key)
        if not values:
            continue
        rows[title] = f"{console.metric(values[0])} → {console.metric(values[-1])}"
        if key in _BEST_OF:
            best_title, choose = _BEST_OF[key]
            best = choose(values)
            rows[best_title] = f"{console.metric(best)} at step {steps[values.index(best)]:,}"
    return rows


def _read_bench(path: Path, record: RunRecord) -> BenchResult | None:
    # A benchmark keeps its other files in a subfolder if its output folder holds a training run.
    for file in (path / ownership.BENCH, path.parent / ownership.BENCH):
        if ownership.is_ours(file):
            is_benchmark = record["options"]["bench_start"] >= 0
            return json.loads(file.read_bytes()) if is_benchmark else None
    return None


def _read_samples(path: Path) -> dict[int, list[SavedSample]]:
    """Each epoch's samples, in the order of the epochs."""
    samples = {}
    for file in path.glob(f"{ownership.SAMPLES}/*.jsonl"):
        match = re.fullmatch(r"samples_epoch_(\d+)", file.stem)
        if match and ownership.is_ours(file):
            epoch = int(match[1])
            samples[epoch] = [json.loads(line) for line in file.read_bytes().splitlines()]
    return dict(sorted(samples.items()))


def _speed_rows(steps: list[Json]) -> dict[str, str]:
    seconds = sum(line["seconds"] for line in steps)
    tokens = sum(line["tokens"] for line in steps)
    peak_memory = max(line["peak_memory_bytes"] for line in steps)
    duration = f"{seconds:.1f} s"
    if seconds > _MOST_SECONDS_SHOWN:
        duration = f"{seconds / 60:,.1f} min"
    return {
        "Time in steps": duration,
        "Tokens per second": f"{tokens / seconds:,.0f}",
        "Peak memory per rank": console.size(peak_memory),
    }


def _bench_rows(bench: BenchResult) -> dict[str, str]:
    statistics = [f"{name} {seconds:.3f} s" for name, seconds in bench["seconds_per_step"].items()]
    return {
        "Benchmark: time per step": ", ".join(statistics),
        "Benchmark: tokens per second": f"{bench['tokens_per_second']:,.0f}",
        "Benchmark: MFU": f"{bench['mfu']:.1%} of the {bench['peak_tflops_source']} peak",
        "Benchmark: padding": f"{bench['padding_fraction']:.2%}",
    }


@dataclass(frozen=True)
class RunFiles:
    """The files of one output folder."""

    name: str
    record: RunRecord
    lines: list[Json]
    """Those of metrics.jsonl, without the losses that stand for rewards."""
    bench: BenchResult | None
    samples: dict[int, list[SavedSample]]
    rollouts: list[Json]
    """Those of the first, the middle and the last step. They are shown for a run that has no groups."""
    groups: list[LoggedGroup]
    """Those of the first, the middle and the last step."""
    confusion: ShownConfusion | None

    @classmethod
    def read(cls, path: Path, name: str) -> "RunFiles":
        """Read the folder at `path`. The page calls the run `name`."""
        record = folder.read_run(path)
        if not record:
            raise UserError(f"{path} is not a run's folder: it has no {ownership.RUN}, and no subfolder has one.")
        return cls(
            name=name,
            record=record,
            lines=[in_reward_terms(line) for line in folder.read_metrics(path)],
            bench=_read_bench(path, record),
            samples=_read_samples(path),
            rollouts=_some_rollouts(path / ownership.ROLLOUTS),
            groups=_some_groups(path / ownership.GROUPS),
            confusion=read_confusion(path, record["options"]["keep_best"]),
        )

    def summary(self) -> dict[str, str]:
        """The rows of the table at the top of the page."""
        options = self.record["options"]
        settings = Settings.recorded(self.record)
        hardware = self.record["hardware"]
        devices = f"{hardware['ranks']} × {hardware['device']}, {options['precision']}"
        if options.get("fp8"):
            devices += " with fp8 matmuls"
        steps = [line for line in self.lines if "loss" in line]
        planned = self.record.get("planned_steps")
        progress = f"{len(steps):,} of {planned or self.record['steps']:,}"
        if planned:  # Only a run that has stopped early records it.
            progress += ", stopped early"
        rows = _metric_rows(self.lines, _SUMMARIZED_FIRST)
        rows |= {
            "Model": options["model_name"],
            "Data": "\n".join(settings.data.dataset_name),
            "Objective": str(settings.make_objective()),
            "Learning rate": f"{options['learning_rate']:g}, {options['lr_scheduler']}, "
            f"batch size {options['batch_size']}",
            "Adapter": _adapter(settings),
            "Hardware": devices,
            "Forward pass": self.record["model"]["path"],
            "Kernels": console.pairs(self.record["model"].get("kernels", {})) or "not recorded",
            "Trainable parameters": f"{self.record['model']['trainable']:,}",
            "Steps": progress,
        }
        rows |= _metric_rows(self.lines, _SUMMARIZED)
        if steps:
            rows |= _speed_rows(steps)
        if self.bench:
            rows |= _bench_rows(self.bench)
        return rows

    def sources(self) -> list[tuple[str, Counts]]:
        """The name and the counts of each file or split."""
        as_counts = TypeAdapter(Counts).validate_python
        return [(source["name"], as_counts(source)) for source in self.record["data"]["sources"]]

    def options(self) -> Json:
        """Every option, including those that did not exist yet when the run was made."""
        return Settings.recorded(self.record).as_json()

    def sample_rows(self) -> dict[str, list[str]]:
        """Each prompt's response in each epoch. The starting model may have answered other prompts."""
        epochs = []
        for rows in self.samples.values():
            epochs.append({row["prompt"]: row["response"] for row in rows})
        # The last epoch's prompts come first, so that they are the ones to be shown if there are too many.
        prompts: dict[str, None] = {}
        for responses in reversed(epochs):
            prompts |= dict.fromkeys(responses)
        table = {}
        for prompt in list(prompts)[:_SAMPLES_SHOWN]:
            table[prompt] = [responses.get(prompt, "") for responses in epochs]
        return table

    def sample_images(self) -> dict[str, list[ImageReference]]:
        """The images of each prompt. Their labels are in its text, so no two prompts differ only in them."""
        return {row["prompt"]: row.get("images", []) for rows in self.samples.values() for row in rows}
