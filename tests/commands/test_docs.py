"""The commands in the docs and the examples, on tiny models in the place of the named ones."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import plain, templates, tiny
from tests.support.ranks import ROOT, column, zerotune
from tests.training.test_chat_runs import base_model, save_with, talk

WALKTHROUGHS = (ROOT / "docs" / "walkthroughs.md").read_text().split("\n## ")[1:]
# That one makes its own rows, and tests/bench/test_images.py runs it.
SECTIONS = [section for section in WALKTHROUGHS if not section.startswith("Images\n")]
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
    name = re.search(r"--model_name (\S+)", script)[1]
    STAND_INS[name](Path(name))  # A folder of that name takes the place of the hub's model.
    outputs = {}
    for _, name, *words in map(shlex.split, script.replace("\\\n", "").strip().splitlines()):
        outputs[name] = talk("Hello\n", *words, "--max_new_tokens", 4) if name == "chat" else zerotune(name, *words)
    quoted = re.findall(r"`(⟦.*?⟧|[A-Z][a-z]+ [a-z]+\.)`", text)
    assert quoted and all(quote in outputs["preview"] for quote in quoted)
    assert "Warning" not in outputs["preview"] and list(Path("runs").glob("*/final/*.safetensors"))


def renamed(*names):
    return [dict(zip(names, row.values(), strict=True)) for row in tiny.rows("single", 9)]


EXAMPLE_ROWS = {
    "agent_chats_lora": [
        {"messages": templates.agent_round(n, reasoning=False), "tools": templates.TOOLS} for n in range(4)
    ],
    "alpaca_distill": renamed("instruction", "output"),
    "alpaca_sft": renamed("instruction", "output"),
    "calculator_grpo": [{"prompt": f"{number} times 2", "product": 2 * number} for number in range(9)],
    "gsm8k_grpo": renamed("question", "answer"),
    "kto_lora": tiny.rows("labelled", 9),
    "magicoder_moe": renamed("problem", "solution"),
}


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_takes_a_step(example, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", EXAMPLE_ROWS.get(example.stem) or tiny.rows("pair", 9))
    small = {
        "alpaca_distill": {"teacher_model": llama},
        "dpo_70b_qlora": {"sample_prompts": data, "sample_max_new_tokens": 2},
        "calculator_grpo": {"max_completion_length": 4},
        "gsm8k_grpo": {"max_completion_length": 4},
    }.get(example.stem, {})
    model = tiny.save(tmp_path / "model", "qwen3_moe") if "moe" in example.stem else llama
    run = tmp_path / "run"
    zerotune(config=example, model_name=model, dataset_name=data, output_dir=run, max_steps=1, **small)
    assert len(column(run, "loss")) == 1 and plain.weights(run / "final")


@pytest.mark.slow
def test_the_readmes_commands_run_as_written_outside_the_checkout(tmp_path):
    script = re.search(r"```sh\n(demo=.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    tiny.save(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    ended = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert (tmp_path / "my-model" / "model.safetensors").exists()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
