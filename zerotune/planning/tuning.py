"""Search the settings that change a run's speed and not its result, by short benchmark runs."""

import json
import math
import signal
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
from zerotune.planning import memory
from zerotune.planning.job import Job
from zerotune.redaction import without_credentials

MARGIN = 1.03
"""A change must be this much faster to be taken, or noise would choose."""
CLEAR_GAIN = 1.15
"""One run can be this much faster than another by chance, so a smaller gain must show in a second pair of runs."""
_BUCKETS = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "allgather_bucket_size")
_UNSET_IN_TRIALS = (
    "wandb_name",
    "wandb_project",
    "wandb_entity",
    "resume_from",
    "max_minutes",
    "max_steps",
    "profile_start",
)
_ERROR_PREFIX = "error: "


@dataclass(frozen=True)
class Choice:
    """One combination of the settings that are tuned."""

    budget: int
    checkpointed: int
    stage: int
    buckets: float = 1.0
    """A factor on DeepSpeed's bucket sizes."""

    def __str__(self) -> str:
        text = f"ZeRO-{self.stage}, {self.budget:,} tokens, gradient checkpointing on {self.checkpointed} layers"
        if self.buckets != 1:
            text += f", {self.buckets:g}x buckets"
        return text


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


def _why_it_failed(status: int, log: Path) -> str:
    text = log.read_text(errors="replace")
    # When the host runs out of memory, the kernel kills a process. On several ranks, only torchrun's log says so.
    if status == -signal.SIGKILL or "out of memory" in text or "SIGKILL" in text:
        return "out of memory"
    for line in text.splitlines():
        if line.startswith(_ERROR_PREFIX):
            return f"failed: {line.removeprefix(_ERROR_PREFIX)}"
    return f"failed: see {log}"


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
        zero = config.get("zero_optimization", {}) | {"stage": choice.stage}
        if choice.buckets != 1:
            untuned = self.job.setup.deepspeed_config()["zero_optimization"]
            for key in _BUCKETS:
                if key in untuned:
                    zero[key] = int(untuned[key] * choice.buckets)
        config["zero_optimization"] = zero
        json_file = stem.with_name(f"{stem.name}_deepspeed.json")
        yaml_file = stem.with_suffix(".yaml")
        chosen = {
            "deepspeed_config": str(json_file.absolute()),
            "micro_batch_tokens": choice.budget,
            "gradient_checkpointing": choice.checkpointed,
        }
        if self.job.scenario.has_frozen_weights:  # Otherwise stage 3 might give way to stage 2.
            chosen["shard_frozen_weights"] = "true" if choice.stage == 3 else "auto"
        replaced = (*chosen, *extras, "deepspeed")
        kept = {key: value for key, value in self.values.items() if key not in replaced}
        text = yaml.safe_dump(kept | chosen | extras, sort_keys=False)
        for path, content in ((json_file, disk.as_json(config)), (yaml_file, text.encode())):
            # An earlier result may have been edited. The trials' own files are in `home`.
            if not path.is_relative_to(self.home) and path.exists() and path.read_bytes() != content:
                ownership.move_aside(path)
            disk.write_bytes(path, content)
        return yaml_file

    def _fits(self, choice: Choice) -> bool:
        json_file = self.write(choice, self.home / "planned").with_name("planned_deepspeed.json")
        scenario = self.job.scenario.with_config(str(json_file)).with_execution(
            token_budget=choice.budget, checkpointed_layers=choice.checkpointed, shards_frozen_weights=True
        )
        return memory.fits(scenario)

    def _run(self, choice: Choice) -> Trial:
        """A trial has processes of its own, so that running out of memory ends the trial and not the search."""
        home = self.home / f"trial_{self.runs}"
        self.runs += 1
        quiet = {"output_dir": str(home), "report_to": "none", "push_to_hub": None}
        options = self.write(choice, home / "options", **quiet, **self.window, **dict.fromkeys(_UNSET_IN_TRIALS))
        ranks = self.job.settings.ranks
        command = [sys.executable]
        if ranks > 1:
            command += ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
        command += ["-m", "zerotune", "--config", str(options)]
        log = home / "log.txt"
        with log.open("w") as file:
            status = subprocess.run(command, stdout=file, stderr=file).returncode
        if status:
            return Trial(choice, problem=_why_it_failed(status, log))
        bench = json.loads((home / "bench.json").read_bytes())
        return Trial(
            choice,
            speeds=(bench["tokens_per_second"],),
            peak_memory=bench["peak_memory_bytes"],
            losses=tuple(line["loss"] for line in folder.read_metrics(home)),
        )

    def _has_dropout(self) -> bool:
        if self.job.settings.adapters.lora_dropout:
            return True
        if not self.job.objective.needs.dropout:
            return False
        # Families name their dropout rates differently, as in `attention_dropout` and `resid_pdrop`.
        config = self.job.setup.config.get_text_config().to_dict()
        return any("drop" in key and isinstance(value, float) and value != 0 for key, value in config.items())

    def _first_losses(self) -> tuple[float, ...]:
        """The losses of the first trial that has any. All later trials must repeat them."""
        for trial in self.trials.values():
            if trial.losses:
                return trial.losses
        return ()

    def _checked(self, trial: Trial) -> Trial:
        """With dropout on, another packing draws other masks, so only runs without it can be compared."""
        if self._has_dropout():
            return trial
        tolerance = LOSS_TOLERANCE[self.job.setup.execution.precision]
        expected_losses = self._first_losses() or trial.losses
        for expected, loss in zip(expected_losses, trial.losses, strict=False):
            if not math.isclose(expected, loss, rel_tol=tolerance, abs_tol=1e-3):
                return replace(trial, problem="its losses differ")
        return trial

    def _measure(self, choice: Choice) -> Trial:
        """One more run of the choice, whose speed joins those of its earlier runs."""
        # The first choice is the untuned run, which is the baseline and so runs whatever the plan says.
        worth_a_run = not self.trials or choice in self.trials or self._fits(choice)
        run = self._checked(self._run(choice)) if worth_a_run else Trial(choice, problem="would not fit")
        earlier = self.trials.get(choice, Trial(choice)).speeds
        label = f"{choice}, again" if earlier else str(choice)
        outcome = run.problem or f"{run.tokens_per_second:,.0f} tokens per second"
        console.say(f"{label}: {outcome}")
        self.trials[choice] = replace(run, speeds=earlier + run.speeds)
        return self.trials[choice]

    def attempt(self, choice: Choice) -> Trial:
        """The choice's trial, which is run now unless it has been already."""
        return self.trials.get(choice) or self._measure(choice)

    def is_faster(self, choice: Choice, than: Choice) -> bool:
        """A small gain counts only if it shows again when both are run once more."""
        trial = self.attempt(choice)
        best = self.attempt(than)
        if choice == than or trial.problem or best.problem:
            return bool(best.problem) and not trial.problem
        gain = trial.tokens_per_second / best.tokens_per_second
        if MARGIN < gain < CLEAR_GAIN:
            best = self._measure(than)
            trial = self._measure(choice)
            return not trial.problem and trial.speeds[-1] > MARGIN * best.speeds[-1]
        return gain > MARGIN

    def _with_other_checkpointing(self, best: Choice) -> Iterator[Choice]:
        """Fewer layers are faster, so try the fewest that fit, and safer counts only while the trials fail."""
        layers = self.job.setup.sizes.layers
        fewest = 0
        while fewest < layers and not self._fits(replace(best, checkpointed=fewest)):
            fewest += 1
        halfway = (fewest + layers + 1) // 2
        for count in (fewest, halfway, layers):
            choice = replace(best, checkpointed=count)
            yield choice
            if not self.attempt(choice).problem:
                return

    def _with_other_stages(self, best: Choice) -> Iterator[Choice]:
        settings = self.job.settings
        if settings.deepspeed.offloads("param") or settings.speed.shard_frozen_weights != "auto":
            return
        stage_with_whole_weights = 2 if best.stage == 3 else best.stage
        yield replace(best, stage=stage_with_whole_weights)
        yield replace(best, stage=3)

    def _with_other_budgets(self, best: Choice) -> Iterator[Choice]:
        computed = self.job.scenario.computed
        # A budget above a rank's share of the largest step changes nothing.
        share = max(computed.longest, math.ceil(computed.step_tokens.max() / self.job.settings.ranks))
        for larger in (2 * best.budget, 4 * best.budget):
            if larger // 2 < share:
                yield replace(best, budget=larger)
        yield replace(best, budget=max(1, min(best.budget, share) // 2))

    def _with_other_buckets(self, best: Choice) -> Iterator[Choice]:
        if self.job.settings.ranks > 1:
            yield replace(best, buckets=4.0)

    def search(self) -> Trial:
        """Tune one setting after another, starting from those that the run would use untuned.

        Returns the best trial.
        """
        execution = self.job.setup.execution
        stage = min(self.job.settings.deepspeed.stage, self.job.scenario.zero["stage"])
        best = Choice(execution.token_budget, execution.checkpointed_layers, stage)
        if self.attempt(best).problem.startswith("failed"):  # Unlike a lack of memory, no setting would fix this.
            return self.trials[best]
        for neighbours in (
            self._with_other_checkpointing,
            self._with_other_stages,
            self._with_other_budgets,
            self._with_other_buckets,
        ):
            for choice in neighbours(best):
                if self.is_faster(choice, than=best):
                    best = choice
        return self.trials[best]
