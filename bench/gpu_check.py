"""Check a GPU host that has no network: first every CUDA path once, then speed and memory at real model shapes.

It makes its own configs, tokenizer and data. Every part runs even if another fails, and each adds its results to one
JSON file and one Markdown page. The first part takes at most ten minutes. `--tiny` rehearses all of it on a CPU.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.synthetic import write_data, write_model
from zerotune import disk
from zerotune.hardware import known_gpu

Results = dict[str, Any]
_PACKAGES = (
    "torch",
    "deepspeed",
    "transformers",
    "peft",
    "bitsandbytes",
    "trl",
    "liger_kernel",
    "unsloth",
    "triton",
    "flash_attn",
    "flash_attn_3",
    "flash_attn_4",
    "fla_core",
)
_TEST_SECONDS, _FIRST_SECONDS, _PART_SECONDS, _SECONDS_TO_STOP = 240, 580, 460, 10
_PLAN_TOLERANCE = 0.1
_DECODING_TARGET = 10_000
"""Tokens per second for the 8B model with 256 episodes, on an H100."""
_OFFLOAD_TARGET = 0.05
"""The most that activation offloading may add to a step's time at 128K tokens."""


class Workload(NamedTuple):
    shape: str
    pairs: bool
    lora_r: int
    examples_per_rank: int
    system_prompt: int = 0
    """The tokens that all rows start with."""


COMPARISONS = {
    "sft-1b": Workload("1b", False, 0, 32),
    "dpo-1b": Workload("1b", True, 0, 16),
    "shared-1b": Workload("1b", False, 0, 32, system_prompt=1000),
    "sft-8b": Workload("8b", False, 16, 32),
    "dpo-8b": Workload("8b", True, 16, 8),
}
PARTS = ("first", "tests", "defaults-8b", *COMPARISONS, "grpo-1b", "distill-1b", "decode-8b", "long-8b", "images-2b")
_IN_FIRST = ("tests", "sft-8b")
_UNCHECKPOINTED_FROM = 70 << 30
"""The bytes of GPU memory in which TRL trains these models without gradient checkpointing."""


def run_until(deadline: float, commands: dict[Path, Sequence[object]]) -> list[bool]:
    """Run Python commands side by side, each into its log. At the deadline they are interrupted, then killed."""
    processes = []
    for log, words in commands.items():
        with log.open("w") as file:
            line = [sys.executable, *map(str, words)]
            processes.append(subprocess.Popen(line, stdout=file, stderr=file, start_new_session=True))
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(max(0, deadline - time.monotonic()))
        return [process.poll() == 0 for process in processes]
    finally:
        for process in processes:
            process.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _failure(log: Path, deadline: float) -> str:
    cause = "ran out of time" if time.monotonic() > deadline else "failed"
    return f"{log.stem} {cause}. The end of {log}:\n{log.read_text(errors='replace')[-1500:]}"


def run_tests(folder: Path, parsed: argparse.Namespace, deadline: float) -> Results:
    """The tests' models are tiny, so several processes share the GPU."""
    pytest = ["-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", *["--gpu-tests-on-cpu"] * parsed.tiny]
    if not run_until(deadline, {(listing := folder / "collecting.log"): [*pytest, "--collect-only"]})[0]:
        return {"failures": [_failure(listing, deadline)]}
    names = [line for line in listing.read_text().splitlines() if line.startswith("tests/") and "::" in line]
    count = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    reports = [folder / f"group_{index}.xml" for index in range(count)]
    for report in reports:
        report.unlink(missing_ok=True)
    commands: dict[Path, Sequence[object]] = {
        report.with_suffix(".log"): [*pytest, "--tb=short", f"--junitxml={report}", *names[index::count]]
        for index, report in enumerate(reports)
    }
    run_until(deadline, commands)

    outcomes = dict.fromkeys((name.partition("::")[2] for name in names), "did not finish")
    details = {}
    for case in (case for report in reports if report.exists() for case in ElementTree.parse(report).iter("testcase")):
        if (name := case.get("name", "")) in outcomes:
            problem = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
            outcomes[name] = "passed" if problem is None else problem.tag
            details[name] = "" if problem is None else (problem.text or "")[-1500:]
    failures = [
        f"{name}: {outcome}\n{details.get(name, '')}"
        for name, outcome in outcomes.items()
        if outcome not in ("passed", "skipped")
    ]
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes.values()).items())
    return {"tests": outcomes, "table": [f"Tests: {counts}."], "failures": failures}


