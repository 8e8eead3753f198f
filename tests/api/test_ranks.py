"""`ranks=N`, through the real torchrun."""

import socket

import pytest
from transformers import AutoModelForCausalLM

import zerotune
from tests.api.calls import program, without
from tests.support import plain, tiny
from tests.support.ranks import Launch


def on_two_ranks(flags):
    model = AutoModelForCausalLM.from_pretrained(flags["model_name"])
    options = without(flags, "model_name", "dataset_name")
    zerotune.train(model=model, dataset=tiny.rows("single", 11), ranks=2, **options)


@pytest.mark.slow
def test_two_ranks_follow_plain_pytorch(flags):
    assert "on 2 x " in program(on_two_ranks, flags, timeout=400)
    plain.assert_follows_sft(flags)


def with_a_changed_model(flags):
    model = AutoModelForCausalLM.from_pretrained(flags["model_name"])
    model.lm_head.weight.data *= 2
    result = zerotune.train(
        model=model, dataset=tiny.rows("single", 11), **without(flags, "model_name", "dataset_name")
    )
    plain.assert_same_steps(result, plain.train(model, plain.sft(flags["model_name"]), tiny.rows("single", 11), flags))


@pytest.mark.slow
def test_under_a_launcher_every_rank_passes_its_own_objects(flags):
    result = Launch(with_a_changed_model, flags).finish()
    assert result.statuses == [0, 0], result.output


class Failing(zerotune.Hook):
    def after_step(self, report):
        assert report.step < 2, "enough"


def failing(flags):
    with socket.socket() as connection, pytest.raises(zerotune.UserError, match="copied to other processes"):
        zerotune.train(**flags, ranks=2, preprocessor=lambda row: connection and row)
    with pytest.raises(zerotune.UserError, match="no known format"):
        zerotune.train(**flags | {"dataset_name": [{"a": "b"}]}, ranks=2)
    with pytest.raises(zerotune.ZerotuneError, match="rank 0 raised AssertionError: enough"):
        zerotune.train(**flags, ranks=2, hooks=Failing())


@pytest.mark.slow
def test_a_ranks_error_is_raised_by_the_call(flags):
    program(failing, flags, timeout=600)
    assert (flags["output_dir"] / "step_2").is_dir()
