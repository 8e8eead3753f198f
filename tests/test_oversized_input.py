"""Input that is far too large, or that holds a secret, gets a short refusal that names the cause."""

import json

import pytest

from tests.support import tiny
from tests.support.ranks import train, zerotune
from zerotune import UserError
from zerotune.settings import request
from zerotune.settings.yaml_file import read_yaml

CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
CHAIN = [
    {
        "message_id": f"m{at}",
        "parent_id": f"m{at - 1}" if at else None,
        "role": ("prompter", "assistant")[at % 2],
        "text": "a",
    }
    for at in range(5000)
]
CASES = {
    "deep.json": ("deepspeed_config", '{"a":' * 600 + "1" + "}" * 600, "nested more than"),
    "large.json": ("deepspeed_config", " " * (1 << 20) + "{}", "over the limit"),
    "mixer.yaml": (
        "config",
        json.dumps({"dataset_mixer": {f"d{at}": 1 for at in range(6000)}, "dataset_splits": ["train"] * 9000}),
        "the limit is 1,000",
    ),
    "many.yaml": ("config", json.dumps({"datasets": [{"path": "a"}] * 3000}), "the limit is 1,000"),
    "empty.yaml": ("config", "", "is empty"),
    "long_key.yaml": ("config", f"? {'k' * 100_000}\n: 1", "unknown key"),
    "loops.jinja": (
        "chat_template",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "steps to render",
    ),
    "data.jinja": ("chat_template", "a" * (2 << 20), "over the limit"),
    "calls.jsonl": (
        "dataset_name",
        json.dumps(
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [CALL] * 50_000}]}
        ),
        "the limit is 1,000",
    ),
    "chain.jsonl": ("dataset_name", "\n".join(map(json.dumps, CHAIN)), "over the limit of 200"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_with_its_limit(llama, files, tmp_path, name):
    flag, content, expected = CASES[name]
    (tmp_path / name).write_text(content)
    data = {} if flag == "config" else {"dataset_name": files["single"]}
    output = zerotune("preview", model_name=llama, **data | {flag: tmp_path / name}, apply_chat_template=True, status=2)
    assert expected in output and len(output) < 5000


@pytest.mark.parametrize(
    "changes",
    [{"num_generations": 65536}, {"max_completion_length": 1 << 20, "num_generations": 64}, {"temperature": 1e-40}],
)
def test_sampling_beyond_its_limits_is_refused(changes):
    with pytest.raises(UserError, match=f"--{next(iter(changes))}"):
        request({"model_name": "m", "reward_funcs": "my.py:f", **changes}).checked()


@pytest.mark.parametrize(
    ("text", "value"),
    [("2024-07-26",) * 2, ("2024-13-45",) * 2, ("=",) * 2, ("9" * 10_000,) * 2, ("false", False), ("1.5", 1.5)],
    ids=lambda value: str(value)[:10],
)
def test_a_templates_variable_is_a_number_a_boolean_or_text(tmp_path, text, value):
    (tmp_path / "job.yaml").write_text(f"chat_template_kwargs:\n  name: {text}")
    assert read_yaml(str(tmp_path / "job.yaml")) == {"chat_template_kwargs": {"name": value}}


def test_no_secret_is_printed_or_stored(flags, config, tmp_path):
    (tmp_path / "job.yaml").write_text("seed: 1\nhub_token: SECRET: [")
    outputs = [
        train(1, **flags | {"dataset_name": "https://me:SECRET@example.invalid/a.jsonl?sig=SECRET"}, status=2),
        train(1, **flags, config=tmp_path / "job.yaml", status=2),
        train(1, **flags | {"deepspeed_config": config(comet={"api_key": "SECRET"}), "max_steps": 1}),
    ]
    assert "example.invalid/a.jsonl" in outputs[0] and "line 2" in outputs[1] and "SECRET" not in "".join(outputs)
    assert not [path for path in flags["output_dir"].rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize("before", range(975, 1000, 6))
def test_a_long_message_is_not_cut_inside_a_password(before):
    url = "https://me:SECRETSECRET@example.invalid/a?sig=SECRETSECRET"
    message = str(UserError(f"{'x' * before} {url} {'://' * 10**5} {url}. {'x' * before}"))
    assert "SEC" not in message and "RET" not in message and len(message) < 2100


def test_the_advice_for_too_few_positions_works_for_sampled_completions(flags, tmp_path):
    (tmp_path / "my.py").write_text("def length(completion_ids):\n    return list(map(len, completion_ids))")
    flags |= {"model_name": tiny.save(tmp_path / "model", "gpt2", n_positions=32), "max_steps": 1}
    flags |= {"reward_funcs": f"{tmp_path}/my.py:length", "num_generations": 2}
    advice = train(1, **flags, status=2).rpartition("Pass ")[2].strip(".\n").split()
    zerotune("train", *advice, **flags)
