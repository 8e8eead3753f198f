"""Fine-tune Hugging Face language models on DeepSpeed ZeRO-3.

The public API is `train`, the errors it raises, and the types that plug-ins see. Every submodule is internal.
"""

import importlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from zerotune.errors import Stopped, UserError, ZerotuneError
from zerotune.hooks.base import Hook, StepReport
from zerotune.version import VERSION

if TYPE_CHECKING:
    from zerotune.objectives.pair_losses import PairScores

__version__ = VERSION
__all__ = ["Hook", "PairScores", "StepReport", "Stopped", "UserError", "ZerotuneError", "train"]


def train(*, config: str | os.PathLike[str] | None = None, hooks: Sequence[Hook] = (), **options: object) -> Path:
    """Do what `zerotune train` does, and return the output folder.

    `options` are the flags, by name, and override those in the YAML file `config`. Under a launcher every rank makes
    the same call, and `hooks` run on the first rank. Raises `UserError` for a mistake, and `Stopped` after a request to
    stop.
    """
    from zerotune.commands.train import launch
    from zerotune.launchers import adopt_rank
    from zerotune.settings import request
    from zerotune.settings.flags import with_file

    adopt_rank()
    requested = request(with_file(os.fspath(config) if config else None, options))
    launch(requested, hooks, called_at=time.time())
    return requested.settings().output


def __getattr__(name: str) -> type["PairScores"]:
    if name == "PairScores":  # It is imported on first use, to keep `import zerotune` quick.
        return importlib.import_module("zerotune.objectives.pair_losses").PairScores
    raise AttributeError(f"module 'zerotune' has no attribute '{name}'")
