"""Trying and measuring an agent: `chat` with tools, `evaluate` on environments and calls, and `preview`'s folds."""

import csv
import io
import json
import os
import re
import sys

import pytest

from tests.commands import callers
from tests.commands.callers import ANSWER, as_text, call
from tests.support import templates, tiny
from tests.support.ranks import Launch, command, train, words, zerotune
from tests.support.templates import agent_round, chat, said
from tests.training.test_chat_runs import save_with
from zerotune import ownership
from zerotune.inference.call_accuracy import are_same_calls, have_same_names

ADD = call("add", a=2, b=3)


def _recording(text, line, folder):
    """Run the command with its standard output apart, and note each prompt that the decoder is given."""
    from zerotune.inference.decoding import Decoder

    def note(frame, event, _):
        if event == "call" and frame.f_code is Decoder.__call__.__code__ and frame.f_back.f_code.co_name == "generate":
            with open(folder / "prompts", "a") as file:
                print(list(frame.f_locals["requests"][0].prompt), file=file)

    sys.stdin = io.TextIOWrapper(io.BytesIO(text.encode()))
    os.dup2(os.open(folder / "stdout", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    (folder / "prompts").write_text("")
    sys.settrace(note)
    command(line)


def talk(folder, text, target, **flags):
    """The lines of the standard output, the standard error, and the prompts."""
    result = Launch(_recording, text, ["chat", str(target), *words(**flags)], folder, ranks=1).finish()
    assert result.statuses == [0], result.output
    prompts = list(map(json.loads, (folder / "prompts").read_text().splitlines()))
    return (folder / "stdout").read_text().splitlines(), result.output, prompts


def evaluated(folder, *targets, **flags):
    zerotune("evaluate", *targets, output=folder / "evaluation.csv", **flags)
    assert ownership.is_ours(folder / "evaluation.csv")
    rows = csv.DictReader((folder / "evaluation.csv").read_text().splitlines())
    return [{name: float(value) for name, value in row.items() if name != "model"} for row in rows]


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    return callers.save_agent(tmp_path_factory.mktemp("adder"), as_text(ADD))


@pytest.fixture(scope="module")
def grpo(adder, tmp_path_factory):
    """A run with an environment, and the flags that name that."""
    folder = tmp_path_factory.mktemp("grpo")
    rows = tiny.write_jsonl(folder / "rows.jsonl", [{"prompt": "the cat", "start": 7}])
    flags = words(environment=f"{callers.write_code(folder)}:Counter", eval_dataset=rows, num_generations=2)
    options = {"batch_size": 1, "max_steps": 1, "system_prompt": "Be brief.", "save_rollouts": True}
    zerotune("train", *flags, model_name=adder, dataset_name=rows, output_dir=folder / "run", **options)
    return folder / "run", flags


def test_chat_gives_the_prompts_of_training_and_resets_once_per_conversation(grpo, tmp_path):
    run, _ = grpo
    [sequence] = json.loads((run / "rollouts/step_1.jsonl").read_text().splitlines()[0])["sequences"]
    labels = sequence["labels"]
    starts = [index for index in range(1, len(labels)) if labels[index - 1] == -100 != labels[index]]
    trained = [sequence["input_ids"][:start] for start in starts]
    row = json.dumps({"prompt": "the cat", "start": 7})
    typed = "the cat\nagain\n/clear\nthe cat\n/start\n"
    answers, shown, prompts = talk(tmp_path, typed, run, environment=f"{run.parent}/tools.py:Counter", row=row)
    assert len(trained) == 4 and prompts == trained + 2 * trained[:2]
    assert answers == 4 * [ANSWER]
    assert re.findall(r"\[add\] (\d+)", shown) == ["12", "17", "12", "12"] and "note:" not in shown


def test_chat_never_runs_the_code_that_only_a_record_names(grpo, tmp_path):
    run, _ = grpo
    marker = run.parent / "tools.py.ran"
    marker.unlink()
    _, shown, _ = talk(tmp_path, "the cat\n", run)
    assert f"pass --environment {run.parent}/tools.py:Counter" in shown and not marker.exists()


def test_every_call_gets_a_result_on_the_main_thread_and_stdout_has_only_the_answer(tmp_path):
    names = ("hang", "add", "fail", "paint")
    calls = as_text(call("hang"), ADD, call("fail"), call("paint"), call("missing"))
    model = callers.save_agent(tmp_path / "model", calls + '\n<tool_call>\n{"name": \x07')
    tools = [f"{callers.write_code(tmp_path)}:{name}" for name in names]
    answers, shown, _ = talk(tmp_path, "hi\n", model, tools=tools, tool_timeout=0.5)
    assert answers == [ANSWER] and "\x1b" not in shown and "\x07" not in shown and "noise" in shown
    assert re.findall(r"(?m)^\[\w+\] .*", shown) == [
        "[hang] {'error': 'It did not return within 0.5 seconds.'}",
        "[add] 5",
        "[fail] {'error': 'no'}",
        r"[paint] \x1b[2J",
        "[missing] {'error': 'Tool missing not found.'}",
        "[malformed_call] {'error': 'The tool call is malformed.'}",
    ]


@pytest.mark.slow
def test_calls_beyond_the_limit_are_not_run_and_the_conversation_goes_on(adder, tmp_path):
    tools = f"{callers.write_code(tmp_path)}:add"
    answers, shown, prompts = talk(tmp_path, "hi\nho\n", adder, tools=tools, max_tool_calling_iterations=0)
    assert not answers and "[add]" not in shown and shown.count("these were not run") == 2
    assert prompts[1][: len(prompts[0])] == prompts[0]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"row": "{}"}, "needs --tools"),
        ({"row": "[1]"}, "JSON object"),
        ({"tools": "a.py:f", "tool_timeout": -1}, "-1"),
    ],
)
def test_chat_refuses_bad_tool_flags(adder, flags, problem):
    assert problem in zerotune("chat", adder, status=2, **flags)


