"""How the keys of other trainers' recipes become options."""

import dataclasses
import json
import shlex

import pytest

from tests.support import tiny
from tests.support.ranks import ROOT, zerotune
from zerotune.errors import UserError
from zerotune.settings import request
from zerotune.settings.flags import Parser, given_values
from zerotune.settings.recipes.counterparts import COUNTERPARTS
from zerotune.settings.recipes.page import page
from zerotune.settings.recipes.table import KEYS, RULES
from zerotune.settings.schema import all_fields
from zerotune.training.data_defaults import objective_defaults

RECIPE = "model_name_or_path: m\ndataset_name: a/b\n"


@pytest.fixture
def read(tmp_path):
    def read(text="", line="", ranks=1, start=RECIPE):
        (tmp_path / "r.yaml").write_text(start + text)
        parsed = Parser("train", "").add_options().read(["--config", str(tmp_path / "r.yaml"), *shlex.split(line)])
        return request(given_values(parsed), ranks).checked()

    return read


def trl_configs():
    trl = pytest.importorskip("trl")
    kinds = (trl.SFTConfig, trl.DPOConfig, trl.KTOConfig, trl.RewardConfig)
    return (*kinds, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig)


def test_the_table_covers_every_key_of_trls_configs():
    trl = pytest.importorskip("trl")
    kinds = (*trl_configs(), trl.GRPOConfig, trl.DistillationConfig)
    theirs = {field.name for kind in kinds for field in dataclasses.fields(kind) if field.init}
    assert theirs - {*KEYS, *all_fields()} == set()


def test_each_key_has_one_rule_and_the_page_is_current():
    assert len(KEYS) == sum(len(rule.keys) for rule in RULES) and not COUNTERPARTS.keys() & {*KEYS, *all_fields()}
    assert (ROOT / "docs" / "migrating.md").read_text() == page(), "run `make options`"


