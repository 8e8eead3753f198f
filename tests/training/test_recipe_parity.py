"""The same recipe in TRL's own script and here trains the same tensors on the same rows, with the same rewards."""

import importlib
import json
import re
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from tests.support import tiny
from tests.support.ranks import Launch, column, command
from tests.support.templates import chat

pytest.importorskip("trl")
SHARED = """
dataset_name: data
use_cpu: true
bf16: false
logging_steps: 1
report_to: none
gradient_checkpointing: false
use_peft: true
num_train_epochs: 2
seed: 5
"""
RECIPES = {
    "sft": """
        per_device_train_batch_size: 2
        gradient_accumulation_steps: 2
        lr_scheduler_type: inverse_sqrt
        warmup_steps: 2
        lora_target_modules: all-linear
        lora_dropout: 0
    """,
    "dpo": """
        per_device_train_batch_size: 4
        warmup_steps: 9
        lora_target_modules: '.*layers\\.1\\..*(q|up)_proj'
    """,
    "grpo": """
        per_device_train_batch_size: 4
        gradient_accumulation_steps: 2
        num_generations: 2
        max_completion_length: 3
        temperature: 0.00001
        reward_model_name_or_path: scorer
        reward_funcs: [scoring.rewards.progress, think_format_reward]
        reward_weights: [2.0, 0.5, 1.0]
    """,
    "distillation": """
        per_device_train_batch_size: 4
        max_completion_length: 3
        teacher_model_name_or_path: TEACHER
        lr_scheduler_type: cosine
    """,
}
REWARDS = """
def progress(completions, number, **kwargs):
    state = kwargs["trainer_state"]
    done = state.global_step / state.max_steps
    return [row + done + len(one[0]["content"]) for row, one in zip(number, completions)]
"""


def rows_for(name):
    answers = {"sft": {"completion": " yes"}, "dpo": {"chosen": " yes", "rejected": " no"}}
    rows = []
    for number in range(10):
        prompt = f"Row {number}:"
        rows.append(
            {"prompt": prompt, **answers[name]} if name in answers else {"prompt": chat(prompt), "number": number}
        )
    return rows


def note_rows(file, step, text):
    with open(file, "a") as stream:
        print(json.dumps([step, [int(number) for number in re.findall(r"Row (\d):", text)]]), file=stream)


def in_trl(name):
    """The rows are read off the batches that Trainer fetches, and the history off its state."""
    from transformers import Trainer, TrainerCallback
    from transformers.trainer import DEFAULT_CALLBACKS

    fetch = Trainer.get_batch_samples

    def noting(self, *args):
        batches, count = fetch(self, *args)
        for batch in batches:
            text = str(batch) if isinstance(batch, list) else str(self.processing_class.decode(batch["input_ids"]))
            note_rows("their_rows.jsonl", self.state.global_step, text)
        return batches, count

    class Keep(TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            Path("history.json").write_text(json.dumps(state.log_history))

    Trainer.get_batch_samples = noting
    DEFAULT_CALLBACKS.append(Keep)
    script = importlib.import_module(f"trl.scripts.{name}")
    sys.argv = [name, "--config", "recipe.yaml", "--output_dir", "theirs"]
    script.main(*script.make_parser().parse_args_and_config())


def here(name):
    from zerotune.training.step import Trainer

    step = Trainer.step

    def noting(self, loaded, *args):
        corpus = self.models.corpus
        ids = [example.sequences[0].input_ids for example in corpus.examples(loaded.step.keys)]
        note_rows("our_rows.jsonl", loaded.step.number - 1, str(corpus.pipeline.tokenizer.decode(ids)))
        return step(self, loaded, *args)

    Trainer.step = noting
    command([name, "--config", "recipe.yaml", "--output_dir", "ours"])


def rows_by_step(file):
    steps = {}
    for step, rows in map(json.loads, Path(file).read_text().splitlines()):
        steps.setdefault(step, set()).update(rows)
    return steps


def shapes(folder):
    return {name: tensor.shape for name, tensor in load_file(f"{folder}/adapter_model.safetensors").items()}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_does_what_trl_does(name, tmp_path, llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "scoring"):
        Path(folder).mkdir()
    tiny.write_jsonl(tmp_path / "data/train.jsonl", rows_for(name))
    Path("scoring/rewards.py").write_text(REWARDS)
    AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1, pad_token_id=3).save_pretrained("scorer")
    tiny.tokenizer().save_pretrained("scorer")
    model = tiny.save(tmp_path / "experts", "qwen3_moe") if name == "sft" else llama
    keys = re.sub(r"(?m)^ +", "", RECIPES[name]).replace("TEACHER", str(llama))
    Path("recipe.yaml").write_text(f"model_name_or_path: {model}{SHARED}{keys}")

    offline = {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    for function in (in_trl, here):
        result = Launch(function, name, ranks=1, environment=offline).finish()
        assert result.statuses == [0], result.output
    steps = [line for line in json.loads(Path("history.json").read_text()) if "loss" in line]

    assert shapes("ours/final") == shapes("theirs")
    ours, theirs = (json.loads(Path(run, "adapter_config.json").read_text()) for run in ("ours/final", "theirs"))
    for key in ("r", "lora_alpha", "rank_pattern", "alpha_pattern"):
        assert ours[key] == theirs[key]
    if name != "dpo":  # TRL turns its dropout off in the modules, and leaves the config as it is.
        assert ours["lora_dropout"] == theirs["lora_dropout"]
    rows = rows_by_step("our_rows.jsonl")
    assert rows == rows_by_step("their_rows.jsonl") and len(rows) == len(steps) and len(rows[0]) == 4
    assert column("ours", "lr") == pytest.approx([line["learning_rate"] for line in steps], rel=1e-6)
    if name == "grpo":  # At this temperature, both sample the likeliest tokens.
        assert column("ours", "reward") == pytest.approx([line["reward"] for line in steps], rel=1e-4)
