"""The translations of TRL's quick starts in the docs, on tiny models and rows in the layouts of TRL's data sets."""

import functools
import json
import os
import re

import pytest

import zerotune
from tests.api.calls import program
from tests.support import tiny
from tests.support.ranks import ROOT
from tests.training.test_chat_runs import save_with

SECTION = (ROOT / "docs/python.md").read_text().split("## From TRL")[1].split("\n## ")[0]
STARTS = dict(zip(("sft", "dpo", "grpo"), re.findall(r"```python\n(.*?)```", SECTION, re.DOTALL), strict=True))


def chat(number, answer):
    return [{"role": "user", "content": f"{number} + 1"}, {"role": "assistant", "content": answer}]


ROWS = {
    "sft": lambda n: {"source": "Dove", "messages": chat(n, "yes"), "num_turns": 2},
    "dpo": lambda n: {"chosen": chat(n, "yes"), "rejected": chat(n, "no"), "score_chosen": 8.0, "score_rejected": 4.0},
    "grpo": lambda n: {"prompt": chat(n, "")[:1], "solution": f"${n + 1}$"},
}


def running(code, folder, limits):
    os.chdir(folder)
    zerotune.train = functools.partial(zerotune.train, **limits)
    exec(code, {})


@pytest.mark.parametrize("objective", STARTS)
def test_a_quick_start_trains_its_objective(tmp_path, objective):
    code = STARTS[objective]
    assert len(code.splitlines()) <= 5
    # Folders of these names take the place of the hub's data set and model.
    data = tmp_path / re.search(r'load_dataset\("(.*?)"', code)[1]
    data.mkdir(parents=True)
    tiny.write_jsonl(data / "train.jsonl", list(map(ROWS[objective], range(4))))
    name = re.search(r'model="(.*?)"', code)[1]
    save_with(tmp_path / name, *(("qwen3", "qwen3") if "Qwen3" in name else ("qwen2_5", "qwen2")))
    program(running, code, tmp_path, {"max_completion_length": 4} if objective == "grpo" else {})
    [run] = (tmp_path / "runs").iterdir()
    assert json.loads((run / "run.json").read_text())["options"]["objective"] == objective
    assert (run / "final/model.safetensors").exists()
