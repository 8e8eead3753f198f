"""The flags and the Python API of release ecbaaa1, as that release itself listed them, still work."""

import dataclasses
import inspect
import json
import re

import pytest

import zerotune
from tests.support.ranks import ROOT
from zerotune import cli
from zerotune.settings import Settings
from zerotune.settings.flags import Parser, given_values

RELEASED = json.loads((ROOT / "tests/checkpoint/fixtures/ecbaaa1/interface.json").read_text())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_command_has_its_flags_and_its_help_lists_only_its_own(command, capsys):
    with pytest.raises(SystemExit):
        cli.run([command, "--help"])
    listed = set(re.findall(r"--?[\w-]+", capsys.readouterr().out))
    released = RELEASED["commands"][command]
    assert set(released["flags"]) - {"--local_rank", "--local-rank", "--deepspeed", "--lr"} <= listed
    if released["takes_options"]:
        options = {f"--{name}" for name in RELEASED["defaults"]}
        assert options <= listed if command == "train" else "--learning_rate" not in listed
        with pytest.raises(zerotune.UserError, match="--learning_rate is 'fast'"):
            cli.run([command, *(["model"] if command == "evaluate" else []), "--learning_rate", "fast"])


def test_every_default_is_the_same_or_in_the_changelog_and_every_value_is_still_accepted():
    defaults = Settings.of({}).as_json()
    defaults["gradient_checkpointing"] = "all"  # On a GPU the default is auto, which gives the same result.
    defaults["loss"] = Settings.of({"objective": "dpo"}).values["loss"]
    for name in ("max_length", "eval_fraction", "apply_chat_template"):  # These now follow the model or the data.
        assert defaults[name] is None and f"--{name}" in (ROOT / "CHANGELOG.md").read_text()
        defaults[name] = RELEASED["defaults"][name]
    assert {name: defaults[name] for name in RELEASED["defaults"]} == RELEASED["defaults"]
    assert Settings.of(RELEASED["defaults"]).as_json() == defaults
    for name, words in RELEASED["choices"].items():
        for word in words:
            parsed = Parser("train", "").add_options().read([f"--{name}", word, "--local-rank", "0", "--deepspeed"])
            assert Settings.of(given_values(parsed)).values[name] == word


def test_the_python_api_has_its_names_and_signatures():
    api = RELEASED["api"]
    assert all(hasattr(zerotune, name) for name in api["names"]) and zerotune.__version__
    assert set(api["train"]) <= set(inspect.signature(zerotune.train).parameters)
    for method, parameters in api["Hook"].items():
        assert list(inspect.signature(getattr(zerotune.Hook, method)).parameters) == parameters
    for name in ("StepReport", "PairScores"):
        fields, count = dataclasses.fields(getattr(zerotune, name)), len(api[name])
        assert [field.name for field in fields[:count]] == api[name]
        assert all(field.default is not dataclasses.MISSING for field in fields[count:])
    errors = (zerotune.ZerotuneError, zerotune.UserError, zerotune.Stopped)
    assert [error.status for error in errors] == [1, 2, 75] and all(issubclass(error, errors[0]) for error in errors)
