"""Run every comparison with TRL on this machine, and write the one table of docs/performance.md.

A comparison that has finished on this commit is not run again, so an interrupted table can be continued.
With --only, the other rows stay on the page, under the commit and the machine that they were measured with.
"""

import argparse
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.results import OURS
from zerotune.formats import Json

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_GENERATED = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
_COMPARE = "bench.compare --steps 2 --no_baseline --no_defaults --always_checkpoint"
_GRPO = "bench.grpo --steps 1 --no_continuous_batching"
_HEADER = (
    "| Workload | Speedup | Seconds per step, zerotune | Seconds per step, TRL "
    "| Peak GiB per rank, zerotune and TRL | TRL's fastest setting |",
    "| --- " * 6 + "|",
)

COMPARISONS = {
    "SFT on tool-calling chats": (
        f"{_COMPARE} --dataset_name DATA/stock_toolcall_training.jsonl --batch_size 16 --micro_batches 8"
    ),
    "SFT on code instructions": f"{_COMPARE} --dataset_name DATA/codegen-instruct.json --micro_batches 4",
    "LoRA on code instructions": (
        f"{_COMPARE} --dataset_name DATA/codegen-instruct.json --lora_r 16 --no_checkpointing --micro_batches 4 1"
    ),
    "DPO on Orca pairs": f"{_COMPARE} --dataset_name DATA/validation.jsonl --batch_size 4 --longest 500",
    "GRPO, prompts of 350 tokens and completions of 32": f"{_GRPO} --micro_batches 4",
    "GRPO, prompts of 30 tokens and completions of 256": (
        f"{_GRPO} --micro_batches 8 --prompt_length 30 --max_completion_length 256 --random_init"
    ),
    "GRPO, three turns with tools behind a system prompt of 1,000 tokens": f"{_GRPO} --agent --micro_batches 2",
}


class Rounds(NamedTuple):
    """One contender's figures, with an entry for each round."""

    step_seconds: np.ndarray
    gib: np.ndarray


def contenders(results: Json) -> dict[str, Rounds]:
    """Read the results.json of `bench.compare` or of `bench.grpo`."""
    figures: dict[str, list[tuple[float, float]]] = {}
    if isinstance(results["runs"], dict):
        for name, runs in results["runs"].items():
            # The first step of each run warms up.
            figures[name] = [(np.mean(run["seconds"][1:]), run["peak_memory_bytes"] / 2**30) for run in runs]
    else:
        for run in results["runs"]:
            seconds = run["seconds"] / results["steps"]
            figures.setdefault(run["name"], []).append((seconds, run["peak_memory_bytes"] / 2**30))
    return {name: Rounds(*np.array(rounds).T) for name, rounds in figures.items()}


def _seconds(rounds: Rounds) -> str:
    seconds = rounds.step_seconds
    if len(seconds) == 1:
        return f"{seconds[0]:.1f}"
    return f"{np.median(seconds):.1f} ({seconds.min():.1f} to {seconds.max():.1f})"


def row(workload: str, results: Json) -> str:
    """zerotune against the setting of TRL's that won the first round, and was therefore repeated."""
    rivals = contenders(results)
    ours = rivals.pop(OURS)
    setting = min(rivals, key=lambda name: rivals[name].step_seconds[0])
    theirs = rivals[setting]
    speedup = np.median(theirs.step_seconds) / np.median(ours.step_seconds)
    cells = [
        workload,
        f"**{speedup:.1f}x**",
        _seconds(ours),
        _seconds(theirs),
        f"{np.median(ours.gib):.1f} and {np.median(theirs.gib):.1f}",
        setting.removeprefix("TRL").lstrip(", "),
    ]
    return f"| {' | '.join(cells)} |"


def updated(tables: str, caption: str, new_rows: dict[str, str]) -> str:
    """The page's tables with these rows, which are given by workload. Rows with the same caption share a table."""
    rows: dict[str, tuple[str, str]] = {}
    earlier_caption = ""
    for line in tables.splitlines():
        if line.startswith("Commit "):
            earlier_caption = line
        elif line.startswith("| "):
            rows[line.split("|")[1].strip()] = (earlier_caption, line)
    rows |= {workload: (caption, line) for workload, line in new_rows.items()}
    by_caption: dict[str, list[str]] = {}
    for workload in COMPARISONS:
        if workload in rows:
            its_caption, line = rows[workload]
            by_caption.setdefault(its_caption, []).append(line)
    return "\n".join("\n".join([title, "", *_HEADER, *lines, ""]) for title, lines in by_caption.items())


def _output(*command: str) -> str:
    return subprocess.run(command, cwd=_PAGE.parent, capture_output=True, text=True, check=True).stdout.strip()


def _machine() -> str:
    facts = {fact["field"]: fact["data"] for fact in json.loads(_output("lscpu", "--json"))["lscpu"]}
    return f"{facts['CPU(s):']} threads of an {facts['Model name:']} (family {facts['CPU family:']})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder with the datasets of docs/performance.md")
    parser.add_argument("--only", metavar="TEXT", help="run the rows whose workload has this text, even if finished")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/table"), help="for each comparison's raw runs")
    parser.add_argument("--repeats", type=int, default=1, help="rounds; with several, a cell has the median and range")
    parsed = parser.parse_args()
    chosen = {workload: command for workload, command in COMPARISONS.items() if (parsed.only or "") in workload}
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(COMPARISONS)}")
    if parsed.data is None and any("DATA" in command for command in chosen.values()):
        parser.error("these rows need the folder with the datasets")
    commit = _output("git", "describe", "--always", "--dirty")
    runs = "one run per setting" if parsed.repeats == 1 else f"the median and range of {parsed.repeats} runs"
    caption = f"Commit {commit} against TRL {metadata.version('trl')}, on {_machine()}, with {runs}:"
    rows = {}
    for workload, command in chosen.items():
        folder = parsed.output_dir / f"{commit}-{parsed.repeats}" / re.sub(r"\W+", "-", workload)
        if parsed.only or not (folder / "finished").exists():
            words = [word.replace("DATA", str(parsed.data)) for word in command.split()]
            words += ["--repeats", str(parsed.repeats), "--output_dir", str(folder)]
            subprocess.run([sys.executable, "-m", *words], check=True)
            (folder / "finished").touch()
        rows[workload] = row(workload, json.loads((folder / "results.json").read_text()))
    page = _PAGE.read_text()
    [earlier] = _GENERATED.findall(page)
    table = updated(earlier, caption, rows)
    _PAGE.write_text(_GENERATED.sub(lambda _: table, page))
    print(table)


if __name__ == "__main__":
    main()
