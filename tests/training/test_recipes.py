"""Recipes train as they are, and TRL's own scripts, given the same file, agree with the run or are named in it."""

import importlib
import json
import random
import re
import sys

import pytest
import yaml

from tests.checkpoint.runs import steps_in, stop
from tests.support import tiny
from tests.support.ranks import Launch, column, metrics, zerotune
from tests.support.templates import chat

pytest.importorskip("trl")
DIFFERS = "differs from TRL's"
ON_THIS_CPU = "use_cpu: true\nbf16: false\nlogging_steps: 1\nreport_to: none\n"
SFT_WITH_LORA = """
learning_rate: 2.0e-4
num_train_epochs: 2
per_device_train_batch_size: 2
gradient_accumulation_steps: 3
gradient_checkpointing: true
eval_strategy: steps
eval_steps: 0.5
use_peft: true
lora_r: 4
lora_alpha: 16
warmup_steps: 2
"""
DPO = """
learning_rate: 5.0e-4
max_steps: 5
per_device_train_batch_size: 3
gradient_accumulation_steps: 2
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_steps: 0.3
remove_unused_columns: false
loss_type: [ipo]
beta: 0.5
seed: 7
save_strategy: "no"
"""
HANDBOOK = """
model_revision: main
torch_dtype: bfloat16
attn_implementation: flash_attention_2
dataset_num_proc: 12
bf16: true
do_eval: true
eval_strategy: epoch
gradient_accumulation_steps: 2
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: False
hub_model_id: zephyr-tiny
hub_strategy: every_save
learning_rate: 2.0e-05
log_level: info
logging_steps: 5
logging_strategy: steps
lr_scheduler_type: cosine
max_steps: -1
num_train_epochs: 1
optim: adamw_torch
overwrite_output_dir: true
per_device_eval_batch_size: 8
per_device_train_batch_size: 2
push_to_hub: true
remove_unused_columns: true
report_to:
- tensorboard
save_strategy: "no"
seed: 42
warmup_ratio: 0.1
"""


def conversations(count, seed):
    rng = random.Random(seed)
    rows = [[tiny.sentence(rng, 2, 6) for _ in range(3)] for _ in range(count)]
    return [
        {
            "prompt": asked,
            "messages": chat(asked, good),
            "chosen": chat(asked, good),
            "rejected": chat(asked, f"no {bad}"),
        }
        for asked, good, bad in rows
    ]


@pytest.fixture
def recipe(tmp_path, llama, monkeypatch):
    def recipe(text, rows, name="dataset_name: data\n"):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "data").mkdir()
        for split, count, seed in (("train", 20, 0), ("test", 4, 1)):
            tiny.write_jsonl(tmp_path / "data" / f"{split}.jsonl", rows(count, seed))
        (tmp_path / "recipe.yaml").write_text(f"model_name_or_path: {llama}\noutput_dir: run\n{name}{text}")
        return "recipe.yaml"

    return recipe


