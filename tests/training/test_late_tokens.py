"""A streamed adapter trains the embeddings of untrained tokens that come after the stream's sample."""

import csv
import json

import pytest
import torch
from safetensors.torch import load_file

import zerotune
from tests.support import tiny
from tests.support.ranks import Launch, column, train
from tests.support.ranks import zerotune as run_command

START, END = 4, 5


def base_model(folder, tied=False, untrained=(START, END)):
    model = tiny.model(tie_word_embeddings=tied, vocabulary=400)
    with torch.no_grad():
        for weight in (model.lm_head.weight, model.get_input_embeddings().weight):
            weight[[*untrained, *range(340, 400)]] = weight[340].clone()
    model.save_pretrained(folder)
    tiny.tokenizer(template=None).save_pretrained(folder)
    return folder


def with_tokens(flags, tmp_path, prompts, classifies=False, **model):
    """A step is 1,000 rows, so the sample has those of the first five."""
    rows = []
    for index in range(8000):
        text = prompts.get(index, "a")
        rows.append({"text": text, "label": len(text)} if classifies else {"prompt": text, "completion": " cat"})
    return flags | {
        "model_name": base_model(tmp_path / "base", **model),
        "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        "streaming": True,
        "shuffle_buffer": 1000,
        "batch_size": 1000,
        "max_steps": 8,
        "lora_r": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0,
    }


def adapter(folder):
    config = json.loads((folder / "final" / "adapter_config.json").read_text())
    return config["trainable_token_indices"], load_file(folder / "final" / "adapter_model.safetensors")


@pytest.mark.parametrize("shards", [pytest.param("true", marks=pytest.mark.slow), "false"])
def test_a_late_token_trains_as_if_the_adapter_had_always_had_its_row(flags, tmp_path, shards):
    """A classifier has no LM head, so a row has no gradient until its token occurs."""
    prompts = dict.fromkeys(range(0, 8000, 100), "<|im_end|>aaa")
    prompts |= dict.fromkeys(range(6001, 8000, 50), "<|im_start|>a")  # Its id is lower, so the other's row moves.
    flags = with_tokens(flags, tmp_path, prompts, classifies=True) | {"shard_frozen_weights": shards}
    said = train(**flags, override_checkpoints=True)
    assert "from step 7 on the adapter trains their embeddings too" in said
    train(**flags | {"output_dir": tmp_path / "named"}, special_tokens="<|im_start|>")

    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "named", "loss"), rel=1e-5)
    rows, tensors = adapter(tmp_path / "run")
    assert rows == {"model.embed_tokens": [START, END]}
    torch.testing.assert_close(tensors, adapter(tmp_path / "named")[1])
    assert not (tmp_path / "run" / "previous").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "shards"), [(True, "true"), (True, "false"), (False, "true")])
def test_new_rows_leave_a_language_model_as_it_was_until_they_train(flags, tmp_path, tied, shards):
    """Steps 7 and 8 share a buffer, and only the second has the token."""
    early = dict.fromkeys(range(0, 8000, 100), "<|im_end|>a")
    options = {"shard_frozen_weights": shards, "shuffle_buffer": 2000}
    train(**with_tokens(flags, tmp_path, early, tied=tied) | options | {"output_dir": tmp_path / "without"})
    flags = with_tokens(flags, tmp_path, early | {7501: "<|im_start|>a"}, tied=tied) | options
    assert "from step 7 on" in train(**flags)
    assert column(tmp_path / "run", "loss")[:7] == pytest.approx(column(tmp_path / "without", "loss")[:7], rel=1e-6)
    before = load_file(flags["model_name"] / "model.safetensors")["model.embed_tokens.weight"][START]
    after = adapter(tmp_path / "run")[1]["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"][0]
    assert 1e-3 < (after - before).abs().mean() < 5e-2


