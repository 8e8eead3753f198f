"""Let the device choose its kernels: check each against the plain one, time those that agree, and keep the fastest."""

import contextlib
import functools
import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from pydantic import TypeAdapter
from torch import Tensor

from zerotune import console, disk
from zerotune.distributed import device as devices
from zerotune.distributed import meters
from zerotune.distributed.ranks import Ranks
from zerotune.errors import WriteFailed, first_line
from zerotune.formats import KernelChoice
from zerotune.version import VERSION

Trial = Callable[[], Sequence[Tensor]]
"""It runs one kernel on the same inputs every time, and returns the outputs and the gradients. It has no collective."""

_TIMED_RUNS = 7
_PACKAGES = ("torch", "triton", "transformers", "peft", "flash-attn", "flash-attn-3", "flash-attn-4", "fla-core")
_TIMES = TypeAdapter(dict[str, float])


def close(ours: Tensor, theirs: Tensor, precision: torch.dtype | None = None) -> bool:
    """Whether two results differ only by rounding. A different computation would be off by far more.

    `precision` is the dtype that they were computed in, if that is not their own.
    """
    tolerance = 1e-3
    if (precision or theirs.dtype) != torch.float32:
        tolerance = 0.1
    elif theirs.is_cuda:  # Its fp32 matmuls use TF32.
        tolerance = 2e-2
    if ours.shape != theirs.shape:
        return False
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())


class Chooser(Protocol):
    """Whatever decides among kernels."""

    @property
    def runs_trials(self) -> bool:
        """If not, the trials' inputs need not be made."""

    def allows(self, kernel: str) -> bool:
        """Whether the options let this kernel take part."""

    def choose(self, part: str, shapes: object, trials: Mapping[str, Trial]) -> str:
        """The name of the kernel to use for this part of the model.

        The first trial is the plain kernel, and the others are in the order of their expected speed, best first.
        `shapes` is whatever else their speed depends on, as JSON.
        """

    def withdraw(self, kernel: str, reason: str) -> None:
        """Go back to the plain kernel wherever this one was chosen."""


@dataclass(frozen=True)
class AssumingChooser:
    """Takes the kernel that is expected to win, and runs nothing. It is for models that hold no values."""

    allowed: Collection[str]
    choices: dict[str, KernelChoice] = field(default_factory=dict)
    """It stays empty."""
    runs_trials = False

    def allows(self, kernel: str) -> bool:
        """See `Chooser`."""
        return kernel in self.allowed

    def choose(self, part: str, shapes: object, trials: Mapping[str, Trial]) -> str:
        """See `Chooser`."""
        plain, *candidates = trials
        return next(filter(self.allows, candidates), plain)

    def withdraw(self, kernel: str, reason: str) -> None:
        """It keeps no record."""


