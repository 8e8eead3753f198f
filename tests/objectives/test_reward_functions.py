"""What a reward function is given, and how it is named and called."""

import asyncio
import json

import pytest
from transformers import TrainerState

from tests.support import templates, tiny
from tests.support.ranks import column, train
from tests.support.templates import TOOLS, call, chat, said
from zerotune.episodes.episode import Episode
from zerotune.errors import UserError
from zerotune.objectives.base import Group
from zerotune.objectives.reward_functions import RewardFunction

SEEN = """
import json

def note(completions, **kwargs):
    state = kwargs["trainer_state"]
    steps = [line["step"] for line in state.log_history if "loss" in line]
    seen = [completions[0], state.global_step, state.max_steps, state.epoch, state.num_train_epochs, steps]
    with open(__file__ + ".jsonl", "a") as file:
        print(json.dumps(seen), file=file)
    return [0.0] * len(completions)
"""


@pytest.fixture
def noting(tmp_path):
    """A reward that the named file only imports, and a function that returns what it has been given."""
    (tmp_path / "seen.py").write_text(SEEN)
    (tmp_path / "named.py").write_text(
        "from seen import note\ndef odd(completion_ids): return [sum(ids) % 2 for ids in completion_ids]"
    )
    return lambda: [json.loads(line) for line in (tmp_path / "seen.py.jsonl").read_text().splitlines()]


def test_a_reward_gets_the_reasoning_the_call_and_the_special_tokens_that_were_sampled(tmp_path, noting):
    tokenizer = templates.tokenizer("gptoss")
    tokenizer.add_tokens("<final>", special_tokens=True)
    model = tiny.save(tmp_path / "model", words=tokenizer, vocabulary=len(tokenizer))
    turn = said("assistant", "", reasoning_content="the <final> cat", tool_calls=[call(0, port="a")])
    data = tiny.write_jsonl(tmp_path / "calls.jsonl", [{"messages": [*chat("Hello"), turn], "tools": TOOLS}])
    shared = {"dataset_name": data, "batch_size": 1, "lr_scheduler": "constant"}
    train(1, model_name=model, max_steps=45, learning_rate=1e-2, output_dir=tmp_path / "sft", **shared)
    sampling = {"num_generations": 2, "temperature": 0.01, "max_completion_length": 90, "max_steps": 1}
    grpo = {"model_name": tmp_path / "sft", "reward_funcs": f"{tmp_path}/named.py:note", **shared, **sampling}
    train(1, **grpo, output_dir=tmp_path / "grpo")
    [[message], *_] = noting()[0]
    assert (message["reasoning_content"], message["content"]) == ("the <final> cat", "")
    assert [one["function"] for one in message["tool_calls"]] == [{"name": "tide_at", "arguments": {"port": "a"}}]
    assert "<final>" in (tmp_path / "grpo/rollouts.jsonl").read_text()


def test_a_reward_gets_the_trainers_state_and_is_named_if_it_never_varies(flags, tmp_path, noting):
    rewards = [f"{tmp_path}/named.py:{name}" for name in ("note", "odd")]
    flags |= {
        "reward_funcs": rewards,
        "num_generations": 4,
        "max_completion_length": 2,
        "max_steps": 5,
        "batch_size": 6,
    }
    output = train(1, **flags)
    assert [seen[1:] for seen in noting()] == [[step, 5, step / 2, 3, list(range(1, step + 1))] for step in range(5)]
    assert "the reward note has been the same" in output and "the reward odd" not in output
    assert any(column(flags["output_dir"], "rewards_odd"))


def test_rows_with_tools_are_refused_if_the_templates_calls_cannot_be_parsed(flags, tmp_path):
    calls = (
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments.values() | join }}{% endfor %}"
    )
    template = tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": chat("Hello"), "tools": TOOLS}])
    flags |= {"dataset_name": data, "chat_template": template, "reward_funcs": "think_format_reward"}
    assert "tool calls cannot be parsed" in train(1, **flags, status=2)


def scored(location, texts, lengths=None, **columns):
    episodes = []
    for text, length in zip(texts, lengths or [1] * len(texts), strict=True):
        completion = {"messages": [said("assistant", text)], "texts": [text], "completion_ids": [0] * length}
        episodes.append(Episode("rows", 0, columns, [], chat("a"), chat("a"), is_conversation=True, **completion))
    return RewardFunction(location, columns)([Group(episodes, [None] * len(texts))], TrainerState()).rewards


def test_a_coroutine_runs_inside_a_running_event_loop(tmp_path):
    source = "import asyncio\nasync def judge(completions):\n    return await asyncio.sleep(0, [7] * len(completions))"
    (tmp_path / "judge.py").write_text(source)

    async def as_in_a_notebook():
        return scored(f"{tmp_path}/judge.py:judge", ["a"])

    assert asyncio.run(as_in_a_notebook()) == asyncio.run(as_in_a_notebook()) == [7]


TEXTS = [
    "<think>Half.</think> So \\boxed{\\frac{1}{2}}.",
    "<think>\\boxed{0.5}</think> \\boxed{3}",
    "<think>Is it \\boxed{0.5}",
    "It is <think><think></think> 0.5",
    "<think>a<think></think>",
]


def test_the_built_in_format_and_length_rewards_equal_trls():
    theirs = pytest.importorskip("trl.rewards")
    completions = [[said("assistant", text)] for text in TEXTS]
    assert scored("think_format_reward", TEXTS) == theirs.think_format_reward(completions) == [1, 1, 0, 0, 0]
    lengths = [5, 1024, 1100, 1280, 1300]
    expected = theirs.get_soft_overlong_punishment(1280, 256)([[0] * length for length in lengths])
    assert scored("get_soft_overlong_punishment", TEXTS, lengths) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["accuracy_reward", "reasoning_accuracy_reward"])
def test_the_built_in_accuracy_rewards_equal_trls(name):
    theirs = getattr(pytest.importorskip("trl.rewards"), name)
    expected = theirs([[said("assistant", text)] for text in TEXTS], ["$\\frac{1}{2}$"] * len(TEXTS))
    assert scored(name, TEXTS, solution="$\\frac{1}{2}$") == expected and set(expected) == {0, 1}


def test_a_name_that_is_not_known_says_how_to_name_a_function():
    with pytest.raises(UserError, match=r"accuracy is not one of accuracy_reward.*MODULE\.FUNCTION"):
        scored("accuracy", ["a"])
