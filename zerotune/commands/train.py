"""`zerotune train`, which is also what `finetune.py` and `deepspeed --module zerotune` run."""

import os
from collections.abc import Sequence

from zerotune import launchers
from zerotune.checkpoint.results import with_results
from zerotune.commands import read_options
from zerotune.distributed.stop import StopRequest
from zerotune.hooks.base import Hook
from zerotune.settings import Settings
from zerotune.settings.flags import Parser


def launch(settings: Settings, hooks: Sequence[Hook] = (), called_at: float | None = None) -> None:
    """Train, and listen for requests to stop. `called_at` is the time of a call through the Python API."""
    # Huge pages for large tensors in host memory: gathering and offloading touch fresh memory all the time, and
    # faulting it in by small pages takes four times as long. PyTorch reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Every micro-batch has a new length, which fragments the CUDA allocator's segments unless they can grow.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    stop = StopRequest(settings.saving.max_minutes, settings.saving.override_checkpoints, called_at, not called_at)
    with stop.listening():
        # torch and DeepSpeed are imported only now, so that --help and a mistyped option are answered at once.
        from zerotune.training.run import train

        train(with_results(settings), stop, hooks)


def main(words: Sequence[str]) -> None:
    """Train with the options that the words give."""
    launchers.adopt_rank()
    launch(read_options(Parser("train", "Fine-tune a model. With no model and no data, run the demo."), words)[1])
