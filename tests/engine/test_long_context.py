"""MLP tiles, activation offloading and sequence parallelism leave every result that of plain PyTorch."""

import json
import random

import pytest
from peft import LoraConfig, get_peft_model

from tests.checkpoint.runs import assert_same_run, stop
from tests.engine.test_prefix_sharing import KINDS, kto_loss, sequences_of, with_router_loss
from tests.model import sweep
from tests.model.test_current_families import each_family, start
from tests.objectives import test_distill as distill
from tests.objectives.test_grpo import ROWS as PROMPTS
from tests.objectives.test_grpo import grpo, plain_grpo, sampled, talker  # noqa: F401
from tests.support import families, plain, tiny, trees
from tests.support.ranks import Launch, column, metrics, train, words, zerotune

TILES = {"mlp_tile_tokens": 7}
OFFLOAD = {"activation_offloading": True}


def everything(ranks_per_row):
    return TILES | OFFLOAD | {"sequence_parallel": ranks_per_row}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def long_rows():
    """With four rows to a step, the second step is one row whose only targets are on the last rank."""
    rng = random.Random(0)
    last = {"prompt": tiny.sentence(rng, 61, 61) + "\n", "completion": "yes"}
    return [*trees.rows("single", 4, seed=2), last]


@pytest.fixture
def flags(flags):
    return flags | {"batch_size": 4, "max_steps": 3}


def _mechanisms():
    quick = {("gemma2", 2), ("qwen3_5_text", 4)}
    for family in ("llama", "gemma2", "gemma3_text", "gpt_oss", "qwen3_moe", "qwen3_5_text"):
        for ranks in (2, 4):
            cases = {"tiles": TILES, "offload": OFFLOAD, "divided": {"sequence_parallel": ranks}}
            cases["all"] = everything(ranks)
            if ranks == 4:
                cases["all in two groups"] = everything(2)
            for name, options in cases.items():
                marks = () if name == "all" and (family, ranks) in quick else pytest.mark.slow
                yield pytest.param(family, ranks, options, id=f"{family}-{ranks}-{name}", marks=marks)


