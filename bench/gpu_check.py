"""For a GPU host with no network: the `gpu` tests, then the comparison on random models of real shapes.

It makes its own configs, tokenizer and data. `--tiny` rehearses every step on a CPU.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from bench.synthetic import write_data, write_model

PARTS = {  # shape, data, LoRA's rank, batch a rank
    "sft-1b": ("1b", "answers", 0, 32),
    "dpo-1b": ("1b", "pairs", 0, 16),
    "sft-8b": ("8b", "answers", 16, 16),
    "dpo-8b": ("8b", "pairs", 16, 8),
}


def run_part(part: str, parsed: argparse.Namespace) -> int:
    if part == "tests":
        return subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"]).returncode
    shape, data, lora_r, batch = PARTS[part]
    folder, batch = parsed.output_dir / part, 2 if parsed.tiny else batch
    write_model(folder / "model", "tiny" if parsed.tiny else shape)
    write_data(folder / "data.jsonl", data == "pairs", 8 if parsed.tiny else 200)
    flags = {
        "model_name": folder / "model",
        "dataset_name": folder / "data.jsonl",
        "output_dir": folder,
        "lora_r": lora_r,
    }
    flags |= {
        "ranks": parsed.ranks,
        "batch_size": batch * parsed.ranks,
        "repeats": parsed.repeats,
        "warmup_steps": 2,
        "steps": 2 if parsed.tiny else 6,
    }
    line = [
        sys.executable,
        "-m",
        "bench.compare",
        "--random_init",
        *(f"--{name}={value}" for name, value in flags.items()),
    ]
    sizes = [batch] if parsed.tiny else [batch, batch // 4]
    baseline = ["--no_baseline"] if shape == "8b" else []
    return subprocess.run([*line, *baseline, "--micro_batches", *map(str, sizes)]).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of tests, {', '.join(PARTS)}; all by default")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/gpu-check"))
    parsed = parser.parse_args()
    if unknown := set(parsed.parts) - {"tests", *PARTS}:
        parser.error(f"no such part: {', '.join(unknown)}")
    if failed := [part for part in parsed.parts or ["tests", *PARTS] if run_part(part, parsed)]:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
