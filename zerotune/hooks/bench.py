"""Benchmark mode: time a window of steps, and write bench.json."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from typing_extensions import override

from zerotune import console, disk, ownership
from zerotune.formats import BenchResult
from zerotune.hooks.base import Hook, StepReport

FORMAT_VERSION = 1
_TERA = 1e12


@dataclass
class StepTimer(Hook):
    """Keeps the reports of the steps in `window`, and writes their statistics when the run ends."""

    path: Path
    window: range
    ranks: int
    peak_flops: float
    """The FLOPs per second of one device."""
    peak_is_rated: bool
    reference_seconds: float
    kernels: dict[str, str]
    reports: list[StepReport] = field(default_factory=list)

    @override
    def after_step(self, report: StepReport) -> None:
        if report.step in self.window:
            self.reports.append(report)

    def _result(self) -> BenchResult:
        reports = self.reports
        seconds = np.array([report.seconds for report in reports])

        def total(name: str) -> float:
            return float(sum(getattr(report, name) for report in reports))

        flops_per_device = total("flops") / seconds.sum() / self.ranks
        # These are the tokens that would have been computed without padding and without shared prefixes.
        unshared_tokens = total("shared_tokens") + total("computed_tokens") - total("padding_tokens")
        phase_seconds = {}
        for phase in reports[0].phase_seconds:
            phase_seconds[phase] = float(np.mean([report.phase_seconds[phase] for report in reports]))
        return {
            "format_version": FORMAT_VERSION,
            "steps": len(reports),
            "ranks": self.ranks,
            "seconds_per_step": {
                "mean": seconds.mean(),
                "median": np.median(seconds),
                "p95": np.percentile(seconds, 95),
            },
            "tokens_per_second": total("tokens") / seconds.sum(),
            "samples_per_second": total("samples") / seconds.sum(),
            "padding_fraction": total("padding_tokens") / total("computed_tokens"),
            "computed_tokens_per_second": total("computed_tokens") / seconds.sum(),
            "shared_fraction": total("shared_tokens") / unshared_tokens,
            "tflops_per_device": flops_per_device / _TERA,
            "mfu": flops_per_device / self.peak_flops,
            "peak_tflops_per_device": self.peak_flops / _TERA,
            "peak_tflops_source": "rated" if self.peak_is_rated else "measured",
            # These three count from the start of the run, so the last report covers the others.
            "peak_memory_bytes": reports[-1].peak_memory,
            "reserved_memory_bytes": reports[-1].reserved_memory,
            "allocator_retries": reports[-1].allocator_retries,
            "phase_seconds": phase_seconds,
            "reference_seconds": self.reference_seconds,
            "kernels": self.kernels,
        }

    @override
    def close(self) -> None:
        reports = self.reports
        if len(reports) < len(self.window):
            console.notice(f"the run ended after {len(reports)} of the {len(self.window)} steps to time")
        if not reports:
            return
        result = self._result()
        ownership.make_way(self.path)
        disk.write_json(self.path, result)
        console.say(f"Average iteration time = {result['seconds_per_step']['mean']:.6f}")
        console.say(
            f"{result['tokens_per_second']:,.0f} tokens per second, "
            f"MFU {result['mfu']:.1%} of the {result['peak_tflops_source']} peak, "
            f"padding {result['padding_fraction']:.2%}, shared tokens {result['shared_fraction']:.1%}, "
            f"peak memory {console.size(reports[-1].peak_memory)}. Wrote {self.path}"
        )
