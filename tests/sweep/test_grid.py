"""From flags and YAML to named runs."""

import shlex

import pytest

from zerotune.commands.sweep import _parser
from zerotune.errors import UserError
from zerotune.settings.yaml_file import read_yaml
from zerotune.sweep.grid import make_grid, sweep_folder_of
from zerotune.sweep.ledger import SweepLedger
from zerotune.sweep.lists import given_lists
from zerotune.sweep.names import name_runs


@pytest.fixture
def grid(files):
    def make(line, ranks=1):
        words = shlex.split(line)
        if "--dataset_name" not in words:
            words += ["--dataset_name", str(files["pair"])]
        return make_grid(given_lists(_parser().read(["--model_name", "org/model", *words])), ranks)

    return make


def taken(grid, *names):
    return [tuple(run.settings.values[name] for name in names) for run in grid]


def test_each_combination_gets_a_readable_folder(grid):
    runs = grid("--lr 1e-5 1e-4 --beta 0.1 0.5 --max_steps 3")
    assert taken(runs, "learning_rate", "beta", "max_steps") == [
        (1e-5, 0.1, 3),
        (1e-5, 0.5, 3),
        (1e-4, 0.1, 3),
        (1e-4, 0.5, 3),
    ]
    assert list(name_runs(runs, {}))[:2] == ["learning_rate=1e-5,beta=0.1", "learning_rate=1e-5,beta=0.5"]
    assert str(sweep_folder_of(runs)) == "runs/model-pair-sweep"


def test_an_option_that_takes_several_words_is_swept_only_with_or(grid):
    runs = grid("--lora_r 4 --adam_betas 0.8 0.9 --lora_targets q_proj v_proj --or k_proj,o_proj --or null")
    assert taken(runs, "adam_betas", "lora_targets") == [
        ((0.8, 0.9), ("q_proj", "v_proj")),
        ((0.8, 0.9), ("k_proj", "o_proj")),
        ((0.8, 0.9), ()),
    ]
    assert next(iter(name_runs(runs, {}))) == "lora_targets=q_proj+v_proj"


def test_switches_and_recipe_keys_are_swept_too(grid):
    runs = grid("--no_shuffle --drop_last true false --per_device_train_batch_size 2 4", ranks=2)
    assert taken(runs, "no_shuffle", "drop_last", "batch_size") == [
        (True, True, 4),
        (True, True, 8),
        (True, False, 4),
        (True, False, 8),
    ]


def test_a_yaml_file_has_lists_and_lists_of_lists(grid, tmp_path):
    file = tmp_path / "sweep.yaml"
    file.write_text(
        "learning_rate: [1, 2]\n"
        "special_tokens: [<a>, <b>]\n"
        "adam_betas: [[0.9, 0.95], [0.8, 0.99]]\n"
        "chat_template_kwargs: [{think: false}, null]\n"
    )
    runs = grid(f"--config {file} --learning_rate 3")
    assert taken(runs, "learning_rate", "special_tokens") == [(3, ("<a>", "<b>"))] * 4
    assert taken(runs, "adam_betas", "chat_template_kwargs") == [
        ((0.9, 0.95), {"think": False}),
        ((0.9, 0.95), None),
        ((0.8, 0.99), {"think": False}),
        ((0.8, 0.99), None),
    ]
    with pytest.raises(UserError, match="adam_betas must be one value or a short, flat list"):
        read_yaml(str(file))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("beta: []", "beta is an empty list"),
        ("lora_targets: [[a], b]", "mixes lists and single values"),
        ("beta: [[[1]]]", "a short list of flat lists"),
        ("beta: [[1], [2]]", r"--beta is \['1'\]"),
    ],
)
def test_a_malformed_list_is_refused(grid, tmp_path, content, message):
    (tmp_path / "sweep.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        grid(f"--config {tmp_path / 'sweep.yaml'} --seed 1 2")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--beta 0.1", "nothing to sweep"),
        ("--output_dir a b", "--output_dir applies to the whole sweep"),
        ("--beta 1 2 --push_to_hub me/model", "each run would replace the one before"),
        ("--beta 1 2 --bench_start 1", "zerotune tune"),
        ("--betas 1 2", "Did you mean --beta"),
        (f"--seed {' '.join(map(str, range(501)))} --beta 1 2", "1,002 combinations"),
    ],
    ids=range(6),
)
def test_a_mistake_is_refused(grid, line, message):
    with pytest.raises(UserError, match=message):
        grid(line)


