"""Profile mode: a chrome trace of a window of steps, on every rank, and a summary of where the time went."""

import json
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from typing_extensions import override

from zerotune import console, disk, ownership
from zerotune.hooks.base import Hook, StepReport
from zerotune.hooks.time_shares import STEP_SPANS, time_shares


class Profiler(Hook):
    """Traces the steps in `window` with PyTorch's profiler."""

    def __init__(self, folder: Path, window: range, rank: int, device: torch.device) -> None:
        self.path = folder / (f"trace_rank{rank}.json" if rank else "trace.json")
        self.window = window
        self.on_gpu = device.type == "cuda"
        self.profile: profile | None = None
        self.started = False

    @override
    def before_step(self, step: int) -> None:
        if step == self.window.start:
            activities = [ProfilerActivity.CPU]
            if self.on_gpu:
                activities.append(ProfilerActivity.CUDA)
            self.profile = profile(activities=activities)
            self.profile.start()
            self.profile.add_metadata(ownership.TRACE_MARK, "1")
            self.started = True

    @override
    def after_step(self, report: StepReport) -> None:
        if report.step == self.window[-1]:
            self.close()

    @override
    def close(self) -> None:
        """The trace is written also when the run ends inside the window."""
        if not self.started:
            console.notice(
                f"the run ended before step {self.window.start}, so there is no trace (lower --profile_start)"
            )
        trace = self.profile
        self.profile = None
        if trace is None:
            return
        trace.stop()
        ownership.make_way(self.path)
        with disk.replacing(self.path) as file:
            trace.export_chrome_trace(file.name)
        if console.is_first_rank():
            self._summarize(trace)

    def _summarize(self, trace: profile) -> None:
        cost = "self_device_time_total" if self.on_gpu else "self_cpu_time_total"
        operators = [operator for operator in trace.key_averages() if operator.key not in STEP_SPANS]
        operators.sort(key=lambda operator: -getattr(operator, cost))
        rows = []
        for operator in operators[:10]:
            rows.append([operator.key[:60], f"{operator.count:,}", f"{getattr(operator, cost) / 1e3:,.1f}"])
        console.say(console.table([["The ten costliest operators", "calls", "own ms"], *rows]))
        console.say(f"Wrote {self.path}. Open it in Perfetto or chrome://tracing.")
        if shares := time_shares(json.loads(self.path.read_bytes())["traceEvents"], self.on_gpu):
            rows = [[kind, f"{share:.1%}"] for kind, share in shares.items()]
            console.say(console.table([["Where the first rank's time went", "share"], *rows]))
