"""How long a save stalls training, and how much memory it takes, in the background and streamed."""

import argparse
import json
import re
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import zerotune
from bench.launch import launch

_SAVE_EVERY = 3


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(result: str, options: dict[str, Any]) -> None:
    """Runs on each rank."""
    steps: dict[int, dict[str, float]] = {}

    class Clock(zerotune.Hook):
        def before_step(self, step: int) -> None:
            self.started = time.perf_counter()
            if step > 1:
                steps[step - 1] |= {"stall": self.started - self.ended, "memory": _memory("VmHWM") - self.resident}

        def after_step(self, report: zerotune.StepReport) -> None:
            steps[report.step] = {"seconds": time.perf_counter() - self.started}
            Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of the resident memory.
            self.resident = _memory("VmRSS")
            self.ended = time.perf_counter()

        def close(self) -> None:
            Path(result).write_text(json.dumps(list(steps.values())))

    zerotune.train(hooks=[Clock()], **options)


def _saves(steps: list[dict[str, float]]) -> list[dict[str, float]]:
    """Every step trains on the same examples, so whatever the next two take beyond the usual is the save's cost."""
    saved = range(_SAVE_EVERY - 1, len(steps) - _SAVE_EVERY, _SAVE_EVERY)
    usual = statistics.median(steps[at]["seconds"] for at in range(_SAVE_EVERY - 1, len(steps), _SAVE_EVERY))
    return [
        steps[at] | {"lost": steps[at]["stall"] + steps[at + 1]["seconds"] + steps[at + 2]["seconds"] - 2 * usual}
        for at in saved
    ]


def _run(name: str, changes: dict[str, Any], parsed: argparse.Namespace) -> list[dict[str, float]]:
    home = parsed.output_dir / name
    shutil.rmtree(home / "run", ignore_errors=True)
    home.mkdir(parents=True, exist_ok=True)
    options = {"model_name": parsed.model_name, "dataset_name": parsed.dataset_name, "output_dir": str(home / "run")}
    options |= {"max_examples": parsed.ranks, "batch_size": parsed.ranks, "eval_fraction": 0, "keep_checkpoints": 1}
    options |= {"checkpoint_steps": _SAVE_EVERY, "max_steps": _SAVE_EVERY * (parsed.saves + 1), **changes}
    job = json.dumps([str(home / "steps.json"), options])
    if not launch(home / f"{name}.log", parsed.ranks, "bench.saving", "--measure", job):
        raise SystemExit(1)
    state = next((home / "run").glob("step_*/rank_0.safetensors")).stat().st_size
    shutil.rmtree(home / "run")
    return [save | {"memory": save["memory"] / state} for save in _saves(json.loads((home / "steps.json").read_text()))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--dataset_name", required=True, help="single answers; each rank trains on one of them")
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M", help="a hub id or a folder")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/saving"), help="on the disk to measure")
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--saves", type=int, default=3, help="timed saves per run")
    parser.add_argument("--repeats", type=int, default=2, help="rounds")
    parsed = parser.parse_args()
    contenders = {"background": {}, "streamed": {"background_save": False}}
    saves: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for _ in range(parsed.repeats):
        for name, changes in contenders.items():
            saves[name] += _run(name, changes, parsed)

    print("| Save | Stall in seconds | Seconds lost in all | Memory that the save allocates / state |")
    print("| --- | --- | --- | --- |")
    for name, measured in saves.items():
        stalls = [save["stall"] for save in measured]
        lost = statistics.median(save["lost"] for save in measured)
        memory = max(save["memory"] for save in measured)
        stall = f"{statistics.median(stalls):.2f} ({min(stalls):.2f} to {max(stalls):.2f})"
        print(f"| {name} | {stall} | {lost:.2f} | {memory:.1%} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*json.loads(sys.argv[2]))
    else:
        main()