@pytest.mark.parametrize(("family", "ranks", "options"), list(_mechanisms()))
def test_each_tensors_update_is_that_of_plain_pytorch(flags, tmp_path, family, ranks, options):
    if family in tiny.FAMILIES:
        folder = words_in = tiny.save(tmp_path / "model", family)
    else:
        folder = families.save(tmp_path / "model", family)
        words_in = folder / "tokenizer"
    rows = long_rows()
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags |= {"model_name": folder, "tokenizer_name": words_in, "dataset_name": data, "router_loss_weight": 0}
    output = train(ranks, **flags, **options)
    assert "Long context: " in output and "no MLP" not in output
    plain.assert_follows(flags, plain.load(folder), plain.sft(words_in), rows, tolerance=3e-4)


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks"), [(6, 2, 4), slow(2, 1, 3), slow(10, 2, 3), slow(7, 7, 2), slow(9, 3, 2)]
)
def test_any_number_of_heads_with_lora_on_sharded_weights(flags, tmp_path, heads, key_heads, ranks):
    shape = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": 4 * heads}
    folder, rows = tiny.save(tmp_path / "model", "gpt_oss", **shape), long_rows()
    targets = ["q_proj", "v_proj"]
    model = get_peft_model(plain.load(folder), LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    flags |= {"model_name": folder, "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    options = {"load_lora_from": tmp_path / "adapter", "shard_frozen_weights": "true", "router_loss_weight": 0}
    train(ranks, **flags, **options, **everything(ranks))
    plain.assert_follows(flags, model, plain.sft(folder), rows)


@pytest.mark.parametrize(("objective", "ranks"), [("dpo", 2), slow("kto", 2), slow("dpo", 4), slow("kto", 4)])
def test_sequence_losses_with_their_reference_pass(flags, llama, tmp_path, objective, ranks):
    rows = trees.rows(KINDS[objective], 9, seed=3)
    flags["dataset_name"] = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    train(ranks, **flags, **everything(2), micro_batch_tokens=60)
    loss = kto_loss(llama, flags["dataset_name"], rows) if objective == "kto" else plain.dpo(llama)
    plain.assert_follows(flags, plain.load(llama), loss, rows)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"objective": "reward", "deepspeed_config": "zero2"}, 1e-4),
        slow({"objective": "sft", "deepspeed_config": "zero3"}, 1e-4),
        slow({"objective": "ppo", "lora_r": 4}, 1e-4),
        slow({"objective": "dpo", "lora_r": 4, "load_in_4bit": True, "shard_frozen_weights": "true"}, 1e-3),
        slow({"objective": "dpo", "prefix_sharing": "false", "gradient_checkpointing": 1}, 1e-4),
        slow({"objective": "sft", "precision": "bf16", "deepspeed_config": "zero3_offload_params"}, 3e-2),
        slow({"objective": "sft", "precision": "fp16"}, 3e-2),
    ],
)
def test_every_metric_of_training_and_evaluation_stays(flags, config, tmp_path, changes, tolerance):
    # From the default loss scale, fp16 would overflow at first, and sooner on more ranks.
    flags["deepspeed_config"] = config(fp16={"enabled": "auto", "initial_scale_power": 8})
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", trees.rows("pair", 9, seed=4))
    flags |= {"dataset_name": file, "eval_dataset": file, **changes}
    train(**flags, **everything(2))
    train(1, **flags | {"output_dir": tmp_path / "plain"})
    for ours, theirs in zip(metrics(flags["output_dir"], "step"), metrics(tmp_path / "plain", "step"), strict=True):
        names = [name for name in theirs if "second" not in name and "memory" not in name and "time" not in name]
        assert {"loss", "eval_loss"} & set(names)
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], tolerance, 1e-5)


@pytest.mark.parametrize("ranks", [2, slow(4)])
def test_grpo(grpo, talker, ranks):  # noqa: F811
    options = {"beta": 0.3}
    train(ranks, **grpo, **options, **everything(2))
    plain.assert_follows(grpo, plain.load(talker), plain_grpo(sampled(), plain.load(talker), options), PROMPTS, 1e-3)


def test_distillation_from_cached_logits(flags, llama, tmp_path):
    teacher = tiny.save(tmp_path / "teacher", "gemma2", seed=1, vocabulary=350)
    train(**flags, **everything(2), teacher_model=teacher, teacher_top_k=5, sft_weight=0.3)
    loss = distill.from_data(llama, teacher, distill.on_top_five, sft_weight=0.3)
    plain.assert_follows(flags, plain.load(llama), loss, distill.ROWS)


@pytest.mark.parametrize("family", ["qwen3", slow("bloom")])
def test_distillation_on_policy_with_a_teacher_that_is_divided_or_padded(flags, llama, tmp_path, family):
    teacher = tiny.save(tmp_path / "teacher", family, seed=1)
    line = words(**flags, **everything(2), teacher_model=teacher, on_policy=True, max_completion_length=5)
    result = Launch(distill.recording_samples, line, tmp_path / "samples.jsonl").finish()
    assert result.statuses == [0, 0], result.output
    assert ("runs without sequence parallelism" in result.output) == (family == "bloom")
    loss = distill.on_samples(tmp_path / "samples.jsonl", teacher)
    plain.assert_follows(flags, plain.load(llama), loss, distill.ROWS)


