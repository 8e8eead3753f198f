"""The ranks divide the prefix that a whole step shares, and the result stays that of plain PyTorch."""

import json

import pytest

from tests.engine.test_prefix_sharing import KINDS, kto_loss, sequences_of, with_router_loss
from tests.support import plain, tiny, trees
from tests.support.ranks import column, train, zerotune

SYSTEM = "the cat sees a dog " * 30 + "\n"


@pytest.fixture
def flags(flags):
    """Ten rows make steps of 9, 1 and 9. In the second, the prefix has learned tokens and a rank has no example."""
    return flags | {"batch_size": 9, "max_steps": 3}


def with_a_common_prefix(flags, folder, kind):
    rows = [row | {"prompt": SYSTEM + row["prompt"]} for row in trees.rows(kind, 10, seed=1)]
    flags["dataset_name"] = tiny.write_jsonl(folder / "rows.jsonl", rows)
    return rows


@pytest.mark.parametrize(
    ("objective", "ranks", "budget"), [("sft", 2, 5000), ("sft", 3, 240), ("dpo", 2, 240), ("kto", 2, 5000)]
)
def test_equals_plain_pytorch(flags, llama, tmp_path, objective, ranks, budget):
    rows, output = with_a_common_prefix(flags, tmp_path, KINDS[objective]), flags["output_dir"]
    train(ranks, **flags, micro_batch_tokens=budget)
    model = plain.load(llama)
    loss = kto_loss(llama, flags["dataset_name"], rows) if objective == "kto" else getattr(plain, objective)(llama)
    plain.assert_same_steps(output, plain.train(model, loss, rows, flags))
    plain.assert_same_weights(plain.load(output / "final").state_dict(), model.state_dict())
    sequences = sequences_of(llama, rows[:9])
    assert column(output, "computed_tokens")[0] < sum(map(len, sequences)) / 2


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "gpt2"])
def test_windows_soft_capping_sinks_and_learned_positions(flags, tmp_path, family):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0) if family == "gpt2" else {}
    folder, rows = tiny.save(tmp_path / "model", family, **no_dropout), with_a_common_prefix(flags, tmp_path, "single")
    train(**flags | {"model_name": folder}, router_loss_weight=0, gradient_checkpointing="none")
    plain.assert_same_steps(flags["output_dir"], plain.train(plain.load(folder), plain.sft(folder), rows, flags))


def test_the_router_loss_counts_the_other_ranks_pieces(flags, tmp_path):
    folder = tiny.save(tmp_path / "model", "mixtral", router_aux_loss_coef=0.5)
    rows = with_a_common_prefix(flags, tmp_path, "single")
    train(**flags | {"model_name": folder})
    expected = plain.train(plain.load(folder), with_router_loss(folder), rows, flags)
    plain.assert_same_steps(flags["output_dir"], expected)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"objective": "reward", "deepspeed_config": "zero2"}, 1e-4),
        ({"objective": "ppo", "lora_r": 4, "lora_targets": ["q_proj", "down_proj"]}, 1e-4),
        ({"objective": "sft", "precision": "bf16"}, 3e-2),
    ],
)
@pytest.mark.slow
def test_turning_it_off_changes_only_the_computed_tokens(flags, tmp_path, changes, tolerance):
    with_a_common_prefix(flags, tmp_path, "pair")
    flags |= {"eval_dataset": flags["dataset_name"], **changes}
    train(**flags)
    train(**flags | {"output_dir": (off := tmp_path / "off")}, prefix_across_ranks="false")
    for name in ("loss", "grad_norm", "eval_loss", "tokens"):
        assert column(flags["output_dir"], name) == pytest.approx(column(off, name), rel=tolerance, abs=1e-6)
    assert column(flags["output_dir"], "computed_tokens")[0] <= column(off, "computed_tokens")[0] - 150


@pytest.mark.slow
def test_two_ranks_compute_and_are_credited_with_what_one_would(flags, llama, tmp_path):
    rows = [{"prompt": SYSTEM + f"{word}\n", "completion": "yes"} for word in "abcd"]
    flags |= {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "batch_size": 4}
    flops = []
    for ranks in (1, 2):
        train(ranks, **flags | {"output_dir": (output := tmp_path / str(ranks))}, bench_start=0, bench_steps=1)
        bench = json.loads((output / "bench.json").read_text())
        flops.append(ranks * bench["tflops_per_device"] * bench["seconds_per_step"]["mean"])
        assert column(output, "computed_tokens") == [len(trees.prefixes(sequences_of(llama, rows)))]
    assert flops[1] == pytest.approx(flops[0])
    plan = json.loads(zerotune("plan", "--ranks", 2, json=True, **flags).splitlines()[-1])
    assert plan["shared_fraction"] == pytest.approx(bench["shared_fraction"])