@pytest.mark.parametrize("index", range(4))
def test_a_recipe_that_spells_out_trls_defaults_is_the_same_as_one_that_leaves_them_out(read, index):
    kinds = trl_configs()
    fields = (field for kind in (kinds[index], *kinds[4:]) for field in dataclasses.fields(kind) if field.init)
    stated = {field.name: field.default for field in fields if isinstance(field.default, str | int | float)}
    stated = {name: getattr(value, "value", value) for name, value in stated.items()} | {"use_peft": True}
    short = read("use_peft: true", f"--objective {kinds[index].__name__.removesuffix('Config').lower()}")
    long = read(
        "".join(f"{name}: {json.dumps(value)}\n" for name, value in stated.items()),
        f"--objective {short.objective_name}",
    )
    names = ("batch_size", "lr_scheduler", "warmup", "weight_decay", "max_length", "num_train_epochs", "seed")
    names += ("adam_betas", "adam_eps", "max_grad_norm", "lora_r", "lora_alpha", "lora_dropout", "eval_fraction")
    assert {name: short.values[name] for name in names} == {name: long.values[name] for name in names}
    requested = request({"model_name_or_path": "m", "dataset_name": "a/b", "use_peft": True})
    short = short.what_if(**objective_defaults(requested, short))
    assert short.optimizer_spec.learning_rate == long.optimizer.learning_rate
    assert short.data.no_shuffle == long.data.no_shuffle


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {"batch_size": 16, "lr_scheduler": "linear", "warmup": 0, "weight_decay": 0, "eval_fraction": 0}),
        ("per_device_train_batch_size: 3\ngradient_accumulation_steps: 5", {"batch_size": 30}),
        ("gradient_checkpointing: true\nmax_seq_length: 77", {"gradient_checkpointing": "all", "max_length": 77}),
        ("max_length: null", {"max_length": 1 << 20}),
        ("lr_scheduler_type: constant\nwarmup_steps: 5", {"lr_scheduler": "constant", "warmup": 0}),
        ("lr_scheduler_type: constant_with_warmup\nwarmup_steps: 5\nwarmup_ratio: 0.5", {"warmup": 5}),
        (
            "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs:\n  min_lr_rate: 0.25\nlearning_rate: 4.0e-3",
            {"lr_scheduler": "cosine", "min_lr": 1e-3},
        ),
        ("optim: paged_adamw_32bit\nadam_beta2: 0.95", {"optimizer": "adamw", "adam_betas": (0.9, 0.95)}),
        ("torch_dtype: bfloat16", {"precision": "bf16"}),
        ("bf16: false", {"precision": "fp32"}),
        ("dtype: float32\nfp16: true", {"precision": "fp16"}),
        ("use_peft: true\nlora_target_modules: q_proj,v_proj", {"lora_r": 16, "lora_targets": ("q_proj", "v_proj")}),
        ("use_peft: true\nlora_r: 64", {"lora_r": 64, "lora_alpha": 32, "lora_dropout": 0.05}),
        ("lora_r: 64\nlora_target_modules: [q_proj]", {"lora_r": 0, "lora_targets": ()}),
        ("loss_type: [ipo, sft]\nloss_weights: [1, 0.5]", {"loss": "ipo", "sft_weight": 0.5}),
        ("eval_strategy: epoch\neval_steps: 5", {"eval_epochs": 1, "eval_steps": 0, "eval_split": "test"}),
        ("eval_strategy: no\neval_steps: 5", {"eval_steps": 0, "eval_fraction": 0}),
        ("eval_strategy: steps\nlogging_steps: 7", {"eval_steps": 7, "eval_fraction": None}),
        (
            "save_steps: 9\nsave_total_limit: 1",
            {"checkpoint_steps": 9, "keep_checkpoints": 1, "checkpoint_minutes": 30},
        ),
        ("save_strategy: epoch\nsave_total_limit: 5", {"checkpoint_epochs": 1, "checkpoint_minutes": 0}),
        (
            "overwrite_output_dir: true\nresume_from_checkpoint: true",
            {"override_checkpoints": False, "resume_from": None},
        ),
        ("push_to_hub: true\noutput_dir: data/mine", {"push_to_hub": "mine"}),
        (
            "hub_model_revision: v1\nlr_scheduler_type: inverse_sqrt",
            {"hub_revision": "v1", "lr_scheduler": "inverse_sqrt"},
        ),
        ("loss_type: orpo\nbeta: 0.05", {"loss": "orpo", "beta": 0.05}),
        (
            "loss_type: simpo\nbeta: 2\nsimpo_gamma: 1.5\ncpo_alpha: 0",
            {"loss": "simpo", "simpo_margin": 0.75, "sft_weight": 0},
        ),
        ("loss_type: simpo", {"beta": 0.1, "simpo_margin": 5, "sft_weight": 1}),
        (
            "reward_funcs: [a.f, a.g]\nreward_model_name_or_path: r\nreward_weights: [3, 1, 2]",
            {"reward_weights": (1, 2, 3), "drop_last": True, "max_length": 1 << 20},
        ),
        ("reward_funcs: a.f\nshuffle_dataset: false\nuse_peft: true", {"no_shuffle": True, "lora_dropout": 0.05}),
        ("reward_funcs: a.f\ndisable_dropout: true\nuse_peft: true", {"lora_dropout": 0}),
        (
            "reward_funcs: a.f\ndataset_prompt_column: problem\nsystem_prompt: Think.",
            {"columns": ("prompt=problem",), "system_prompt": "Think."},
        ),
        ("teacher_model_name_or_path: t\nbeta: 1", {"objective": "distill", "on_policy": True, "learning_rate": 1e-6}),
        ("push_to_hub: false\nhub_model_id: me/mine", {"push_to_hub": None}),
        ("report_to:\n- tensorboard\n- trackio", {"report_to": ("tensorboard",)}),
        (
            "dataset_config: c\ndataset_train_split: train_sft[:5%]\ndataset_test_split: test_sft\ndo_eval: true",
            {
                "dataset_name": ("a/b::config=c,split=train_sft[:5%]",),
                "eval_dataset": ("a/b::config=c,split=test_sft",),
            },
        ),
        (
            "dataset_mixer:\n  x/y: 0.5\ndataset_splits: [train_sft, test_sft]\ndo_eval: true",
            {"dataset_name": ("x/y::split=train_sft,weight=0.5",), "eval_dataset": ("x/y::split=test_sft",)},
        ),
        (
            "dataset_mixture:\n  datasets:\n  - {id: x/y, config: default, split: s, columns: [chosen, rejected], "
            "weight: 1.0}\n  test_split_size: 20\n  seed: 0",
            {"dataset_name": ("x/y::split=s,weight=1.0,only=chosen+rejected",), "eval_rows": 20},
        ),
        (
            "datasets:\n- path: json\n  name: null\n  data_files: [p.jsonl, q.jsonl]",
            {"dataset_name": ("p.jsonl", "q.jsonl")},
        ),
    ],
)
def test_keys_map_to_their_counterparts(read, text, expected):
    values = read(text, ranks=2).values
    assert {name: values[name] for name in expected} == expected