def test_the_router_loss_counts_the_other_ranks_tokens(flags, tmp_path):
    folder, rows = tiny.save(tmp_path / "model", "mixtral", router_aux_loss_coef=0.5), long_rows()
    flags |= {"model_name": folder, "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    train(**flags, **everything(2))
    plain.assert_follows(flags, plain.load(folder), with_router_loss(folder), rows)


@pytest.mark.parametrize("rope_type", ["dynamic", slow("longrope")])
def test_frequencies_that_depend_on_the_length_are_those_of_the_whole_sequence(flags, tmp_path, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0}
    if rope_type == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 44}
    folder = tiny.save(tmp_path / "model", rope_parameters=rope, max_position_embeddings=44)
    rows = sorted(long_rows(), key=lambda row: -len(row["prompt"] + row["completion"]))
    flags |= {"model_name": folder, "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    assert "each example runs alone" in train(**flags, max_length=500, sequence_parallel=2)

    def loss(model, rows):
        encode, logps = plain.encoder(folder), []
        for row in rows:
            plain.token_logps(model, [5, 6], 1)  # transformers would keep the frequencies of a longer sequence.
            logps.extend(plain.token_logps(model, *encode(row["prompt"], row["completion"])))
        return -sum(logps) / len(logps)

    plain.assert_follows(flags, plain.load(folder), loss, rows)


@each_family(quick=[])
def test_current_families(tmp_path, config, family):
    flags = start(tmp_path, config, family)
    if family.startswith(("qwen4_exp", "qwen4_moe")):
        assert "must see whole sequences" in train(**flags, sequence_parallel=2, status=2)
        output = train(**flags, **TILES, **OFFLOAD, override_checkpoints=True)
    else:
        output = train(3, **flags, **everything(3))
    assert "no MLP" not in output
    sweep.assert_exact(tmp_path, family)


def test_a_run_resumes_with_another_combination_on_another_number_of_ranks(flags, tmp_path):
    flags["dataset_name"] = tiny.write_jsonl(tmp_path / "rows.jsonl", trees.rows("pair", 9, seed=5))
    train(1, **flags | {"output_dir": tmp_path / "unbroken"})
    stop(1, flags | everything(2))
    assert json.loads((flags["output_dir"] / "run.json").read_text())["options"]["sequence_parallel"] == 2
    assert "Long context" not in train(1, **flags)
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 1e-5)


@pytest.mark.slow
def test_with_no_flag_idle_ranks_divide_a_long_row_and_no_short_one(flags, tmp_path):
    folder = tiny.save(tmp_path / "model", max_position_embeddings=16384, num_hidden_layers=1)
    rows = [*tiny.rows("single", 3), {"prompt": "a\n", "completion": tiny.sentence(random.Random(0), 8300, 8300)}]
    flags |= {"model_name": folder, "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "max_steps": 1}
    assert "Long context: 2 ranks divide each example of more than 2,048 tokens (an estimated" in train(**flags)
    assert column(flags["output_dir"], "computed_tokens")[0] <= sum(map(len, sequences_of(folder, rows))) + 2
    model = plain.load(folder)
    model.set_attn_implementation("sdpa")
    plain.assert_follows(flags, model, plain.sft(folder), rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 3, "sequence_parallel": 2}, "must divide the number of ranks, which is 3"),
        ({"ranks": 2, "sequence_parallel": 2, "layout": "padded"}, "because it runs on the padded path"),
    ],
)
def test_the_plan_refuses_what_cannot_be_had(flags, options, message):
    assert message in zerotune("plan", *words(**options), **flags, status=2)


def test_a_recurrent_layer_of_an_unknown_kind_is_refused(tmp_path, config):
    output = train(**start(tmp_path, config, "jamba"), sequence_parallel=2, status=2)
    assert "cannot be divided among ranks exactly, because its JambaMambaMixer must see whole sequences" in output


@pytest.mark.slow
def test_expert_parallelism_divides_rows_and_keeps_its_experts_whole(flags, config, tmp_path):
    folder, rows = tiny.save(tmp_path / "model", "qwen3_moe"), long_rows()
    flags |= {"model_name": folder, "dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    flags["deepspeed_config"] = config(expert_parallel={"enabled": True, "autoep_size": 2})
    assert "no MLP that can run in tiles" in train(**flags, **everything(2), router_loss_weight=0)
    plain.assert_follows(flags, plain.load(folder), plain.sft(folder), rows)
