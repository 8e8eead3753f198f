"""How long preparing data takes, and in how much memory: at two sizes, from the cache, and in TRL."""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from zerotune import console

_WORDS = "how what why does a the cat river engine city poem number of in to make find small quickly green water light"


def write_rows(path: Path, count: int) -> None:
    """Short rows, of about 35 tokens, all different."""
    rng, words = random.Random(0), _WORDS.split()
    with path.open("w") as file:
        for index in range(count):
            prompt, completion = (" ".join(rng.choices(words, k=rng.randint(8, 20))) for _ in range(2))
            file.write(json.dumps({"prompt": f"{index}: {prompt}?\n", "completion": f"{completion}."}) + "\n")


def zerotune_seconds(model: str, path: Path) -> float:
    from zerotune.data.corpus import load_corpus
    from zerotune.data.tokenizer import load_tokenizer
    from zerotune.settings import Settings

    settings = Settings.of({"model_name": model, "dataset_name": str(path)})
    tokenizer = load_tokenizer(settings.model_spec)
    started = time.perf_counter()
    load_corpus(settings.data_spec, tokenizer).summary()
    return time.perf_counter() - started


def trl_seconds(model: str, path: Path, processes: int | None) -> float:
    import datasets
    import trl
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    stand_in = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", hidden_size=8, num_attention_heads=1, num_hidden_layers=1, intermediate_size=8)
    )
    args = trl.SFTConfig(path.parent / "trl", use_cpu=True, bf16=False, report_to=[], dataset_num_proc=processes)
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        data = datasets.Dataset.from_json(str(path), cache_dir=cache)
        trl.SFTTrainer(stand_in, args, train_dataset=data, processing_class=tokenizer)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M", help="whose tokenizer to use")
    parser.add_argument("--rows", type=int, default=50_000, help="the smaller size; the larger is ten times that")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)  # each is measured in a process of its own
    parsed = parser.parse_args()
    console.quiet_libraries()
    if parsed.one:
        who, path = parsed.one[0], Path(parsed.one[1])
        seconds = (
            zerotune_seconds(parsed.model_name, path)
            if who.startswith("zerotune")
            else trl_seconds(parsed.model_name, path, os.cpu_count() if "all" in who else None)
        )
        print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))
        return
    table = [["", "rows", "file", "seconds", "rows/s", "peak memory"]]
    with tempfile.TemporaryDirectory() as scratch:
        small, large = parsed.rows, 10 * parsed.rows
        for who, count in (
            ("zerotune", small),
            ("TRL", small),
            ("TRL, all cores", small),
            ("zerotune", large),
            ("zerotune, cached", large),
        ):
            if not (path := Path(scratch) / f"{count}.jsonl").exists():
                write_rows(path, count)
            line = [sys.executable, "-m", "bench.data", "--model_name", parsed.model_name, "--one", who, str(path)]
            output = subprocess.run(
                line, env=os.environ | {"ZEROTUNE_CACHE": scratch}, stdout=subprocess.PIPE, check=True
            ).stdout
            seconds, memory = json.loads(output.splitlines()[-1])
            table.append(
                [
                    who,
                    f"{count:,}",
                    console.size(path.stat().st_size),
                    f"{seconds:.1f}",
                    f"{count / seconds:,.0f}",
                    console.size(memory),
                ]
            )
    print(console.table(table))


if __name__ == "__main__":
    main()
