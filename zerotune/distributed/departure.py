"""Undo what a call has done to make its process a rank, which other libraries would take for a launcher's work."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator

import numpy as np

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE")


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


@contextlib.contextmanager
def leaving_no_rank() -> Iterator[None]:
    """Wraps a call. Under a launcher the process groups stay, because its port can be used only once."""
    distributed = sys.modules.get("torch.distributed")
    had_a_group = distributed is not None and distributed.is_initialized()
    unset = [name for name in _VARIABLES if name not in os.environ]
    try:
        with _keeping_random_state():
            yield
    finally:
        if not had_a_group and os.environ.get("WORLD_SIZE") == "1":
            from zerotune.distributed.startup import leave

            leave()
            for name in unset:
                os.environ.pop(name, None)
