"""The processes that `launch` starts: torchrun, given a folder and a count, and each rank, given the folder."""

import contextlib
import logging
import os
import sys
import traceback
from pathlib import Path

import dill

from zerotune import console, objects
from zerotune.api.launch import CALL, ERROR
from zerotune.commands.train import launch
from zerotune.errors import ZerotuneError, first_line
from zerotune.settings import request


def _start_ranks(folder: str, count: str) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)  # A rank that fails leaves its own error, which says more.
    line = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", "--module", "zerotune.api.rank"]
    try:
        run.main([*line, folder])
    except ChildFailedError:
        return 1
    return 0


def _leave_error(folder: Path, error: ZerotuneError) -> None:
    """Only the first is kept, because the later ones follow from it."""
    own = folder / f"{os.getpid()}.pickle"
    own.write_bytes(dill.dumps(error))
    with contextlib.suppress(FileExistsError):
        os.link(own, folder / ERROR)


def _train(folder: Path) -> None:
    call, hooks, called_at = dill.loads((folder / CALL).read_bytes())
    requested = request(call.values)
    if not requested.settings().general.verbose:
        console.quiet_libraries()
    with objects.available(call.inputs.by_name()):
        launch(requested, hooks, called_at)


def _run_rank(folder: Path) -> None:
    try:
        _train(folder)
    except ZerotuneError as error:
        _leave_error(folder, error)
        status = int(not error.on_all_ranks)  # The launcher ends the others only if this one fails.
    except Exception as error:
        traceback.print_exc()
        problem = f"rank {os.environ['RANK']} raised {type(error).__name__}: {first_line(error)}"
        _leave_error(folder, ZerotuneError(problem))
        status = 1
    else:
        return
    sys.stdout.flush()
    os._exit(status)  # Tearing down a process group would wait for ranks that may be gone.


if __name__ == "__main__":
    if len(sys.argv) == 3:
        sys.exit(_start_ranks(*sys.argv[1:]))
    _run_rank(Path(sys.argv[1]))
