"""`zerotune train`, which is also what `finetune.py` and `deepspeed --module zerotune` run."""

import os
from collections.abc import Sequence

from zerotune import launchers
from zerotune.checkpoint.folder import holds_training
from zerotune.commands import check_quickly, read_request
from zerotune.distributed.stop import StopRequest
from zerotune.hooks.base import Hook
from zerotune.settings import Requested
from zerotune.settings.flags import Parser


def launch(requested: Requested, hooks: Sequence[Hook] = (), called_at: float | None = None) -> None:
    """Train, and listen for requests to stop. `called_at` is the time of a call through the Python API."""
    settings = requested.settings()
    if not (settings.saving.resume_from or holds_training(settings.output)):
        check_quickly(requested)  # A stored run may supply what is missing, so it is checked once it has been read.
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

        train(requested, stop, hooks)


def main(words: Sequence[str]) -> None:
    """Train with the options that the words give."""
    launchers.adopt_rank()
    _, requested = read_request(Parser("train", "Fine-tune a model. With no model and no data, run the demo."), words)
    launch(requested)
