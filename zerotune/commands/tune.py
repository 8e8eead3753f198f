"""`zerotune tune`: find the fastest settings on this machine, and write them as files to train with."""

import shlex
from collections.abc import Sequence

from zerotune import console
from zerotune.commands import add_ranks, check_quickly, read_request
from zerotune.errors import ZerotuneError
from zerotune.settings.flags import Parser, given_values


def main(words: Sequence[str]) -> None:
    """Search for the fastest settings, print the trials, and write the chosen settings."""
    about = "Find the fastest settings by short runs here. --bench_steps defaults to 4."
    parsed, requested = read_request(add_ranks(Parser("tune", about)), words)
    check_quickly(requested)
    settings = requested.settings()
    options = settings.benchmarking
    window = {
        "bench_start": options.bench_start if options.bench_start >= 0 else 1,
        "bench_steps": options.bench_steps if "bench_steps" in settings.given else 4,
    }
    values = {name: value for name, value in given_values(parsed).items() if name not in window}

    from zerotune.distributed import device as devices
    from zerotune.planning.tuning import CLEAR_GAIN, MARGIN, Tuner
    from zerotune.training.resolve import resolve

    device = devices.describe(devices.local_device(), parsed.ranks)
    job = resolve(requested.changed(bench_start=None), device, parsed.ranks)
    job.corpus.announce(job.objective.name)
    tuner = Tuner(job, values, settings.output / "tune", window)
    best = tuner.search()
    if best.problem:
        raise ZerotuneError(f"no trial ran to its end. The first: {best.problem}")

    rows = [["Settings", "runs", "tokens per second", "x untuned", "peak memory", ""]]
    untuned = next(iter(tuner.trials.values())).tokens_per_second
    for trial in sorted(tuner.trials.values(), key=lambda trial: (bool(trial.problem), -trial.tokens_per_second)):
        if trial.problem:
            rows.append([str(trial.choice), "", "", "", "", trial.problem])
            continue
        # The untuned run may have run out of memory.
        ratio = f"{trial.tokens_per_second / untuned:.2f}" if untuned else ""
        figures = [str(len(trial.speeds)), f"{trial.tokens_per_second:,.0f}", ratio, console.size(trial.peak_memory)]
        rows.append([str(trial.choice), *figures, "chosen" if trial is best else ""])
    file = tuner.write(best.choice, settings.output / "tuned")
    console.say(
        f"\n{console.table(rows)}\n\nA change is taken if it is over {MARGIN - 1:.0%} faster. "
        f"A gain under {CLEAR_GAIN - 1:.0%} must also show in a second pair of runs.\n"
        "To train with the chosen settings:"
    )
    count_flag = "--num_gpus" if job.device.is_gpu else "--num_accelerators"
    console.say(f"  deepspeed {count_flag} {parsed.ranks} --module zerotune --config {shlex.quote(str(file))}")
