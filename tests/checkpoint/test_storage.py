"""Storage that cannot rename or flush a folder. The system's calls are made to fail as such storage fails them."""

import errno
import os
import stat
from pathlib import Path

import pytest

from tests.checkpoint.runs import assert_same_run, steps_in
from tests.support.ranks import Launch, command, train, words


def on_storage(kind, line):
    from zerotune import disk

    disk._RENAME_PAUSES = (0.01, 0.01)
    own_rename, own_fsync, failures = Path.rename, os.fsync, []

    def rename(path, target):
        is_checkpoint = Path(target).name.startswith("step_")
        fails = {"no renames": True, "one failure": is_checkpoint and not failures, "breaks later": is_checkpoint}
        if path.is_dir() and fails.get(kind):
            failures.append(path)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return own_rename(path, target)

    def fsync(descriptor):
        if kind == "no flushes" and stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        own_fsync(descriptor)

    Path.rename, os.fsync = rename, fsync
    command(line)


def test_storage_that_cannot_rename_is_refused_before_any_step(flags):
    result = Launch(on_storage, "no renames", words(**flags)).finish()
    assert result.statuses == [2, 2] and result.output.count("cannot take a checkpoint") == 1, result.output
    assert [path.name for path in flags["output_dir"].iterdir()] == [".lock"]


@pytest.mark.parametrize("kind", ["one failure", "no flushes"])
def test_a_passing_failure_costs_nothing(flags, kind):
    result = Launch(on_storage, kind, words(**flags), ranks=1).finish()
    assert result.statuses == [0] and steps_in(flags["output_dir"]) == [4], result.output


def test_a_checkpoint_whose_rename_fails_is_kept_for_the_next_start(flags, finished_once):
    result = Launch(on_storage, "breaks later", words(**flags), ranks=1).finish()
    assert result.statuses == [1] and "The checkpoint is complete" in result.output, result.output
    assert "already finished" in train(1, **flags)
    assert_same_run(flags["output_dir"], finished_once, 0)


def in_its_own_folder(root, line):
    os.chdir(root / os.environ["RANK"])
    command(line)


def test_storage_that_the_ranks_do_not_share_is_refused_before_any_step(flags, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    result = Launch(in_its_own_folder, tmp_path, words(**flags | {"output_dir": "run"})).finish()
    assert result.statuses == [2, 2] and "storage that all nodes share" in result.output, result.output
    assert "step 1" not in result.output
