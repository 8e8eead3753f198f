import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.ranks import ROOT
from zerotune.commands import check_quickly, read_request
from zerotune.errors import UserError
from zerotune.settings import conflicts, docs_page, request
from zerotune.settings.flags import Parser, given_values
from zerotune.settings.yaml_file import read_yaml


def parse(line, ranks=2):
    return request(given_values(Parser("train", "").add_options().read(line.split())), ranks).checked()


def test_a_flag_beats_the_yaml_which_beats_the_json(tmp_path):
    optimizer = {"type": "Adam", "params": {"lr": 0.3, "betas": [0.8, 0.9], "weight_decay": 0.5}}
    (tmp_path / "ds.json").write_text(
        json.dumps({"train_batch_size": 16, "optimizer": optimizer, "gradient_accumulation_steps": 4})
    )
    (tmp_path / "o.yaml").write_text(
        "\ufeffmodel_name: m\r\nlearning_rate: 2e-1\r\nweight_decay: 0.25\r\nkernels: off\r\nno_shuffle: "
        "yes\r\nmodel_revision: 007\r\n"
    )
    settings = parse(
        f"--config {tmp_path}/o.yaml --deepspeed --deepspeed_config {tmp_path}/ds.json --lr 0.1 --local_rank=0"
    )
    options = SimpleNamespace(**settings.values)
    assert (options.learning_rate, options.weight_decay, options.adam_betas, options.batch_size) == (
        0.1,
        0.25,
        (0.8, 0.9),
        16,
    )
    assert (options.kernels, options.no_shuffle, options.model_revision, options.precision) == (
        "off",
        True,
        "007",
        "fp32",
    )
    assert settings.deepspeed.example_cap(16, 2) == 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--objective sft --simpo_margin 1", ["simpo_margin"]),
        ("--objective dpo --loss my.py:f --slic_lambda 1 --label_smoothing 0.1", ["label_smoothing", "slic_lambda"]),
        ("--objective dpo --loss simpo --simpo_margin 1", []),
    ],
)
def test_options_that_the_loss_does_not_read_are_named(line, expected):
    assert conflicts.ignored(parse(line)) == expected


def test_a_flag_that_replaces_a_jsons_section_is_recorded(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"optimizer": {"type": "SGD"}, "scheduler": {"type": "WarmupLR"}}))
    assert parse(f"--deepspeed_config {tmp_path}/ds.json").deepspeed.replaced == ()
    assert parse(f"--deepspeed_config {tmp_path}/ds.json --optimizer rmsprop").deepspeed.replaced == ("optimizer",)


def test_all_mistakes_are_reported_together():
    with pytest.raises(
        UserError, match=r"(?s)(?=.*--batch_size is '0')(?=.*--adam_betas)(?=.*--learning_rate is 'nan')"
    ):
        parse("--batch_size 0 --adam_betas 0.9 --learning_rate nan")
    with pytest.raises(UserError, match=r"(?s)--beta is for.*--load_in_4bit needs LoRA.*not a regular expression"):
        parse("--objective sft --beta 0.2 --load_in_4bit --trainable (")


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"optimizer": {"type": "Muon"}}, "optimizer.type Muon"),
        ({"zero_optimization": {"zenflow": {}}}, "zero_optimization.zenflow"),
        ({"zero_optimization": {"offload_optimizer": {"super_offload": True}}}, "super_offload"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel.autotp_size"),
        ({"compile": {"deepcompile": True}}, "compile.deepcompile"),
        ({"expert_parallel": {"expert_tensor_parallel_size": 2}}, "expert_tensor_parallel_size"),
        ({"steps_per_print": "auto"}, "steps_per_print"),
        ({"zero_optimisation": {"stage": 3}}, "Did you mean zero_optimization"),
    ],
)
def test_a_json_is_refused_by_key(tmp_path, config, key):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=key):
        parse(f"--deepspeed_config {tmp_path}/ds.json")


def test_the_options_page_is_current():
    assert (ROOT / "docs" / "options.md").read_text() == docs_page.page(), "run `make options`"