def _write_workload(work: Workload, folder: Path, parsed: argparse.Namespace) -> list[str]:
    """Returns the flags that name it."""
    write_model(folder / "model", "tiny" if parsed.tiny else work.shape)
    write_data(folder / "data.jsonl", work.pairs, 8 if parsed.tiny else 200, system_prompt=work.system_prompt)
    flags = {
        "model_name": folder / "model",
        "dataset_name": folder / "data.jsonl",
        "output_dir": folder,
        "lora_r": work.lora_r,
        "batch_size": parsed.ranks * (2 if parsed.tiny else work.examples_per_rank),
    }
    return ["--random_init", *(f"--{name}={value}" for name, value in flags.items())]


def run_defaults(folder: Path, parsed: argparse.Namespace, deadline: float) -> Results:
    """Llama-8B LoRA as a user would start it: its speed, its memory against the plan, and a profile."""
    flags = _write_workload(Workload("8b", False, 16, 64), folder, parsed)
    train = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={parsed.ranks}", "-m", "zerotune"]
    commands = {
        "plan": ["-m", "zerotune", "plan", "--json", f"--ranks={parsed.ranks}", "--max_steps=12"],
        "benchmark": [*train, "--bench_start=2", "--bench_steps=10"],
        "profile": [*train, "--profile_start=2", "--profile_steps=1"],
    }
    for name, words in commands.items():
        if not run_until(deadline, {(log := folder / f"{name}.log"): [*words, *flags]})[0]:
            return {"failures": [_failure(log, deadline)]}
    plan = json.loads(next(line for line in (folder / "plan.log").read_text().splitlines() if line.startswith("{")))
    bench = json.loads((folder / "bench.json").read_bytes())
    # A GPU's measured peak counts tensors alone.
    planned = plan["peak_memory_bytes"] - plan["memory_bytes"]["runtime"] * torch.cuda.is_available()
    error = planned / bench["peak_memory_bytes"] - 1
    is_off = abs(error) > _PLAN_TOLERANCE and not parsed.tiny
    return {
        "plan": plan,
        "benchmark": bench,
        "memory_plan_error": error,
        "table": [f"{bench['tokens_per_second']:,.0f} tokens per second. The memory plan is {error:+.0%} off."],
        "profile": (folder / "profile.log").read_text().partition("The ten costliest")[2].splitlines()[1:],
        "failures": [f"the memory plan is {error:+.0%} off the measured peak"] * is_off,
    }


def run_comparison(work: Workload, folder: Path, parsed: argparse.Namespace, deadline: float) -> Results:
    """SFT with LoRA is the case that most people run, so it is also timed with each kernel on and off."""
    sizes = [2] if parsed.tiny else [work.examples_per_rank // 2, work.examples_per_rank // 4]
    has_room = parsed.tiny or torch.cuda.get_device_properties(0).total_memory >= _UNCHECKPOINTED_FROM
    words = ["-m", "bench.compare", *_write_workload(work, folder, parsed), "--micro_batches", *sizes]
    words += ["--max_length", 2048 + work.system_prompt, "--no_defaults"]
    words += ["--no_checkpointing" if has_room else "--always_checkpoint"]
    words += ["--ranks", parsed.ranks, "--repeats", parsed.repeats, "--warmup_steps=2", "--steps=4"]
    if work.shape == "8b":
        words.append("--no_baseline")
    if work.lora_r and not work.pairs:
        words.append("--each_kernel")
    return _compared(words, folder, deadline)


def run_first(folder: Path, parsed: argparse.Namespace, start: float, patience: int) -> Results:
    """The tests, and then the 8B LoRA comparison in the time that remains."""
    for name in _IN_FIRST:
        (folder / name).mkdir(exist_ok=True)
    tests = run_tests(folder / "tests", parsed, start + _TEST_SECONDS * patience)
    deadline = start + _FIRST_SECONDS * parsed.repeats * patience
    comparison = run_comparison(COMPARISONS["sft-8b"], folder / "sft-8b", parsed, deadline)
    table = [*tests.get("table", []), "", *comparison.get("table", [])]
    return tests | comparison | {"table": table, "failures": tests["failures"] + comparison["failures"]}


def run_grpo(folder: Path, parsed: argparse.Namespace, deadline: float) -> Results:
    write_model(folder / "model", "tiny" if parsed.tiny else "1b")
    words: list[object] = [
        "-m",
        "bench.grpo",
        "--model_name",
        folder / "model",
        "--output_dir",
        folder,
        "--random_init",
    ]
    prompts, length = (1, 4) if parsed.tiny else (8, 128)
    words += ["--batch_size", prompts * parsed.ranks, "--max_completion_length", length]
    words += ["--ranks", parsed.ranks, "--repeats", parsed.repeats, "--micro_batches", 8 if parsed.tiny else 16]
    return _compared(words, folder, deadline)


def run_distillation(folder: Path, parsed: argparse.Namespace, deadline: float) -> Results:
    """The time of a step with a teacher's probabilities, against that of an SFT step on the same rows."""
    flags = _write_workload(COMPARISONS["sft-1b"], folder, parsed)
    train = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={parsed.ranks}", "-m", "zerotune"]
    results: Results = {"failures": []}
    vocabulary = AutoConfig.from_pretrained(folder / "model").vocab_size
    write_model(teacher := folder / "teacher", "tiny", vocab_size=vocabulary)  # Its size does not affect the steps.
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(teacher)).save_pretrained(teacher)
    for name, words in {"sft": [], "distill": [f"--teacher_model={teacher}"]}.items():
        command = [*train, *flags, *words, "--bench_start=2", "--bench_steps=6"]
        if not run_until(deadline, {(log := folder / f"{name}.log"): command})[0]:
            return {"failures": [_failure(log, deadline)]}
        results[name] = json.loads((folder / "bench.json").read_bytes())
    ratio = results["distill"]["seconds_per_step"]["mean"] / results["sft"]["seconds_per_step"]["mean"]
    return results | {"table": [f"A distillation step takes {ratio:.2f} times as long as an SFT step."]}