@pytest.mark.slow
def test_the_first_rows_of_an_adapter_can_come_late_and_every_resume_is_exact(flags, tmp_path):
    flags = with_tokens(flags, tmp_path, {6500: "<|im_start|>a"}) | {"checkpoint_steps": 1, "keep_checkpoints": 8}
    train(**flags)
    rows, tensors = adapter(tmp_path / "run")
    assert rows == {"model.embed_tokens": [START], "lm_head": [START]}
    for step in (5, 6, 7):
        output = tmp_path / str(step)
        train(**flags | {"output_dir": output, "resume_from": tmp_path / "run" / f"step_{step}"})
        assert column(output, "step") == list(range(1, 9))
        torch.testing.assert_close(adapter(output)[1], tensors, atol=0, rtol=0)
    for source in ("run", "run/step_6"):
        run_command(
            "export", tmp_path / source, tmp_path / source.replace("run", "merged").replace("/", "_"), merge=True
        )


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_evaluate_gives_the_logged_loss_for_checkpoints_with_any_number_of_rows(flags, tmp_path, ranks):
    flags = with_tokens(flags, tmp_path, {5500: "<|im_end|>a", 6500: "<|im_start|>a"}, tied=True)
    held_out = tiny.write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "a dog", "completion": " bird"}])
    said = train(1, **flags, eval_dataset=held_out, eval_steps=1, keep_checkpoints=4)
    assert said.count("loaded again") == 2 and said.count("are duplicates") == 1
    run_command("evaluate", tmp_path / "run", ranks=ranks, shard_frozen_weights="true")

    logged = column(tmp_path / "run", "eval_loss")
    with (tmp_path / "run" / "evaluation.csv").open() as file:
        start, *others = csv.DictReader(file)
    evaluated = {int(row["model"].rpartition("_")[2]): float(row["eval_loss"]) for row in others}
    evaluated[0] = float(start["eval_loss"])
    assert {5, 6, 8} <= set(evaluated)
    assert evaluated == pytest.approx({step: logged[step] for step in evaluated}, rel=1e-5)


@pytest.mark.slow
def test_a_token_in_the_first_step_gives_the_run_that_tokenizes_first(flags, tmp_path):
    flags = with_tokens(flags, tmp_path, {6500: "<|im_start|>a"}) | {"shuffle_buffer": 8000}
    assert "from step 1 on" in train(1, **flags)
    train(1, **flags | {"output_dir": tmp_path / "whole", "streaming": None, "shuffle_buffer": None})
    torch.testing.assert_close(adapter(tmp_path / "run")[1], adapter(tmp_path / "whole")[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("untrained", "options"), [((END,), {}), ((START,), {"modules_to_save": ["embed_tokens", "lm_head"]})]
)
def test_a_token_that_needs_no_row_changes_nothing(flags, tmp_path, untrained, options):
    said = train(**with_tokens(flags, tmp_path, {6500: "<|im_start|>a"}, untrained=untrained) | options)
    assert "im_start" not in said and "Resuming" not in said
    assert adapter(tmp_path / "run")[0] is None


@pytest.mark.slow
def test_a_loaded_adapter_keeps_its_rows_as_it_does_without_streaming(flags, tmp_path):
    flags = with_tokens(flags, tmp_path, {6500: "<|im_start|>a"})
    train(1, **flags | {"output_dir": tmp_path / "first", "max_steps": 1})
    said = train(1, **flags | {"lora_r": None}, load_lora_from=tmp_path / "first" / "final")
    assert "<|im_start|>, and their embeddings stay frozen" in said and "Resuming" not in said


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_lora_on_the_head_cannot_have_rows_and_a_late_token_does_not_end_its_run(flags, tmp_path, tied):
    flags = with_tokens(flags, tmp_path, {6500: "<|im_start|>a"}, tied=tied) | {"lora_targets": ["q_proj", "lm_head"]}
    assert "LoRA's targets include lm_head" in run_command("train", status=2, **flags, special_tokens="<new>")
    assert "<|im_start|>, and their embeddings stay frozen" in train(**flags)


class Events(zerotune.Hook):
    def __init__(self, fails_at):
        self.seen = []
        self.fails_at = fails_at

    def before_training(self, control):
        self.seen.append("start")

    def before_step(self, step):
        self.seen.append(step)

    def after_step(self, report):
        if report.step == 6 and self.fails_at:
            self.fails_at.unlink()

    def close(self):
        self.seen.append("close")


def _events(flags, fails):
    events = Events(flags["model_name"] / "model.safetensors" if fails else None)
    if fails:
        with pytest.raises(zerotune.UserError):
            zerotune.train(**flags, hooks=[events])
        assert events.seen == ["start", 1, 2, 3, 4, 5, 6, "close"]
    else:
        zerotune.train(**flags, hooks=[events])
        assert events.seen == ["start", 1, 2, 3, 4, 5, 6, "start", 7, 8, "close"]


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_a_hook_sees_each_step_once_and_is_closed_once(flags, tmp_path, fails):
    result = Launch(_events, with_tokens(flags, tmp_path, {6500: "<|im_start|>a"}), fails, ranks=1).finish()
    assert result.statuses == [0], result.output
