"""The commands of docs/walkthroughs.md, with a tiny model that has the named model's chat template."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.ranks import ROOT, zerotune
from tests.training.test_chat_runs import base_model, save_with, talk

SECTIONS = (ROOT / "docs" / "walkthroughs.md").read_text().split("\n## ")[1:]
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": base_model,
    "Qwen/Qwen2.5-1.5B-Instruct": lambda folder: save_with(folder, "qwen2_5", "qwen2"),
    "Qwen/Qwen3-1.7B": lambda folder: save_with(folder, "qwen3", "qwen3"),
}


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_the_commands_run_and_the_preview_shows_what_the_text_quotes(section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, row, script, text = re.search(r"`(\S+)`:\s+```json(.*?)```\s+```sh(.*?)```(.*)", section, re.DOTALL).groups()
    Path(file).write_text(json.dumps(json.loads(row)) + "\n")
    [name] = set(re.findall(r"--model_name (\S+)", script))
    STAND_INS[name](Path(name))  # A folder of that name takes the place of the hub's model.
    outputs = {}
    for _, name, *words in map(shlex.split, script.replace("\\\n", "").strip().splitlines()):
        outputs[name] = talk("Hello\n", *words, "--max_new_tokens", 4) if name == "chat" else zerotune(name, *words)
    quoted = re.findall(r"`(⟦.*?⟧|[A-Z][a-z]+ [a-z]+\.)`", text)
    assert quoted and all(quote in outputs["preview"] for quote in quoted)
    assert "Warning" not in outputs["preview"] and list(Path("runs").glob("*/final/*.safetensors"))
