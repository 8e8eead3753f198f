"""Runs on images equal the model's own processor and forward pass, one example at a time."""

import itertools
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import logsigmoid
from transformers import AutoModelForImageTextToText

from tests.support import plain, tiny, vision
from tests.support.ranks import column, train
from zerotune.model.structure import towers
from zerotune.model.structure.quantized import nf4_config
from zerotune.objectives.dpo import _LOSSES

slow = pytest.mark.slow
_QUICK = {
    ("qwen3_5", 2, False),
    ("qwen3_vl", 2, True),
    ("qwen2_5_vl", 1, False),
    ("gemma4", 1, True),
    ("mistral3", 1, True),
    ("idefics3", 1, False),
}
_MATRIX = [
    pytest.param(*case, marks=() if case in _QUICK else slow)
    for case in itertools.product(vision.FAMILIES, (1, 2), (False, True))
]


@pytest.fixture
def run(seeing, pictures, flags):
    """Train a family's model, and return the oracle for it. The flags are updated in place."""

    def run(family, kind="single", ranks=2, **options):
        flags.update({"model_name": seeing(family), "dataset_name": pictures / f"{kind}.jsonl"} | options)
        output = train(ranks, **flags)
        assert "falls back" not in output and "without sequence parallelism" not in output
        return vision.Oracle(seeing(family), pictures)

    return run


def assert_follows(flags, loss, rows, model=None):
    model = model or vision.load(flags["model_name"], flags.get("train_vision"))
    plain.assert_follows(flags, model, loss, rows, noise=1e-6)


@pytest.mark.parametrize(("family", "ranks", "trains_vision"), _MATRIX)
def test_sft(run, pictures, flags, family, ranks, trains_vision):
    oracle = run(family, ranks=ranks, train_vision=trains_vision)
    assert_follows(flags, oracle.sft, vision.rows(pictures))


_WAYS = {
    "padded": {"layout": "padded"},
    "unshared": {"prefix_sharing": "false", "micro_batch_tokens": 70},
    "divided rows": {"sequence_parallel": 2},
    "divided rows and a trained tower": {"sequence_parallel": 2, "train_vision": True},
    "stage 2": {"deepspeed_config": "zero2", "train_vision": True, "gradient_checkpointing": "none"},
    "shipped config": {"deepspeed_config": "zero3", "train_vision": True, "micro_batch_tokens": 70},
}


@pytest.mark.parametrize(
    ("family", "way"),
    [
        pytest.param(*case, marks=() if case == ("qwen3_vl", "divided rows") else slow)
        for case in itertools.product(("qwen3_vl", "qwen3_5", "gemma3", "gemma4", "idefics3"), _WAYS)
    ],
)
def test_dpo(run, pictures, flags, family, way):
    oracle = run(family, "pair", **_WAYS[way])
    assert_follows(flags, oracle.dpo(vision.load(flags["model_name"])), vision.rows(pictures, "pair"))


