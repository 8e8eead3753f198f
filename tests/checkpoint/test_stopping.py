"""A signal, a closed pipe or a failure leaves a checkpoint of the last finished step, whatever the run was doing."""

import multiprocessing
import os
import signal
import sys
import time

import pytest

from tests.checkpoint.runs import assert_same_run, steps_in
from tests.support.ranks import Launch, column, command, train, words
from tests.support.stuck import stuck_in


@pytest.fixture
def observing(flags, files):
    """It evaluates and samples after step 3."""
    return flags | {
        "eval_dataset": files["single"],
        "eval_steps": 3,
        "sample_prompts": files["single"],
        "sample_max_new_tokens": 1,
    }


@pytest.mark.parametrize(("phase", "rank"), [("step", 1), ("evaluation", 0), ("sampling", 0)])
def test_a_signal_is_acted_on_while_the_main_thread_is_busy(observing, finished_once, tmp_path, phase, rank):
    launch = Launch(stuck_in, phase, tmp_path / "stuck", words(**observing), 0.1)
    assert launch.wait_for((tmp_path / "stuck").exists)
    os.kill(launch.processes[rank].pid, signal.SIGTERM)
    result = launch.finish(60)
    assert result.statuses == [75, 75] and result.output.count("Stopped by SIGTERM after step 3 ") == 1, result.output
    assert steps_in(observing["output_dir"]) == [3]
    train(1, **observing)
    assert column(observing["output_dir"], "step") == [0, 1, 2, 3, 3, 4, 4]
    assert column(observing["output_dir"], "loss") == pytest.approx(column(finished_once, "loss"), rel=1e-5)


def test_the_last_step_is_saved_although_only_the_optimizer_communicates(flags, tmp_path):
    """With a whole frozen base, the second rank finishes its micro-batches while the first is stuck."""
    launch = Launch(stuck_in, "step", tmp_path / "stuck", words(**flags, lora_r=2), 1.0)
    assert launch.wait_for((tmp_path / "stuck").exists)
    launch.processes[1].terminate()
    assert launch.finish(60).statuses == [75, 75] and steps_in(flags["output_dir"]) == [3]


def test_a_kill_in_the_last_evaluation_loses_no_step(observing, tmp_path):
    run, observing = observing["output_dir"], observing | {"max_steps": 3}
    launch = Launch(stuck_in, "evaluation", tmp_path / "stuck", words(**observing), ranks=1)
    assert launch.wait_for((run / "step_3").exists)
    launch.processes[0].kill()
    launch.finish()
    assert "step 3/3" not in train(1, **observing)
    assert column(run, "step") == [0, 1, 2, 3, 3] and (run / "final").exists()
    assert "already finished" in train(1, **observing)


def test_a_second_sigint_exits_at_once_even_inside_a_collective_and_a_sigterm_does_not(flags, tmp_path):
    launch = Launch(stuck_in, "step", tmp_path / "stuck", words(**flags), 600)
    assert launch.wait_for((tmp_path / "stuck").exists)
    waiting = launch.processes[1]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGINT):
        waiting.join(0.5)
        assert waiting.is_alive()
        os.kill(waiting.pid, number)
    waiting.join(30)
    launch.processes[0].kill()
    assert launch.finish().statuses[1] == 130


def writing_to(target, line):
    reader, writer = os.pipe()
    os.close(reader)
    for stream in (1, 2):
        os.dup2(writer if target == "a closed pipe" else os.open(target, os.O_WRONLY), stream)
    command(line)


@pytest.mark.parametrize(("target", "status", "saved"), [("a closed pipe", 75, 1), ("/dev/full", 0, 4)])
def test_output_that_cannot_be_written_never_costs_a_checkpoint(flags, target, status, saved):
    assert Launch(writing_to, target, words(**flags)).finish(60).statuses == [status] * 2
    assert steps_in(flags["output_dir"]) == [saved]


def with_a_hook(event, flags):
    import zerotune

    def fail(self, *arguments):
        step = getattr(arguments[0], "step", arguments[0])
        if step == {"before_step": 4}.get(event, 3):
            (flags["output_dir"] / "metrics.jsonl").unlink()
            raise KeyError("the hook's own")

    with pytest.raises(KeyError if os.environ["RANK"] == "0" else zerotune.ZerotuneError):
        zerotune.train(**flags, hooks=[type("Failing", (zerotune.Hook,), {event: fail})()])
    os._exit(0)


@pytest.mark.parametrize("event", ["before_step", "after_step", "after_evaluation"])
def test_when_one_rank_fails_all_save_the_last_finished_step(observing, event):
    result = Launch(with_a_hook, event, observing).finish(60)
    assert result.statuses == [0, 0], result.output
    assert steps_in(observing["output_dir"]) == [3]
    assert len(column(observing["output_dir"] / "step_3", "loss")) == 3


def stopping_from_a_hook(flags):
    import zerotune

    class Enough(zerotune.Hook):
        def after_step(self, report):
            if report.step == 2:
                raise zerotune.Stopped("enough")

    with pytest.raises(zerotune.ZerotuneError):
        zerotune.train(**flags, hooks=[Enough()])
    os._exit(0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hook_that_raises_stopped_gets_a_checkpoint(flags, ranks):
    result = Launch(stopping_from_a_hook, flags, ranks=ranks).finish(60)
    assert result.statuses == [0] * ranks and steps_in(flags["output_dir"]) == [2], result.output


def catching_stopped(flags):
    import zerotune

    class Signalling(zerotune.Hook):
        def before_step(self, step):
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            worker.start()
            time.sleep(0.2)
            worker.terminate()  # This is no request to stop the run.
            worker.join()
            if step == 2:
                signal.raise_signal(signal.SIGTERM)

    def surroundings():
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
        return [*map(signal.getsignal, numbers), signal.set_wakeup_fd(-1), sys.stdout, sys.stderr]

    before = surroundings()
    with pytest.raises(zerotune.Stopped, match="after step 2"):
        zerotune.train(**flags, hooks=[Signalling()])
    assert surroundings() == before
    zerotune.train(**flags)


def test_the_api_restores_the_signal_handlers(flags, finished_once):
    result = Launch(catching_stopped, flags, ranks=1).finish(60)
    assert result.statuses == [0], result.output
    assert_same_run(flags["output_dir"], finished_once, 0)
