"""The CPU time and the memory that one very long row takes to be tokenized, previewed and packed. It runs offline."""

import argparse
import contextlib
import io
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bench import synthetic
from zerotune import console
from zerotune.formats import Json

_WORDS = [f"w{index}" for index in range(2000)]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} "
    "{% if message.reasoning_content and loop.last %}{{ message.reasoning_content }} {% endif %}"
    "{{ message.content }} </s> {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
"""Like Qwen3's, it drops the reasoning of earlier answers."""


def _text(tokens: int) -> str:
    return " ".join(random.choices(_WORDS, k=tokens))


def _chat(tokens: int, exchanges: int, has_reasoning: bool) -> Json:
    length = tokens // exchanges // 2
    messages = []
    for _ in range(exchanges):
        answer = {"role": "assistant", "content": _text(length)}
        if has_reasoning:
            answer["reasoning_content"] = _text(50)
        messages += [{"role": "user", "content": _text(length)}, answer]
    return {"messages": messages}


ROWS: dict[str, Callable[[int], Json]] = {
    "a long prompt": lambda tokens: {"prompt": _text(tokens), "completion": " w1"},
    "a pair with a long prompt": lambda tokens: {"prompt": _text(tokens), "chosen": " w1", "rejected": " w2"},
    "a document": lambda tokens: {"text": _text(tokens)},
    "a chat, 500 tokens per exchange": lambda tokens: _chat(tokens, tokens // 500, has_reasoning=False),
    "a rewritten chat, 10,000 tokens per exchange": lambda tokens: _chat(tokens, tokens // 10_000, has_reasoning=True),
}


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _measure(model: str, data: str, max_length: str) -> list[str]:
    """The table's cells for this row. Memory is what the process's peak has grown by since the imports."""
    from zerotune.commands import preview
    from zerotune.data.corpus import load_corpus
    from zerotune.data.tokenizer import load_tokenizer
    from zerotune.model.loading import load  # noqa: F401  # `preview` would import it while it is being measured.
    from zerotune.packing.batch import collate
    from zerotune.settings import Settings

    options = {"model_name": model, "dataset_name": data, "max_length": max_length, "chat_template": _TEMPLATE}
    settings = Settings.of(options)
    tokenizer = load_tokenizer(settings.model_spec)
    baseline = _peak_bytes()

    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        preview.main([word for name, value in options.items() for word in (f"--{name}", value)])
    cells = [f"{time.process_time() - started:.1f}", console.size(_peak_bytes() - baseline)]

    example = load_corpus(settings.data_spec, tokenizer).pool[0]
    started = time.process_time()
    collate([example], "tree", with_groups=False)
    return [*cells, f"{time.process_time() - started:.1f}", console.size(_peak_bytes() - baseline)]


def _print_line(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[250_000, 1_000_000], help="the rows' lengths")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)  # Each row is measured in a process of its own.
    parsed = parser.parse_args()
    console.quiet_libraries()
    if parsed.one:
        print(json.dumps(_measure(*parsed.one)))
        return

    random.seed(0)
    header = ["Row", "Tokens", "`preview`, s", "Peak memory", "Packing, s", "Peak with packing"]
    _print_line(header)
    _print_line(["---"] * len(header))
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        data = Path(scratch) / "row.jsonl"
        max_length = 2 * max(parsed.tokens)
        synthetic.write_model(model, "tiny", max_position_embeddings=max_length)
        command = [sys.executable, "-m", "bench.long_rows", "--one", str(model), str(data), str(max_length)]
        environment = os.environ | {"ZEROTUNE_CACHE": scratch, "HF_HUB_OFFLINE": "1"}
        for name, make_row in ROWS.items():
            for tokens in parsed.tokens:
                data.write_text(json.dumps(make_row(tokens)) + "\n")
                output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
                _print_line([name, f"{tokens:,}", *json.loads(output.splitlines()[-1])])


if __name__ == "__main__":
    main()
