"""Leave a program's process as it was before it called zerotune."""

import contextlib
import gc
import os
import random
import sys
import traceback
from collections.abc import Iterator

import numpy as np

from zerotune.errors import ZerotuneError

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE")
"""Other libraries would take these for a launcher's."""


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    """A run seeds the global generators. A program that has not imported torch has drawn nothing from it."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            stack.enter_context(torch.random.fork_rng(devices))
        yield


def _free_frames(error: BaseException | None) -> None:
    """A notebook keeps the latest error, whose frames would keep the run's memory on the GPU."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


@contextlib.contextmanager
def leaving_no_rank() -> Iterator[None]:
    """Wraps a call. Under a launcher the process groups stay, because its port can be used only once."""
    distributed = sys.modules.get("torch.distributed")
    had_a_group = distributed is not None and distributed.is_initialized()
    unset = [name for name in _VARIABLES if name not in os.environ]
    try:
        with _keeping_random_state():
            yield
    except (ZerotuneError, KeyboardInterrupt) as error:
        _free_frames(error)
        raise
    finally:
        if not had_a_group and os.environ.get("WORLD_SIZE") == "1":
            from zerotune.distributed.cpu_speed import return_freed_memory
            from zerotune.distributed.startup import leave

            leave()
            gc.collect()
            return_freed_memory()
            for name in unset:
                os.environ.pop(name, None)
