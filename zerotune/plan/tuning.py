"""Search the settings that change a run's speed and not its result, by short benchmark runs."""

import json
import math
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from zerotune import console, disk, ownership
from zerotune.checkpoint import folder
from zerotune.formats import Json
from zerotune.options import deepspeed_json
from zerotune.options.resolved import LOSS_TOLERANCE
from zerotune.plan import memory
from zerotune.plan.job import Job
from zerotune.redaction import without_credentials

MARGIN = 1.03
"""A change must be this much faster to be taken, or noise would choose."""
CLEAR_GAIN = 1.15
"""One run can be this much faster than another by chance, so a smaller gain must show in a second pair of runs."""
_BUCKETS = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "allgather_bucket_size")


@dataclass(frozen=True)
class Choice:
    """One combination of the settings that are tuned."""

    budget: int
    checkpointed: int
    stage: int
    buckets: float = 1.0
    """A factor on DeepSpeed's bucket sizes."""

    def __str__(self) -> str:
        buckets = f", {self.buckets:g}x buckets" if self.buckets != 1 else ""
        return (
            f"ZeRO-{self.stage}, {self.budget:,} tokens, gradient checkpointing on {self.checkpointed} layers{buckets}"
        )


@dataclass(frozen=True)
class Trial:
    """What the benchmark runs of one choice have measured."""

    choice: Choice
    speeds: tuple[float, ...] = ()
    """Tokens per second, in each run."""
    peak_memory: int = 0
    losses: tuple[float, ...] = ()
    problem: str = ""

    @property
    def tokens_per_second(self) -> float:
        return statistics.fmean(self.speeds or [0])


