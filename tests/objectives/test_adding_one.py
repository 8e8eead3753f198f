"""A new objective takes its own file, toy.py, and one line of registration."""

import json

import pytest
import torch

from tests.objectives import mistakes
from tests.support import plain, tiny
from tests.support.ranks import Launch, column, command, words
from zerotune import objectives


def with_the_toy(line):
    objectives.register("tests.objectives.toy:Fading")
    objectives.register("tests.objectives.mistakes:Mistaken")
    command(line)


def run(*line, status=0, ranks=1, **flags):
    result = Launch(with_the_toy, [*map(str, line), *words(**flags)], ranks=ranks).finish()
    assert result.statuses == [status] * ranks, result.output
    return result.output


def formula(chosen, rejected, *_):
    chosen, rejected = ((logps * 0.5 ** torch.arange(len(logps))).sum() for logps in (chosen, rejected))
    return rejected - 2 * chosen


def test_it_trains_resumes_evaluates_and_has_its_own_flag(flags, files, llama):
    flags |= {"objective": "fading", "fade": 0.5, "dataset_name": files["pair"], "eval_dataset": files["pair"]}
    folder = flags["output_dir"]
    run(ranks=2, **flags | {"max_steps": 2, "micro_batch_tokens": 40})
    assert "--fade: was 0.5, is now 0.9" in run(status=2, **flags | {"fade": 0.9})
    run(**flags | {"layout": "padded"})
    expected = plain.train(plain.load(llama), plain.pairwise(llama, formula), tiny.rows("pair", 11), flags)
    plain.assert_same_steps(folder, expected)

    run("evaluate", folder)
    last = (folder / "evaluation.csv").read_text().splitlines()[-1]
    assert float(last.split(",")[1]) == pytest.approx(column(folder, "eval_loss")[-1], rel=1e-5)
    assert "--fade is for --objective fading" in run(status=2, **flags | {"objective": "dpo"})
    assert "needs pairs" in run("preview", status=2, **flags | {"dataset_name": files["single"]})
    assert "[fading] The weight of each token" in run("--help")


def test_its_default_learning_rate_is_used_and_recorded(flags, files):
    run(**flags | {"objective": "fading", "dataset_name": files["pair"], "learning_rate": None, "max_steps": 1})
    options = json.loads((flags["output_dir"] / "run.json").read_text())["options"]
    assert (column(flags["output_dir"], "lr"), options["learning_rate"], options["fade"]) == ([3e-4], 3e-4, 0.9)


@pytest.mark.parametrize("message", [*mistakes.LOSSES, *mistakes.EXAMPLES])
def test_a_mistake_in_an_objective_is_named_and_trains_nothing(flags, message):
    output = run(status=1, **flags | {"objective": "mistaken", "mistake": message, "micro_batch_tokens": 30})
    assert message in output.strip().splitlines()[-1] and not (flags["output_dir"] / "final").exists()


def test_an_option_must_say_what_a_resume_allows():
    with pytest.raises(TypeError, match="declare the option margin"):
        objectives.register("tests.objectives.mistakes:WithPlainField")
