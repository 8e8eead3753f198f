"""`zerotune train`, which is also what `finetune.py` and `deepspeed --module zerotune` run."""

import os
from collections.abc import Sequence

from zerotune.commands import read_options
from zerotune.engine.stop import StopRequest
from zerotune.hooks.base import Hook
from zerotune.options import Settings
from zerotune.options.flags import Parser


def launch(settings: Settings, hooks: Sequence[Hook] = (), called_at: float | None = None) -> None:
    """`called_at` is the time of a call through the Python API, and None for the command."""
    # Huge pages for large tensors in host memory: gathering and offloading touch fresh memory all the time, and
    # faulting it in by small pages takes four times as long. PyTorch reads this once, at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Every micro-batch has a new length, which fragments the CUDA allocator's segments unless they can grow.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    stop = StopRequest(settings.options.max_minutes, settings.options.override_checkpoints, called_at, not called_at)
    with stop.listening():
        from zerotune.run.training import train  # torch and DeepSpeed, which --help and a slip do without

        train(settings, stop, hooks)


def main(words: Sequence[str]) -> None:
    launch(read_options(Parser("train", "Fine-tune a model. With no model and no data, run the demo."), words)[1])