@pytest.mark.parametrize("family", ["gemma3", *(pytest.param(name, marks=slow) for name in ("qwen3_vl", "qwen3_5"))])
@pytest.mark.parametrize("trains_vision", [False, pytest.param(True, marks=slow)])
def test_ranks_divide_the_images_that_a_whole_step_shares(run, pictures, flags, tmp_path, family, trains_vision):
    rows = vision.rows(pictures)
    for row in rows:
        row["prompt"] = [vision.user(row["prompt"][0]["content"][-1]["text"], images=7)]
        row["images"] = [f"{index % 4}.png" for index in range(7)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    oracle = run(family, dataset_name=data, image_root=pictures, train_vision=trains_vision)
    assert_follows(flags, oracle.sft, rows)
    prefix = oracle.inputs([vision.user("", images=7)], rows[0]["images"])["input_ids"].numel()
    # The last step has one row, so one rank has only its piece of the prefix.
    computed, tokens = (column(flags["output_dir"], key) for key in ("computed_tokens", "tokens"))
    assert computed[0] < tokens[0] - 3.5 * prefix


def test_a_rejected_answer_may_have_other_images(run, pictures, flags, tmp_path):
    rows = [row | {"rejected": row["chosen"]} for row in vision.rows(pictures, "pair") if len(row["images"]) == 1]
    for row in rows:
        row["rejected_images"] = ["1.png" if row["images"] == ["0.png"] else "0.png"]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    oracle = run("llava", ranks=1, dataset_name=data, image_root=pictures)
    reference = vision.load(flags["model_name"]).requires_grad_(False)

    def margin(model, row):
        other = row | {"images": row["rejected_images"]}
        return (oracle.logps(model, row, "chosen") - oracle.logps(model, other, "chosen")).sum()

    def loss(model, rows):
        margins = [margin(model, row) - margin(reference, row) for row in rows]
        return -logsigmoid(0.1 * torch.stack(margins)).mean()

    assert_follows(flags, loss, rows)


@slow
@pytest.mark.parametrize("loss", _LOSSES)
def test_each_pair_loss_is_the_same_packed_as_padded(run, flags, tmp_path, loss):
    """The losses' formulas have tests of their own, and padded batches are held against the oracle above."""
    run("qwen3_vl", "pair", loss=loss, output_dir=tmp_path / "packed")
    run("qwen3_vl", "pair", 1, layout="padded", output_dir=tmp_path / "padded")
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "packed", key) == pytest.approx(column(tmp_path / "padded", key), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("trains_vision", [False, pytest.param(True, marks=slow)])
def test_kto_takes_its_baseline_on_each_prompts_own_images(run, pictures, flags, tmp_path, trains_vision):
    """All rows have one answer, so the mismatched examples are the rows themselves."""
    rows = vision.rows(pictures, "labelled")
    rows = [row | {"completion": rows[0]["completion"], "label": index != 3} for index, row in enumerate(rows)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    oracle = run("qwen2_5_vl", dataset_name=data, image_root=pictures, train_vision=trains_vision)
    reference = vision.load(flags["model_name"]).requires_grad_(False)

    def loss(model, rows):
        logps = [[oracle.logps(one, row, "completion").sum() for row in rows] for one in (model, reference)]
        ratios = torch.stack(logps[0]) - torch.stack(logps[1])
        signs = torch.tensor([1.0 if row["label"] else -1.0 for row in rows])
        return (-0.1 * signs * (ratios - ratios.detach().mean().clamp(min=0))).sigmoid().mean()

    assert_follows(flags, loss, rows)
    assert max(column(flags["output_dir"], "kl")) > 0.1


@slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_teacher_sees_through_its_own_tower(run, seeing, pictures, flags, family):
    oracle = run(family, teacher_model=seeing(family, seed=1), teacher_top_k=1000)
    teacher = vision.load(seeing(family, seed=1)).requires_grad_(False)

    def loss(model, rows):
        terms = []
        for row in rows:
            sequence = (row["prompt"], row["images"], oracle.answer_ids(row, "completion"))
            ours, theirs = (oracle.logits_after(one, *sequence).log_softmax(-1) for one in (model, teacher))
            terms.append((theirs.exp() * (theirs - ours)).sum(-1))
        return torch.cat(terms).mean()

    assert_follows(flags, loss, vision.rows(pictures))


def starting_adapter(flags, model):
    """A run without a learning rate exports the adapter that the real run begins with."""
    start = flags["output_dir"].with_name("start")
    shutil.rmtree(start, ignore_errors=True)
    train(1, **flags | {"output_dir": start, "learning_rate": 0, "max_steps": 1})
    return PeftModel.from_pretrained(model, start / "final", is_trainable=True).eval()


@pytest.mark.parametrize(
    ("family", "trains_vision", "sharded"),
    [
        pytest.param(*case, marks=() if case == ("llava", True, "true") else slow)
        for case in itertools.product(vision.FAMILIES, (False, True), ("true", "false"))
        if case[1] or case[2] == "false"
    ],
)
def test_lora(run, pictures, flags, family, trains_vision, sharded):
    oracle = run(family, lora_r=2, train_vision=trains_vision, shard_frozen_weights=sharded)
    model = starting_adapter(flags, vision.load(flags["model_name"]))
    assert any(tensor.requires_grad for tensor in vision.tower_parameters(model)) == trains_vision
    assert_follows(flags, oracle.sft, vision.rows(pictures), model)


def test_trainable_rows_of_the_head_are_no_part_of_the_tower(seeing):
    model = vision.load(seeing("idefics3"))
    get_peft_model(model, LoraConfig(target_modules=["q_proj"], trainable_token_indices={"lm_head": [5]}))
    assert list(towers.of_images(model)) == ["model.vision_model", "model.connector"]


@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize(("trains_vision", "sharded"), [(False, "true"), (True, "true"), (True, "false")])
def test_qlora_leaves_the_tower_unquantized(run, pictures, flags, family, trains_vision, sharded):
    oracle = run(family, lora_r=2, load_in_4bit=True, train_vision=trains_vision, shard_frozen_weights=sharded)
    quantization = nf4_config(torch.float32, ["lm_head", "model.visual", "model.vision_model", "model.connector"])
    base = AutoModelForImageTextToText.from_pretrained(flags["model_name"], quantization_config=quantization)
    model = starting_adapter(flags, base).train()  # Evaluation mode would repack the weights for inference.
    plain.assert_same_steps(flags["output_dir"], plain.train(model, oracle.sft, vision.rows(pictures), flags), 2e-3)
