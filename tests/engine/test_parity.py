"""One answer: a step equals plain PyTorch at any rank count, token budget and ZeRO stage."""

import math

import pytest
import torch

from tests.support import plain, tiny
from tests.support.ranks import column, metrics, train
from zerotune.checkpoint.stored import Checkpoint

KINDS = {"sft": "single", "dpo": "pair"}


@pytest.fixture(scope="module")
def expected(base, llama):
    results = {}
    for objective, kind in KINDS.items():
        model = plain.load(llama)
        results[objective] = (
            plain.train(model, getattr(plain, objective)(llama), tiny.rows(kind, 11), base),
            model.state_dict(),
        )
    return results


@pytest.mark.parametrize("objective", KINDS)
@pytest.mark.parametrize(
    ("ranks", "shipped", "changes"),
    [
        (1, "zero3", {}),
        (2, "zero3", {"micro_batch_tokens": 1}),
        (2, "zero3", {"micro_batch_tokens": 45, "gradient_checkpointing": "none"}),
        (2, "zero3", {"layout": "padded", "gradient_checkpointing": 1}),
        (2, "zero2", {"micro_batch_tokens": 30}),
        (2, "zero3_offload", {"micro_batch_tokens": 30}),
        (2, "zero3_offload_params", {}),
    ],
)
def test_equals_plain_pytorch(flags, files, config, expected, objective, ranks, shipped, changes):
    train(ranks, **flags | changes | {"dataset_name": files[KINDS[objective]], "deepspeed_config": config(shipped)})
    steps, weights = expected[objective]
    plain.assert_same_steps(flags["output_dir"], steps)
    plain.assert_same_weights(plain.load(flags["output_dir"] / "final").state_dict(), weights)


@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 0},
        {"stage3_max_reuse_distance": 0, "reduce_bucket_size": 500},
        {"stage3_allgather_sequential": False, "contiguous_gradients": True},
    ],
    ids=["stage 0", "nothing kept gathered", "buckets as on a GPU"],
)
def test_other_zero_settings(flags, config, expected, zero):
    train(**flags | {"deepspeed_config": config(zero=zero), "micro_batch_tokens": 30})
    plain.assert_same_steps(flags["output_dir"], expected["sft"][0])
    plain.assert_same_weights(plain.load(flags["output_dir"] / "final").state_dict(), expected["sft"][1])


def test_bf16_under_zero3(flags, expected):
    train(**flags | {"precision": "bf16", "micro_batch_tokens": 30})
    plain.assert_same_steps(flags["output_dir"], expected["sft"][0], tolerance=0.03)
    in_the_run = Checkpoint(flags["output_dir"] / "step_4").state()["tensors"]
    assert {entry["dtype"] for entry in in_the_run.values()} == {"bfloat16"}
    assert {each.dtype for each in plain.weights(flags["output_dir"] / "final").values()} == {torch.float32}


def test_dpo_starts_at_ln_2_though_the_model_has_dropout(flags, files, tmp_path):
    train(**flags | {"model_name": tiny.save(tmp_path / "gpt2", "gpt2"), "dataset_name": files["pair"]})
    first, last = metrics(flags["output_dir"])[0], metrics(flags["output_dir"])[-1]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert last["accuracy"] == pytest.approx(1, abs=1e-12)
    assert last["reward_margin"] == pytest.approx(last["reward_chosen"] - last["reward_rejected"], abs=1e-5)


def test_evaluation_counts_each_held_out_example_once(flags, llama, tmp_path):
    rows = tiny.rows("single", 7, seed=5)
    train(
        **flags
        | {"eval_dataset": tiny.write_jsonl(tmp_path / "held.jsonl", rows), "eval_batch_size": 3, "eval_steps": 3}
    )
    assert [line["step"] for line in metrics(flags["output_dir"], "eval_loss")] == [0, 3, 4]
    first, _, last = column(flags["output_dir"], "eval_loss")
    assert first == pytest.approx(plain.sft(llama)(plain.load(llama), rows).item(), rel=1e-5)
    assert last == pytest.approx(plain.sft(llama)(plain.load(flags["output_dir"] / "final"), rows).item(), rel=1e-5)


def test_a_trainer_style_json_brings_its_optimizer_and_scheduler(flags, config):
    auto = dict.fromkeys(
        ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
        "auto",
    )
    optimizer = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    params = {
        "warmup_min_lr": "auto",
        "warmup_max_lr": "auto",
        "warmup_num_steps": 2,
        "total_num_steps": "auto",
        "warmup_type": "linear",
    }
    json = config(**auto, optimizer=optimizer, scheduler={"type": "WarmupDecayLR", "params": params})
    train(**flags | {"deepspeed_config": json, "lr_scheduler": None, "warmup": None, "max_steps": 6})
    assert column(flags["output_dir"], "lr") == pytest.approx([0, 0, 5e-4, 1e-3, 7.5e-4, 5e-4])


def test_a_non_finite_loss_stops_the_run_and_names_the_rows(flags, tmp_path):
    model, words = tiny.model(tie_word_embeddings=False), tiny.tokenizer()
    model.get_input_embeddings().weight.data[words.convert_tokens_to_ids("Z")] = torch.nan
    model.save_pretrained(tmp_path / "model")
    words.save_pretrained(tmp_path / "model")
    rows = tiny.rows("single", 11)
    rows[7]["prompt"] = "Z\n"
    changes = {
        "model_name": tmp_path / "model",
        "dataset_name": tiny.write_jsonl(tmp_path / "d.jsonl", rows),
        "micro_batch_tokens": 1,
    }
    output = train(**flags | changes, status=1)
    assert output.count("error:") == 1
    assert f"not finite at step 2, on {tmp_path}/d.jsonl row 7." in output
    assert not list(flags["output_dir"].glob("step_*"))