def run_decoding(folder: Path, parsed: argparse.Namespace, deadline: float) -> Results:
    """The sampler on one GPU, with 32 groups of 8 episodes. Only an H100 is held to the target."""
    shape, length = ("tiny", 8) if parsed.tiny else ("8b", 512)
    words: list[object] = ["-m", "bench.decode", "--model_name", shape, "--output_dir", folder]
    words += ["--prompts", 32, "--num_generations", 8, "--prompt_length", length, "--new_tokens", length]
    results = _compared([*words, "--repeats", parsed.repeats], folder, deadline)
    if parsed.tiny or "tokens_per_second" not in results:
        return results
    results["table"] += ["", f"The target on an H100 is {_DECODING_TARGET:,} tokens per second."]
    if results["kernel"] != "flex" or not results["uses_graphs"]:
        results["failures"].append("the sampler does not run FlexAttention under a CUDA graph")
    speed = results["tokens_per_second"]["zerotune"]
    is_h100 = known_gpu(torch.cuda.get_device_name(0)) == known_gpu("h100")
    if is_h100 and speed < _DECODING_TARGET:
        results["failures"].append(f"{speed:,.0f} tokens per second miss the target of {_DECODING_TARGET:,}")
    return results


def run_long_context(folder: Path, parsed: argparse.Namespace, deadline: float) -> Results:
    """Llama-8B LoRA on rows of 128K tokens on one GPU, with and without activation offloading."""
    shape, tokens, tile = ("tiny", 256, 64) if parsed.tiny else ("8b", 131072, 16384)
    words: list[object] = ["-m", "bench.long_context", "--shape", shape, "--tokens", tokens, "--tile", tile]
    words += ["--lora_r", 16, "--repeats", parsed.repeats, "--output_dir", folder]
    results = _compared([*words, "--variants", "tiles", "tiles and offload"], folder, deadline)
    if "variants" not in results:
        return results
    cost = results["variants"]["tiles and offload"]["seconds"] / results["variants"]["tiles"]["seconds"] - 1
    results["table"] += ["", f"Offloading costs {cost:+.1%}. The target is at most {_OFFLOAD_TARGET:.0%}."]
    if cost > _OFFLOAD_TARGET and not parsed.tiny:
        results["failures"].append(f"offloading costs {cost:.1%}, which misses the target of {_OFFLOAD_TARGET:.0%}")
    return results