@functools.cache
def _versions() -> dict[str, object]:
    versions: dict[str, object] = {"zerotune": VERSION, "cudnn": torch.backends.cudnn.version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _cache_file(key: str) -> Path:
    return disk.cache_folder() / "kernels" / f"{key}.json"


def _cached_times(key: str) -> dict[str, float]:
    """A file that is missing or damaged only means that the kernels are timed again."""
    with contextlib.suppress(OSError, ValueError):
        return _TIMES.validate_json(_cache_file(key).read_bytes())
    return {}


def _cache_times(key: str, seconds: dict[str, float]) -> None:
    with contextlib.suppress(OSError, WriteFailed):
        disk.write_json(_cache_file(key), seconds)


@dataclass
class MeasuringChooser:
    """Runs the trials on this rank's device. All ranks make the same calls, and reach the same choices."""

    ranks: Ranks
    precision: torch.dtype
    """The dtype that the model computes in."""
    allowed: Collection[str]
    is_timed: bool
    """If not, the first kernel that agrees with the plain one is chosen."""
    recorded: Mapping[str, KernelChoice] = field(default_factory=dict)
    """The choices of the run that is being resumed, by their keys."""
    choices: dict[str, KernelChoice] = field(default_factory=dict)
    _plain_kernels: dict[str, str] = field(default_factory=dict)
    runs_trials = True

    def allows(self, kernel: str) -> bool:
        """See `Chooser`."""
        return kernel in self.allowed

    def choose(self, part: str, shapes: object, trials: Mapping[str, Trial]) -> str:
        """See `Chooser`. A kernel that fails, disagrees or is slower than the plain one gets a notice."""
        plain, *others = trials
        candidates = list(filter(self.allows, others))
        key = self._key(part, shapes, [plain, *candidates])
        seconds: dict[str, float] = {}
        earlier = self.recorded.get(key)
        if earlier:
            # Kernels differ in their rounding, so a resumed run keeps its own, whatever is faster by now.
            seconds = earlier["seconds"]
            candidates = [name for name in candidates if name == earlier["kernel"]]
        elif self.is_timed and candidates:
            # One rank reads the cache for all, since the nodes' caches may differ and all must run the same trials.
            seconds = self.ranks.on_first(lambda: _cached_times(key))
            candidates = self._faster(candidates, plain, seconds)

        candidates = self._agreeing(candidates, plain, trials)
        contenders = [plain, *candidates]
        has_all_times = all(name in seconds for name in contenders)
        if self.is_timed and candidates and not earlier and not has_all_times:
            seconds = seconds | self._times({name: trials[name] for name in contenders})
            self.ranks.on_first(lambda: _cache_times(key, seconds))
            candidates = self._faster(candidates, plain, seconds)

        # Without times all candidates tie, and `min` takes the first, which is the one that is expected to win.
        kernel = min(candidates, key=lambda name: seconds.get(name, 0.0), default=plain)
        self.choices[key] = {"part": part, "kernel": kernel, "seconds": seconds}
        self._plain_kernels[key] = plain
        return kernel

    def withdraw(self, kernel: str, reason: str) -> None:
        """See `Chooser`."""
        for key, choice in self.choices.items():
            if choice["kernel"] == kernel:
                choice["kernel"] = self._plain_kernels[key]
                console.notice(f"the {kernel} kernel is not used, because it {reason}")

    def _key(self, part: str, shapes: object, names: list[str]) -> str:
        # The slowest rank's time counts, so the key names every kind of device in the run.
        names_by_rank = self.ranks.gather(devices.describe(self.ranks.device).name)
        device_names = sorted(set(names_by_rank))
        facts = [part, shapes, names, self.is_timed, str(self.precision), device_names, _versions()]
        digest = xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())
        # The nodes of a cluster may have different versions, and all ranks must find the same record.
        return self.ranks.gather(digest)[0]

    def _agreeing(self, candidates: list[str], plain: str, trials: Mapping[str, Trial]) -> list[str]:
        """Those that run, and give the plain kernel's results, on every rank. This also compiles them."""
        expected = functools.cache(trials[plain])
        agreeing = []
        for name in candidates:
            problem = None
            try:
                pairs = zip(trials[name](), expected(), strict=True)
                if not all(close(ours, theirs, self.precision) for ours, theirs in pairs):
                    problem = "gives wrong results on this device"
            except Exception as error:
                problem = f"does not run here: {first_line(error)}"
            # A kernel that fails on one rank is dropped on all of them, so that they keep making the same choices.
            problem = self.ranks.first_of(problem)
            if problem:
                console.notice(f"the {name} kernel is not used, because it {problem}")
            else:
                agreeing.append(name)
        return agreeing

    def _times(self, trials: Mapping[str, Trial]) -> dict[str, float]:
        """The median seconds of each trial on the slowest rank. They take turns, since a GPU's clock speed drifts."""
        runs: dict[str, list[float]] = {name: [] for name in trials}
        for _ in range(_TIMED_RUNS):
            for name, trial in trials.items():
                meters.synchronize(self.ranks.device)
                start = time.perf_counter()
                trial()
                meters.synchronize(self.ranks.device)
                runs[name].append(time.perf_counter() - start)
        medians = {name: statistics.median(times) for name, times in runs.items()}
        # Every training step waits for the slowest rank, so it is that rank's time that counts.
        medians_by_rank = self.ranks.gather(medians)
        slowest = {}
        for name in trials:
            slowest[name] = max(rank_medians[name] for rank_medians in medians_by_rank)
        return slowest

    @staticmethod
    def _faster(candidates: list[str], plain: str, seconds: Mapping[str, float]) -> list[str]:
        """Leave out those that are known to be slower than the plain kernel."""
        plain_seconds = seconds.get(plain, torch.inf)
        faster = []
        for name in candidates:
            if name in seconds and seconds[name] >= plain_seconds:
                console.notice(
                    f"the {name} kernel is not used, because it takes {1e3 * seconds[name]:.2f} ms here, where {plain} "
                    f"takes {1e3 * seconds[plain]:.2f} ms"
                )
            else:
                faster.append(name)
        return faster