@dataclass
class Tuner:
    """Runs the trials of one job, in subfolders of `home`."""

    job: Job
    values: Json
    """The options that the user gave. Every trial, and the result, keeps all of them that are not tuned."""
    home: Path
    window: dict[str, int]
    trials: dict[Choice, Trial] = field(default_factory=dict)
    runs: int = 0

    def write(self, choice: Choice, stem: Path, **extras: object) -> Path:
        """Write the choice as a YAML file and a DeepSpeed JSON, and return the YAML file's path."""
        given = deepspeed_json.load(self.job.settings.deepspeed.file)
        config = without_credentials(given)
        if config != given and not stem.is_relative_to(self.home):
            console.notice("the tuned DeepSpeed JSON leaves out the keys and passwords that are in yours")
        zero = config["zero_optimization"] = config.get("zero_optimization", {}) | {"stage": choice.stage}
        if choice.buckets != 1:
            untuned = self.job.setup.deepspeed_config()["zero_optimization"]
            zero |= {key: int(untuned[key] * choice.buckets) for key in _BUCKETS if key in untuned}
        json_file, yaml_file = stem.with_name(f"{stem.name}_deepspeed.json"), stem.with_suffix(".yaml")
        chosen = {
            "deepspeed_config": str(json_file.absolute()),
            "micro_batch_tokens": choice.budget,
            "gradient_checkpointing": choice.checkpointed,
        }
        if self.job.scenario.has_frozen_weights:  # Otherwise stage 3 might give way to stage 2.
            chosen["shard_frozen_weights"] = "true" if choice.stage == 3 else "auto"
        kept = {key: value for key, value in self.values.items() if key not in (*chosen, *extras, "deepspeed")}
        text = yaml.safe_dump(kept | chosen | extras, sort_keys=False)
        for path, content in ((json_file, disk.as_json(config)), (yaml_file, text.encode())):
            # An earlier result may have been edited. The trials' own files are in `home`.
            if not path.is_relative_to(self.home) and path.exists() and path.read_bytes() != content:
                ownership.move_aside(path)
            disk.write_bytes(path, content)
        return yaml_file

    def _fits(self, choice: Choice) -> bool:
        name = self.write(choice, self.home / "planned").with_name("planned_deepspeed.json")
        scenario = self.job.scenario.with_config(str(name))
        changes = {"token_budget": choice.budget, "checkpointed_layers": choice.checkpointed}
        return memory.fits(scenario.with_execution(**changes, shards_frozen_weights=True))

    def _run(self, choice: Choice) -> Trial:
        """A trial has processes of its own, so that running out of memory ends the trial and not the search."""
        home, self.runs = self.home / f"trial_{self.runs}", self.runs + 1
        unused = dict.fromkeys(
            ("wandb_name", "wandb_project", "wandb_entity", "resume_from", "max_minutes", "max_steps", "profile_start")
        )
        quiet = {"output_dir": str(home), "report_to": "none", "push_to_hub": None}
        options = self.write(choice, home / "options", **quiet, **self.window, **unused)
        ranks = self.job.settings.ranks
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
        with (log := home / "log.txt").open("w") as file:
            status = subprocess.run(
                [sys.executable, *launcher, "-m", "zerotune", "--config", options], stdout=file, stderr=file
            ).returncode
        if status:
            text = log.read_text(errors="replace")
            starved = status == -9 or "out of memory" in text or "SIGKILL" in text
            errors = [line for line in text.splitlines() if line.startswith("error: ")]
            return Trial(
                choice, problem="out of memory" if starved else f"failed: {errors[0][7:] if errors else f'see {log}'}"
            )
        bench = json.loads((home / "bench.json").read_bytes())
        return Trial(
            choice,
            (bench["tokens_per_second"],),
            bench["peak_memory_bytes"],
            tuple(line["loss"] for line in folder.read_metrics(home)),
        )

    def _checked(self, trial: Trial) -> Trial:
        """With dropout on, another packing draws other masks, so only runs without it can be compared."""
        precision, config = self.job.setup.execution.precision, self.job.setup.config.get_text_config().to_dict()
        dropouts = [
            value
            for key, value in config.items()
            if "drop" in key and isinstance(value, float) and self.job.objective.needs.dropout
        ]
        first = next((earlier.losses for earlier in self.trials.values() if earlier.losses), trial.losses)
        same = (
            math.isclose(a, b, rel_tol=LOSS_TOLERANCE[precision], abs_tol=1e-3)
            for a, b in zip(first, trial.losses, strict=False)
        )
        return (
            trial
            if any(dropouts) or self.job.settings.adapters.lora_dropout or all(same)
            else replace(trial, problem="its losses differ")
        )

    def _measure(self, choice: Choice) -> Trial:
        """One more run of the choice, whose speed joins those of its earlier runs."""
        worth_a_run = not self.trials or choice in self.trials or self._fits(choice)
        run = self._checked(self._run(choice)) if worth_a_run else Trial(choice, problem="would not fit")
        earlier = self.trials.get(choice, Trial(choice)).speeds
        outcome = run.problem or f"{run.tokens_per_second:,.0f} tokens per second"
        console.say(f"{choice}{', again' if earlier else ''}: {outcome}")
        self.trials[choice] = replace(run, speeds=earlier + run.speeds)
        return self.trials[choice]

    def attempt(self, choice: Choice) -> Trial:
        """The choice's trial, which is run now unless it has been already."""
        return self.trials.get(choice) or self._measure(choice)

    def is_faster(self, choice: Choice, than: Choice) -> bool:
        """A small gain counts only if it shows again when both are run once more."""
        trial, best = self.attempt(choice), self.attempt(than)
        if choice == than or trial.problem or best.problem:
            return bool(best.problem) and not trial.problem
        gain = trial.tokens_per_second / best.tokens_per_second
        if MARGIN < gain < CLEAR_GAIN:
            best, trial = self._measure(than), self._measure(choice)
            return not trial.problem and trial.speeds[-1] > MARGIN * best.speeds[-1]
        return gain > MARGIN

    def _neighbours(self, best: Choice, axis: str) -> Iterator[Choice]:
        layers, json, computed = self.job.setup.sizes.layers, self.job.settings.deepspeed, self.job.scenario.computed
        if axis == "checkpointed":  # Fewer is faster, so try the fewest that fit, and then safer counts.
            fewest = next((count for count in range(layers) if self._fits(replace(best, checkpointed=count))), layers)
            for count in (fewest, (fewest + layers + 1) // 2, layers):
                yield replace(best, checkpointed=count)
                if not self.attempt(replace(best, checkpointed=count)).problem:
                    return
        elif axis == "budget":  # A budget above a rank's share of the largest step changes nothing.
            share = max(computed.longest, math.ceil(computed.step_tokens.max() / self.job.settings.ranks))
            yield from (replace(best, budget=more) for more in (2 * best.budget, 4 * best.budget) if more // 2 < share)
            yield replace(best, budget=max(1, min(best.budget, share) // 2))
        elif axis == "stage" and not json.offloads("param") and self.job.settings.speed.shard_frozen_weights == "auto":
            whole = 2 if best.stage == 3 else best.stage
            yield from (replace(best, stage=stage) for stage in (whole, 3))
        elif axis == "buckets" and self.job.settings.ranks > 1:
            yield replace(best, buckets=4.0)

    def search(self) -> Trial:
        """Tune one setting after another, starting from those that the run would use untuned.

        Returns the best trial.
        """
        execution = self.job.setup.execution
        stage = min(self.job.settings.deepspeed.stage, self.job.scenario.zero["stage"])
        best = Choice(execution.token_budget, execution.checkpointed_layers, stage)
        if not self.attempt(best).problem.startswith("failed"):
            for axis in ("checkpointed", "stage", "budget", "buckets"):
                for choice in self._neighbours(best, axis):
                    best = choice if self.is_faster(choice, than=best) else best
        return self.trials[best]
