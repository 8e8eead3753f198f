"""What the machine can do to a run. Each ends every rank promptly, with a message, and loses no checkpoint."""

import os
import resource
import signal

import psutil
import pytest

from tests.checkpoint import faults
from tests.support import tiny
from tests.support.ranks import Launch, column, command, train, words


def test_sigkill_at_random_moments(tmp_path):
    moments, _ = faults.survive(tmp_path, kills=4, seed=1)
    assert moments[faults.BACKGROUND] + moments["rotating"] > 0


def with_no_room(line):
    """The kernel refuses this rank's large writes part-way, as it does on a full disk."""
    if os.environ["RANK"] == "1":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    command(line)


@pytest.mark.parametrize("changes", [{}, {"checkpoint_steps": 4, "max_steps": 10**6}], ids=["blocking", "background"])
def test_a_failed_write_on_one_rank(flags, changes):
    train(**flags | {"max_steps": 2})
    result = Launch(with_no_room, words(**flags | changes)).finish(60)
    assert result.statuses == [1, 1]
    assert (
        result.output.count(f"error: cannot write {flags['output_dir']}/step_4: File too large") == 1
        and "Traceback" not in result.output
    )
    assert [path.name for path in flags["output_dir"].glob("*step_*")] == ["step_2"]
    assert "Resuming" in train(**flags)
    assert column(flags["output_dir"], "step") == [1, 2, 3, 4]


def test_an_unwritable_folder(flags, tmp_path):
    (tmp_path / "file").touch()
    assert (
        train(**flags | {"output_dir": tmp_path / "file" / "run"}, status=2).count("error: --output_dir: cannot write")
        == 1
    )


@pytest.mark.parametrize("victim", [0, 1])
def test_a_live_run_keeps_others_out_and_a_dead_rank_ends_it(flags, victim):
    endless = flags | {"max_steps": 10**6, "checkpoint_steps": 2, "keep_checkpoints": 99}
    launch = Launch(command, words(**endless))
    try:
        assert launch.wait_for((flags["output_dir"] / "step_2").exists)
        assert "another run is live" in train(1, **endless, status=2)
    finally:
        launch.processes[victim].kill()
        result = launch.finish(60)
    assert result.statuses[1 - victim] == 1
    assert "lost another rank" in result.output and "Traceback" not in result.output
    assert "Resuming" in train(1, **endless, max_minutes=1e-9, status=75)


def with_no_memory_for_the_weights(line):
    """Once the options and the data are checked, the kernel refuses this process any large allocation."""
    from zerotune.engine import build

    def limited(*arguments, load=build.load_model):
        limit = psutil.Process().memory_info().vms + (24 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return load(*arguments)

    build.load_model = limited
    command(line)


@pytest.mark.slow
def test_running_out_of_host_memory_while_loading_is_a_failure_with_advice(flags, tmp_path):
    flags |= {"model_name": tiny.save(tmp_path / "model", vocabulary=400_000)}
    result = Launch(with_no_memory_for_the_weights, words(**flags), ranks=1).finish(60)
    assert result.statuses == [1] and "error: out of memory (planned" in result.output, result.output