def calling(*calls):
    return [said("assistant", "", tool_calls=list(calls)), *(said("tool", "5") for _ in calls)]


@pytest.fixture(scope="module")
def sft(adder, tmp_path_factory):
    """The model makes the right call in two of five turns, and in one more it calls the right tool."""
    folder = tmp_path_factory.mktemp("sft")
    user = said("user", "the cat")
    answer = said("assistant", ANSWER)
    chats = [
        [user, *calling(call("add", b=3.0, a=2)), answer, user, *calling(call("add", a=2, b=4)), answer],
        [user, *calling(ADD), *calling(ADD), answer],
        [user, *calling(ADD, ADD), answer],
        chat("a dog", "yes"),
    ]
    data = tiny.write_jsonl(folder / "chats.jsonl", [{"messages": turns, "tools": templates.TOOLS} for turns in chats])
    train(1, model_name=adder, dataset_name=data, eval_dataset=data, max_steps=1, output_dir=folder / "run")
    data.rename(folder / "moved.jsonl")
    return folder / "run"


def accuracies(rows):
    return [(row["eval_tool_call_accuracy"], row["eval_tool_name_accuracy"]) for row in rows]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_tool_call_accuracy_covers_every_turn_of_a_run_whose_data_is_gone(sft, tmp_path, ranks):
    assert accuracies(evaluated(tmp_path, sft, ranks=ranks)) == 2 * [(0.4, 0.6)]


@pytest.mark.slow
def test_tool_call_accuracy_has_a_limit_and_can_be_turned_off(adder, sft, tmp_path):
    data = sft.parent / "moved.jsonl"
    assert accuracies(evaluated(tmp_path, adder, eval_dataset=data, tool_call_max_new_tokens=1)) == [(0, 0)]
    [row] = evaluated(tmp_path, adder, eval_dataset=data, no_tool_call_accuracy=True)
    assert "eval_tool_call_accuracy" not in row
    assert "trained with tools" in talk(tmp_path, "", sft / "final")[1]


@pytest.mark.slow
def test_only_the_chosen_calls_of_a_pair_are_expected(adder, tmp_path):
    pair = {"prompt": [said("user", "a")], "chosen": calling(ADD)[:1], "rejected": calling(call("fail"))[:1]}
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", [pair])
    assert accuracies(evaluated(tmp_path, adder, eval_dataset=data)) == [(1, 1)]


def test_calls_are_compared_as_json_values_in_any_order():
    other = call("f", x=[1, {"y": None}], z=True)
    assert are_same_calls([ADD, other], [call("f", z=True, x=[1.0, {"y": None}]), ADD])
    for wrong in ({"z": 1}, {"z": "true"}, {"x": [{"y": None}, 1]}, {"w": None}):
        changed = call("f", **other["function"]["arguments"] | wrong)
        assert have_same_names([changed], [other]) and not are_same_calls([changed], [other])
    assert not are_same_calls([ADD, ADD], [ADD]) and not have_same_names([ADD, ADD], [ADD])


@pytest.mark.parametrize(
    "target",
    ["sft", *(pytest.param(name, marks=pytest.mark.slow) for name in ("run", "final", "model", "sft final"))],
)
def test_evaluate_gives_an_environments_reward(adder, grpo, sft, tmp_path, target):
    run, flags = grpo
    targets = {"run": run, "final": run / "final", "model": adder, "sft": sft, "sft final": sft / "final"}
    rows = evaluated(tmp_path, targets[target], *([] if target in ("run", "final") else flags))
    assert {row["eval_reward"] for row in rows} == {17}


def test_preview_folds_a_shared_prefix_but_no_target_that_was_not_shown(tmp_path):
    model = save_with(tmp_path / "model", "qwen2_5", "qwen2")
    first = agent_round(0, reasoning=False)
    masked = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in first]
    chats = [masked + chat("one", "yes"), first + chat("two", "no"), first + chat("three", "red")]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"messages": turns, "tools": templates.TOOLS} for turns in chats])
    output = zerotune("preview", model_name=model, dataset_name=data)
    _, whole, second, third = output.split("--- ")
    assert output.count("GIVEN schema") == 1 and "[..." not in whole
    assert "row 0; 0 of them in the loss]" in second and "⟦Answer 0.<|im_end|>⟧" in second
    assert "Answer 0." not in third and "⟦red<|im_end|>⟧" in third
    folded = int(re.search(r"\[\.\.\. ([\d,]+) tokens as in .* row 1;", third)[1].replace(",", ""))
    lines = zerotune("preview", model_name=model, dataset_name=data, json=True).splitlines()
    [sequence] = [json.loads(line) for line in lines if line.startswith("{")][2]["sequences"]
    rest = templates.tokenizer("qwen2_5").decode(sequence["input_ids"][folded:])
    assert f"in the loss]\n{rest}\n\n" in re.sub("[⟦⟧]", "", third)