def test_flags_are_spelled_as_transformers_parser_allows(read):
    line = (
        "--per-device-train-batch-size 2 --gradient_checkpointing --use_peft --lora_target_modules a b --bf16 True "
        """--no_remove_unused_columns --gradient_checkpointing_kwargs '{"use_reentrant": false}' --push_to_hub """
        "--hub_model_id me/mine --no_shuffle"
    )
    settings = read(line=line)
    names = ("batch_size", "gradient_checkpointing", "lora_targets", "precision", "push_to_hub", "no_shuffle")
    assert [settings.values[name] for name in names] == [2, "all", ("a", "b"), "bf16", "me/mine", True]
    assert sorted(settings.recipe.unused) == ["gradient_checkpointing_kwargs", "no_remove_unused_columns"]


def test_the_later_of_two_keys_for_one_thing_wins(read):
    settings = read("per_device_train_batch_size: 4", "--batch_size 6 --model_name mine")
    assert (settings.general.batch_size, settings.model.model_name) == (6, "mine")
    assert not settings.recipe.batch_follows_ranks and len(settings.recipe.remarks) == 2
    assert read("batch_size: 6", "--per_device_train_batch_size 4").general.batch_size == 4


def test_a_key_that_only_logs_leaves_our_own_defaults_alone(read):
    own = "model_name: m\ndataset_name: a/b\n"
    assert read("logging_steps: 5", start=own).values == read(start=own).values


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("neftune_noise_alpha: 5\nuse_dora: true", "(?s)neftune_noise_alpha is not supported.*use_dora"),
        ("teacher_model_name_or_path: t\nbeta: 0.5", "beta: 0.5 is not supported.*reverse KL"),
        ("loss_type: sigmoid\ncpo_alpha: 1", "cpo_alpha: 1 is not supported"),
        ("disable_dropout: false", "disable_dropout: [fF]alse is not supported"),
        ("rope_scaling: yarn", 'rope_scaling: yarn also needs the factor.*"factor": 4'),
        ("model_init_kwargs: {dtype: bfloat16}", "model_init_kwargs is not supported with dtype"),
        ("parallelism_config: {tp_size: 2}", "tp_size is not supported"),
        ("context_parallel_size: 2\ntiled_mlp: true", "(?s)sequence_parallel.*batch size.*memory plan"),
        ("optim: adafactor", "optim: adafactor is not supported"),
        ("lr_scheduler_type: polynomial", "polynomial is not supported"),
        ("lr_scheduler_type: cosine\nlr_scheduler_kwargs: {num_cycles: 2}", "num_cycles"),
        ("loss_type: dft", "dft is not supported"),
        ("loss_type: [sigmoid, hinge]", "loss_type.* is not supported"),
        ("loss_type: [sigmoid, sft]\nloss_weights: [0.8, 1]", "^loss_weights: .* with a weight of 1"),
        ("completion_only_loss: false", "Prompts are never in the loss"),
        ("hub_token: hf_secret", "^hub_token is not supported[^_]*HF_TOKEN[^_]*$"),
        ("per_device_train_batch_size: many", "per_device_train_batch_size: it should be a valid integer"),
        ("adam_epsilon: -1", r"--adam_eps \(from adam_epsilon\)"),
        ("per_device_train_batchsize: 2", "Did you mean per_device_train_batch_size"),
        ("base_model: m\nsequence_len: 9\nlora_rank: 8", "(?s)Axolotl's.*model_name.*max_length.*Factory's.*lora_r"),
        ("datasets:\n- {path: x/y, type: alpaca}", "Axolotl's type is not needed"),
        (
            "env:\n  0: &0 [x]\n" + "".join(f"  {n + 1}: &{n + 1} [{f'*{n}, ' * 9}]\n" for n in range(12)),
            "env is too large",
        ),
    ],
)
def test_what_would_change_the_maths_is_refused_with_the_reason(read, text, cause):
    with pytest.raises(UserError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("rope_scaling:\n  type: yarn\n  factor: 4.0\n  truncate: False\n  rope_theta: 1e6", ""),
        ("model_init_kwargs:\n  rope_theta: 1000000\n  rope_scaling: {type: yarn, factor: 4, truncate: false}", ""),
        ("", """--rope_scaling '{"type": "yarn", "factor": 4, "truncate": false, "rope_theta": 1e6}'"""),
    ],
)
def test_rope_scaling_has_the_same_values_however_it_is_given(read, text, line):
    expected = {"type": "yarn", "factor": 4, "truncate": False, "rope_theta": 1e6}
    assert read(text, line).model.rope_scaling == expected