def test_every_bad_combination_is_named_at_once(grid):
    with pytest.raises(UserError) as raised:
        grid("--learning_rate 1e-4 fast --lora_r 0 8 --lora_alpha 16")
    lines = str(raised.value).splitlines()
    assert lines[:3] == [
        "3 of the 4 runs cannot train, so none has started.",
        "--learning_rate 1e-4 --lora_r 0:",
        "  --lora_alpha needs LoRA. Add --lora_r 16.",
    ]
    assert lines[3] == "--learning_rate fast --lora_r 0; --learning_rate fast --lora_r 8:"


def test_two_spellings_of_a_value_are_one_run(grid, capsys):
    assert taken(grid("--learning_rate 1e-4 0.0001 1e-3"), "learning_rate") == [(1e-4,), (1e-3,)]
    assert "--learning_rate 0.0001 is the same run as --learning_rate 1e-4" in capsys.readouterr().err


def test_any_text_gives_a_distinct_and_harmless_name(grid):
    prompts = ["../../up", "a/final", "b/final", "$(x) \x1b[2J", "日本", "中国", "x" * 500]
    names = list(name_runs(grid(f"--system_prompt {shlex.join(prompts)}"), {}))
    assert len(names) == len(prompts) and names[1:3] == ["system_prompt=a_final", "system_prompt=b_final"]
    assert all(len(name) < 60 and name.isascii() and not set(name) & set("/$ \x1b") for name in names)


def test_a_later_command_finds_the_folders_of_its_runs(grid, tmp_path):
    ledger = SweepLedger.open(tmp_path)
    ledger.begin(name_runs(grid("--learning_rate 1e-5 1e-4 --seed 1"), {}), done=[])
    earlier = SweepLedger.open(tmp_path).record["runs"]
    assert list(name_runs(grid("--learning_rate 0.0001 --seed 1 2"), earlier)) == ["learning_rate=1e-4", "seed=2"]
    assert list(name_runs(grid("--learning_rate 1e-5 1e-4 --seed 1 --max_steps 9"), earlier)) == list(earlier)


def test_trackers_can_tell_the_runs_apart_and_no_password_is_stored(grid, tmp_path):
    url = "http://me:hunter2@127.0.0.1:1"
    runs = name_runs(grid(f"--sampler_url {url}/a {url}/b --wandb_name trial"), {})
    ledger = SweepLedger.open(tmp_path)
    ledger.begin(runs, done=[])
    values = [ledger.values_of(name, run) for name, run in runs.items()]
    assert [value["wandb_name"] for value in values] == [f"trial/{name}" for name in runs]
    assert values[0]["sampler_url"] == f"{url}/a" and "hunter2" not in (tmp_path / "sweep.json").read_text()


def test_a_file_of_the_users_is_moved_aside_and_a_damaged_record_is_refused(grid, tmp_path):
    (tmp_path / "sweep.json").write_text('{"mine": 1}')
    SweepLedger.open(tmp_path).begin(name_runs(grid("--seed 1 2"), {}), done=[])
    assert (tmp_path / "other_sweep.json").read_text() == '{"mine": 1}'
    (tmp_path / "sweep.json").write_text((tmp_path / "sweep.json").read_text()[:60])
    with pytest.raises(UserError, match="sweep.json is damaged"):
        SweepLedger.open(tmp_path)