def trls_script(name, file):
    """It saves no history, so a callback of transformers' keeps what is logged."""
    import transformers
    from transformers.trainer import DEFAULT_CALLBACKS

    class Keep(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            with open("history.json", "w") as stream:
                json.dump(state.log_history, stream)

    DEFAULT_CALLBACKS.append(Keep)
    script = importlib.import_module(f"trl.scripts.{name}")
    sys.argv = [name, "--config", file, "--output_dir", "theirs"]
    script.main(*script.make_parser().parse_args_and_config())


def by_trl(name, file, tmp_path):
    alone = {"WORLD_SIZE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    result = Launch(trls_script, name, file, ranks=1, environment=alone).finish()
    assert result.statuses == [0], result.output
    return json.loads((tmp_path / "history.json").read_text())


@pytest.mark.parametrize(
    ("name", "text", "kind"), [("sft", SFT_WITH_LORA, "single"), ("dpo", DPO, "pair")], ids=["sft", "dpo"]
)
def test_trls_script_takes_the_same_steps(recipe, tmp_path, name, text, kind):
    file = recipe(text + ON_THIS_CPU, lambda count, seed: tiny.rows(kind, count, seed))
    output, history = zerotune(name, config=file), by_trl(name, file, tmp_path)
    steps = [line for line in history if "loss" in line]
    assert DIFFERS not in output and output.count("have no effect here") == 1
    assert column("run", "lr") == pytest.approx([line["learning_rate"] for line in steps], rel=1e-6)
    same = 3 if name == "sft" else 4  # After that come LoRA's random weights, and an epoch's smaller last step.
    assert column("run", "loss")[: same - 1] == pytest.approx([line["loss"] for line in steps[: same - 1]], rel=1e-3)
    evaluated = [line["step"] for line in history if "eval_loss" in line]
    assert [line["step"] for line in metrics("run", "eval_loss")][1:] == evaluated
    if name == "sft":
        ours, theirs = (
            json.loads((tmp_path / run / "adapter_config.json").read_text()) for run in ("run/final", "theirs")
        )
        for key in ("r", "lora_alpha", "lora_dropout"):
            assert ours[key] == theirs[key]
        assert sorted(ours["target_modules"]) == sorted(theirs["target_modules"])


def test_trls_command_for_sft_with_lora_names_its_differences(recipe, llama):
    recipe("", lambda count, seed: [{"messages": row["messages"]} for row in conversations(count, seed)])
    line = (
        f"--model_name_or_path {llama} --dataset_name data --learning_rate 2.0e-4 --num_train_epochs 1 --packing "
        "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --gradient_checkpointing "
        "--eos_token <|im_end|> "
        "--eval_strategy steps --eval_steps 100 --use_peft --lora_r 32 --lora_alpha 16 --output_dir run"
    )
    output = zerotune(*line.split(), ranks=2)
    assert re.search(rf"(?s){DIFFERS}.*with packing.*--batch_size \d+.*system and user turns", output)
    assert column("run", "samples_seen") == [8, 16, 20]


MIXTURE = (
    "dataset_mixture:\n  datasets:\n  - {id: data, split: train, columns: [%s], weight: 1.0}\n  test_split_size: 4\n"
)


@pytest.mark.parametrize(
    ("data", "keys", "objective"),
    [
        (MIXTURE % "messages", f"max_seq_length: 64\nchat_template: {json.dumps(tiny.CHATML)}", "sft"),
        ("dataset_mixer:\n  data: 0.8\ndataset_splits: [train, test]\n", "beta: 0.01\nmax_prompt_length: 512", "dpo"),
    ],
    ids=["sft", "dpo"],
)
def test_the_handbooks_files_train(recipe, tmp_path, data, keys, objective):
    file = recipe(HANDBOOK + keys, conversations, data)
    output = zerotune(config=file, ranks=2)
    options = json.loads((tmp_path / "run" / "run.json").read_text())["options"]
    assert (options["objective"], options["precision"], options["batch_size"]) == (objective, "bf16", 8)
    assert column("run", "lr") == [0, 2e-5] and len(column("run", "eval_loss")) == 2
    assert DIFFERS in output and "needs a Hugging Face token" in output and (tmp_path / "run" / "final").is_dir()


def test_orpo_is_a_command_and_a_recipe_without_one_is_told_that_it_trains_dpo(recipe, tmp_path):
    file = recipe("beta: 0.05\nmax_steps: 1", lambda count, seed: tiny.rows("pair", count, seed))
    assert "DPO is assumed" in zerotune("plan", config=file)
    assert "DPO is assumed" not in zerotune("orpo", config=file)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["options"]["loss"] == "orpo"


def test_a_recipe_resumes_on_fewer_ranks_with_the_batch_size_that_it_began_with(recipe, tmp_path):
    text = yaml.safe_dump({"per_device_train_batch_size": 2, "num_train_epochs": 1, "save_steps": 2})
    file = recipe(text, lambda count, seed: tiny.rows("single", count, seed))
    stop(1, {"config": file})
    assert "keeps options that the command leaves out: --batch_size 4" in zerotune(config=file)
    assert column("run", "samples_seen") == [4, 8, 12, 16, 20]
    assert steps_in(tmp_path / "run") == [1, 2, 4, 5]
