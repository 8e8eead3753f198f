"""Hooks that act on their run."""

import os

import pytest
import torch

import zerotune
from tests.checkpoint.runs import assert_same_run, steps_in
from tests.support import plain
from tests.support.ranks import Launch, column, metrics, train
from zerotune import console
from zerotune.api import inputs

IDS = torch.arange(8)[None]


class Acting(zerotune.Hook):
    def before_training(self, control):
        self.control = control

    def before_step(self, step):
        with pytest.raises(zerotune.UserError, match="only in after_step"), self.control.model():
            pass

    def after_step(self, report):
        with self.control.model() as model:
            model.generate(IDS, max_new_tokens=2, do_sample=True)
            self.logits = model(IDS).logits
        if report.step == 1:
            self.control.save()
        if report.step in (2, 3):
            self.control.evaluate()

    def after_evaluation(self, step, metrics):
        with self.control.model() as model:
            assert model(IDS).logits.isfinite().all()
        if step == 3:
            self.control.stop()


def acting(flags):
    hook = Acting()
    result = zerotune.train(**flags, hooks=hook)
    if os.environ["RANK"] == "0":
        torch.testing.assert_close(hook.logits, result.load_model()(IDS).logits)


@pytest.mark.parametrize("options", [{}, pytest.param({"lora_r": 2, "lora_dropout": 0.2}, marks=pytest.mark.slow)])
def test_a_hook_reads_the_model_and_asks_for_a_save_an_evaluation_and_a_stop(flags, files, tmp_path, options):
    flags |= options | {"eval_dataset": files["single"], "keep_checkpoints": 9, "max_steps": 6}
    result = Launch(acting, flags).finish()
    assert result.statuses == [0, 0], result.output
    run = flags["output_dir"]
    assert steps_in(run) == [1, 3] and [line["step"] for line in metrics(run, "eval_loss")] == [0, 2, 3]
    train(**flags | {"output_dir": tmp_path / "plain", "max_steps": 3})
    assert column(run, "loss") == column(tmp_path / "plain", "loss")
    plain.assert_same_weights(plain.weights(run / "final"), plain.weights(tmp_path / "plain/final"), 0)


class Failing(Acting):
    def after_step(self, report):
        with self.control.model():
            if report.step == 2:
                raise zerotune.UserError("enough")


def failing(flags):
    with pytest.raises(zerotune.ZerotuneError):
        zerotune.train(**flags, hooks=Failing())
    os._exit(0)


@pytest.mark.slow
def test_an_error_while_a_hook_has_the_model_loses_no_step(flags, tmp_path):
    result = Launch(failing, flags).finish()
    assert result.statuses == [0, 0] and steps_in(flags["output_dir"]) == [2], result.output
    train(**flags)
    train(**flags | {"output_dir": tmp_path / "unbroken"})
    assert_same_run(flags["output_dir"], tmp_path / "unbroken", 0)


def test_a_misspelt_event_is_named():
    class Typo(zerotune.Hook):
        def after_step(self, report): ...

        def after_eval(self, step, metrics): ...

    with console.collecting_notices() as notices:
        inputs.checked_hooks(Typo())
    [notice] = notices
    assert notice.startswith("Typo.after_eval is never called") and "after_evaluation" in notice