@pytest.mark.parametrize("line", ["--help", "--nonsense", "preview --model_name {llama} --dataset_name {data}"])
def test_help_errors_and_preview_do_not_import_deepspeed(line, llama, files):
    words = line.format(llama=llama, data=files["single"]).split()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "zerotune", *words], capture_output=True, text=True
    )
    assert done.returncode == (2 if line == "--nonsense" else 0)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "deepspeed" not in imported and ("torch" not in imported or line.startswith("preview"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "special_tokens: [&a0 [x], " + ", ".join(f"&a{n + 1} [{f'*a{n},' * 9}]" for n in range(12)) + "]",
            "flat list",
        ),
        ("special_tokens: [&a " + "x" * 10**5 + ", *a" * 9999 + "]", "flat list"),
        ("seed: 1\n" * 10**5, "over the limit"),
        ("num_train_epochs: 1e308", "--num_train_epochs is '1e308', but it should be less"),
    ],
    ids=["nested aliases", "flat aliases", "large", "epochs"],
)
def test_a_yaml_file_that_stands_for_too_much_is_refused(tmp_path, content, message):
    (tmp_path / "job.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        request(read_yaml(str(tmp_path / "job.yaml"))).checked()


@pytest.mark.parametrize(
    ("line", "tokens"),
    [("<a>,<b>", ("<a>", "<b>")), ("<a>, [B] <c>", ("<a>", "[B]", "<c>")), ("<a,b>", ("<a,b>",))],
)
def test_lists_may_be_written_with_commas(tmp_path, line, tokens):
    (tmp_path / "job.yaml").write_text(f"special_tokens: {line}\nlora_r: 2")
    parsed = Parser("train", "").add_options().read(["--config", str(tmp_path / "job.yaml"), "--lora_targets", "q,v"])
    options = SimpleNamespace(**request(given_values(parsed)).checked().values)
    assert (options.special_tokens, options.lora_targets) == (tokens, ("q", "v"))


def test_batch_keys_that_contradict_each_other_are_refused(config):
    keys = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}
    assert (
        request({"deepspeed_config": config(train_batch_size=64, **keys)}, ranks=2).checked().general.batch_size == 64
    )
    with pytest.raises(UserError, match="train_batch_size 7 is not"):
        request({"deepspeed_config": config(train_batch_size=7, **keys)}).checked()


@pytest.mark.parametrize("flag", ["dataset_name", "config", "deepspeed_config", "preprocessor"])
def test_a_path_that_starts_with_a_tilde_and_names_no_user_is_a_path(flag):
    name = "~$data.py:f" if flag == "preprocessor" else "~$data.csv"
    with pytest.raises(UserError, match=r"~\$data"):
        check_quickly(read_request(Parser("train", ""), ["--model_name", "m", f"--{flag}", name])[1])


def test_a_url_is_no_output_folder():
    with pytest.raises(UserError, match="s3://bucket/run is a URL"):
        parse("--output_dir s3://bucket/run")


@pytest.mark.parametrize(
    ("line", "data", "learning_rate"),
    [("", "instructions", 1e-4), ("--loss simpo", "pairs", 1e-5), ("--objective csft", "pairs", 1e-4)],
)
def test_the_demo_has_data_that_suits_its_objective(line, data, learning_rate):
    settings = parse(line)
    assert Path(settings.data.dataset_name[0]).read_bytes() == (ROOT / f"zerotune/demo/{data}.jsonl").read_bytes()
    assert settings.optimizer.learning_rate == learning_rate


@pytest.mark.parametrize(
    ("line", "learning_rate", "beta"),
    [("dpo", 1e-6, 0.1), ("dpo --loss simpo --lora_r 2", 1e-5, 2.0), ("dpo --loss slic --beta 0.1", 1e-6, 0.1)],
)
def test_defaults_come_from_the_objective(line, learning_rate, beta):
    settings = parse(f"--model_name m --objective {line}")
    resolved = settings.optimizer_spec.learning_rate, settings.make_objective().options.beta
    assert resolved == pytest.approx((learning_rate, beta))