def run_images(folder: Path, parsed: argparse.Namespace, deadline: float) -> Results:
    """SFT, DPO and GRPO with LoRA on Qwen3-VL-2B's architecture, against TRL at one micro-batch size."""
    words: list[object] = ["-m", "bench.images", "--output_dir", folder, "--lora_r", 16, "--zero_stages"]
    words += ["--ranks", parsed.ranks, "--repeats", parsed.repeats]
    if parsed.tiny:
        words += ["--model=tiny", "--image_tokens=6", "--answer_tokens=4", "--steps=1", "--micro_batches=2"]
        words += ["--batch_size", 2 * parsed.ranks, "--prompts", parsed.ranks]
    else:
        words += ["--model=2b", "--warmup_steps=2", "--steps=4", "--micro_batches=8"]
        words += ["--batch_size", 16 * parsed.ranks, "--prompts", 4 * parsed.ranks]
    return _compared(words, folder, deadline)


def _compared(words: Sequence[object], folder: Path, deadline: float) -> Results:
    (file := folder / "results.json").unlink(missing_ok=True)
    has_passed = run_until(deadline, {(log := folder / "comparison.log"): words})[0]
    results: Results = {"failures": [] if has_passed else [_failure(log, deadline)]}
    if file.exists():
        results |= json.loads(file.read_bytes()) | {"table": (folder / "results.md").read_text().splitlines()}
    return results


def run_part(part: str, parsed: argparse.Namespace) -> Results:
    (folder := parsed.output_dir / part).mkdir(parents=True, exist_ok=True)
    start, patience = time.monotonic(), 10 if parsed.tiny else 1
    if part == "first":
        results = run_first(folder, parsed, start, patience)
    elif part == "tests":
        results = run_tests(folder, parsed, start + _TEST_SECONDS * patience)
    elif part in COMPARISONS:
        results = run_comparison(COMPARISONS[part], folder, parsed, start + _PART_SECONDS * parsed.repeats * patience)
    else:
        run = {
            "defaults-8b": run_defaults,
            "grpo-1b": run_grpo,
            "distill-1b": run_distillation,
            "decode-8b": run_decoding,
            "long-8b": run_long_context,
            "images-2b": run_images,
        }[part]
        results = run(folder, parsed, start + _PART_SECONDS * parsed.repeats * patience)
    return {
        "passed": not results["failures"],
        "seconds": round(time.monotonic() - start),
        "ranks": parsed.ranks,
        **results,
    }


def _host() -> Results:
    installed = {
        package.name.lower().replace("-", "_"): package.version for package in importlib.metadata.distributions()
    }
    return {
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "cuda": torch.version.cuda,
        "packages": {name: installed.get(name) for name in _PACKAGES},
    }


def _page(host: Results, parts: Results) -> str:
    """The results as Markdown, to be read or pasted into a report."""
    packages = ", ".join(f"{name} {version}" for name, version in host["packages"].items() if version)
    lines = [f"# {', '.join(host['gpus']) or 'No GPU'}", "", f"CUDA {host['cuda']}, {packages}."]
    for part, results in parts.items():
        verdict = "passed" if results["passed"] else "FAILED"
        lines += ["", f"## {part}: {verdict} in {results['seconds']} s with --ranks {results['ranks']}", ""]
        lines += results.get("table", [])
        lines += [f"\nFailed: {failure.splitlines()[0]}" for failure in results["failures"]]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--ranks", type=int, default=1, help="for the parts after the tests")
    parser.add_argument("--repeats", type=int, default=1, help="rounds of each comparison")
    parser.add_argument("--tiny", action="store_true", help="rehearse on a CPU, with tiny models")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/gpu-check"))
    parsed = parser.parse_args()
    if unknown := set(parsed.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if not (parsed.tiny or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU here. `python -m bench.gpu_check --tiny` rehearses the check on a CPU")

    file, host, failures = parsed.output_dir / "results.json", _host(), []
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    parts = earlier["parts"] if earlier.get("host") == host else {}
    for part in parsed.parts or [part for part in PARTS if part not in _IN_FIRST]:
        parts[part] = results = run_part(part, parsed)
        disk.write_json(file, {"format_version": 1, "host": host, "parts": parts})
        disk.write_bytes(file.with_suffix(".md"), _page(host, parts).encode())
        print(f"{part}: {'passed' if results['passed'] else 'FAILED'} in {results['seconds']} s", flush=True)
        print(*results.get("table", []), *results.get("profile", []), sep="\n", flush=True)
        failures += [f"{part}: {failure}" for failure in results["failures"]]
    print(f"Wrote {file} and {file.with_suffix('.md')}")
    if failures:
        raise SystemExit("\n\n".join([*failures, f"{len(failures)} failed."]))


if __name__ == "__main__":
    main()
