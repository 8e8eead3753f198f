"""The report of a run with rewards."""

import html
import json
import re
import shutil

import pytest

from tests.checkpoint.test_released_runs import FIXTURES
from tests.support.episodes import SYSTEM, episode
from zerotune.checkpoint.results import result_among
from zerotune.checkpoint.stored import checkpoints_in
from zerotune.hooks.episodes import GroupsFile
from zerotune.hooks.files import SampleFiles
from zerotune.hooks.rewards import in_reward_terms
from zerotune.report import layout
from zerotune.report.page import write_report

MARKUP = "<script>alert(1)</script>"


def stored(tmp_path, name):
    return shutil.copytree(FIXTURES / "ec0ed27" / name / "run", tmp_path / name)


@pytest.fixture
def run(tmp_path):
    """A released run without its metrics, whose charts take seconds to draw."""
    run = stored(tmp_path, "grpo")
    (run / "metrics.jsonl").unlink()
    return run


def page_of(run):
    write_report([run], run / "report.html")
    return (run / "report.html").read_text()


def text_of(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def test_a_released_run_leads_with_its_reward_and_shows_its_rollouts(tmp_path):
    run = stored(tmp_path, "grpo")
    page = page_of(run)
    assert re.findall("<tr><th>(.*?)</th>", page)[:4] == ["Reward", "Eval reward", "Best eval reward", "Model"]
    charts = dict(re.findall("<figcaption>(.*?)</figcaption>(.*?)</figure>", page, re.DOTALL))
    assert list(charts)[:2] == ["Reward", "Reward: is_near"]
    assert ">eval<" in charts["Reward"] and ">eval<" not in charts["Loss"] and "Eval loss" not in page
    rollout = json.loads((run / "rollouts.jsonl").read_text().splitlines()[0])
    assert rollout["prompt"] in text_of(page.partition("<h2>Rollouts")[2])


def test_the_best_checkpoint_is_named_with_its_reward(tmp_path, capsys):
    run = stored(tmp_path, "grpo")
    [checkpoint] = checkpoints_in(run)
    state = json.loads((checkpoint.path / "state.json").read_text())
    state["options"]["keep_best"] = True
    (checkpoint.path / "state.json").write_text(json.dumps(state))
    checkpoint.amend({"observed": True, "best": {"step": 2, "eval_loss": -0.75}}, b"")
    result_among([checkpoint])
    assert "with eval reward 0.7500" in capsys.readouterr().out


def test_the_charts_go_from_the_reward_to_its_causes():
    line = in_reward_terms({"eval_loss": -2, "eval_reward": 2, "eval_loss_math": -3})
    assert line == {"eval_reward": 2, "eval_reward_on_math": 3}
    keys = ["loss", "kl", "entropy", "eval_turns", "turns", "rewards_f", "reward", *line]
    charts = layout.arrange(keys, run_count=1)
    assert list(charts) == [
        "Reward",
        "Eval reward by source",
        "Reward: f",
        "Turns per episode",
        "Entropy",
        "Loss",
        "KL",
    ]
    assert charts["Turns per episode"] == {"turns": "training", "eval_turns": "eval"}


def test_a_sweep_leads_with_its_eval_curves_on_axes_of_their_own():
    charts = layout.arrange(["eval_sft_loss", "eval_loss", "sft_loss", "loss", "lr"], run_count=2)
    assert [(title, *curves) for title, curves in charts.items()] == [
        ("Eval loss", "eval_loss"),
        ("Eval SFT loss", "eval_sft_loss"),
        ("Loss", "loss"),
        ("Learning rate", "lr"),
        ("SFT loss", "sft_loss"),
    ]


def test_the_groups_of_three_steps_are_shown_in_full(run):
    failed = episode(0, 0.25, -0.707, "400", failures=2, ending="call_limit", extra={"verdict": "too high"})
    hook = GroupsFile(run / "groups.jsonl", 0)
    for step in range(1, 6):
        hook.after_episodes(step, [failed, episode(1, 1.0, 0.707)])
    page = page_of(run)
    assert re.findall("<h3>(.*?)</h3>", page) == [f"Step {step}: sums.jsonl row 7" for step in (1, 3, 5)]
    best, worst = map(text_of, re.findall("<article.*?</article>", page, re.DOTALL)[:2])
    turns = 'reasoning I need the tool. call multiply({"a": 17, "b": 23}) result of multiply 391.0 assistant'
    assert best == f"Reward 1 Advantage +0.707 is_correct 1 Ending finished {turns} 391"
    assert worst == (
        "Reward 0.25 Advantage -0.707 is_correct 0.25 Ending reached the limit on tool calls Failed calls 2 "
        f"verdict too high {turns} 400"
    )
    unfolded = text_of(re.sub("</summary>.*?</details>", "", page, flags=re.DOTALL))
    assert "What is 17 * 23?" in unfolded and "gold 391" in unfolded
    for folded in (SYSTEM["content"].strip(), "The product of a and b."):
        assert text_of(page).count(folded) == 3 and folded not in unfolded


def test_a_group_without_rewards_shows_none(run):
    GroupsFile(run / "groups.jsonl", 0).after_episodes(1, [episode(0, None, None, rewards={})])
    [article] = re.findall("<article.*?</article>", page_of(run), re.DOTALL)
    assert text_of(article).startswith("Ending finished reasoning")


def test_text_stays_text(run):
    call = {"function": {"name": MARKUP, "arguments": MARKUP}}
    message = {
        "role": MARKUP,
        "name": MARKUP,
        "content": MARKUP * 30,
        "reasoning_content": MARKUP,
        "tool_calls": [call],
    }
    messages = [message, message, *(message | {"role": role} for role in ("assistant", "tool"))]
    named = {"columns": {MARKUP: MARKUP}, "extra": {MARKUP: MARKUP}, "rewards": {MARKUP: 1}, "source": MARKUP}
    first = episode(0, messages=messages, tools=[{"name": MARKUP}], **named)
    second = first | {"index": 1, "messages": [message, message | {"content": "\u202eright to left"}]}
    GroupsFile(run / "groups.jsonl", 0).after_episodes(1, [first, second])
    page = page_of(run)
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "\\u202eright to left" in page


def test_a_long_sample_prompt_is_folded_behind_its_end(run):
    prompts = [f"{SYSTEM['content']}What is 2 * 3?", "What is 2 * 4?"]
    SampleFiles(run / "samples").after_samples(0, 0, [(prompt, "6") for prompt in prompts])
    [(summary, whole)] = re.findall("<summary>(.*?)</summary>(.*?)</details>", page_of(run))
    assert whole == prompts[0] and summary.endswith("What is 2 * 3?") and len(summary) < 200