def test_ranks_that_divide_a_sequence_count_once_in_the_batch_size(read, monkeypatch):
    settings = read("per_device_train_batch_size: 3\nparallelism_config: {cp_size: 2, dp_shard_size: 4}", ranks=8)
    assert (settings.general.batch_size, settings.speed.sequence_parallel) == (12, 2)
    with pytest.raises(UserError, match="6 ranks cannot be divided into groups of 4"):
        read("parallelism_config: {sp_size: 4}", ranks=6)
    monkeypatch.setenv("PARALLELISM_CONFIG_SP_SIZE", "4")
    settings = read("per_device_train_batch_size: 3", ranks=8)
    assert (settings.general.batch_size, settings.speed.sequence_parallel) == (6, 4)


def test_only_a_recipes_false_leaves_activation_offloading_to_the_plan(read):
    chosen = [read(f"activation_offloading: {value}").speed.activation_offloading for value in (False, True, "disk")]
    assert chosen == ["auto", "true", "true"]
    own = read("activation_offloading: false", start="model_name: m\ndataset_name: a/b\n")
    assert own.speed.activation_offloading == "false"


def test_a_reward_models_recipe_drops_long_pairs(tmp_path, llama):
    rows = [{"prompt": "a", "chosen": " yes" * count, "rejected": " no"} for count in (1, 50)]
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    output = zerotune("preview", objective="reward", model_name_or_path=llama, dataset_name=data, max_length=20)
    assert "dropped 1 row longer than --max_length: row 1" in output and "truncated" not in output


def test_a_generation_batch_is_counted_in_optimizer_steps(read):
    grpo = "reward_funcs: think_format_reward\nper_device_train_batch_size: 8\ngradient_accumulation_steps: 2\n"
    assert read(grpo + "steps_per_generation: 6\ntop_k: -1").values["steps_per_generation"] == 3
    assert read(grpo + "generation_batch_size: 64", ranks=2).values["steps_per_generation"] == 2
    assert read(grpo + "delta: 2").values["steps_per_generation"] == 1
    with pytest.raises(UserError, match="must be a multiple of 2"):
        read(grpo + "steps_per_generation: 3")
    with pytest.raises(UserError, match="delta: 2 is not supported"):
        read(grpo + "delta: 2\nnum_iterations: 2")
