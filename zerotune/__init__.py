"""Fine-tune Hugging Face language models on DeepSpeed ZeRO-3.

The public API is the names in `__all__`. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING

from zerotune.api.commands import Preview, evaluate, export, plan, preview
from zerotune.api.result import Result
from zerotune.api.training import train
from zerotune.errors import Stopped, UserError, ZerotuneError
from zerotune.hooks.base import Hook, StepReport
from zerotune.hooks.control import Control
from zerotune.version import VERSION

if TYPE_CHECKING:
    from zerotune.objectives.pair_losses import PairScores

__version__ = VERSION
__all__ = [
    "Control",
    "Hook",
    "PairScores",
    "Preview",
    "Result",
    "StepReport",
    "Stopped",
    "UserError",
    "ZerotuneError",
    "evaluate",
    "export",
    "plan",
    "preview",
    "train",
]


def __getattr__(name: str) -> type["PairScores"]:
    if name == "PairScores":  # It is imported on first use, to keep `import zerotune` quick.
        return importlib.import_module("zerotune.objectives.pair_losses").PairScores
    raise AttributeError(f"module 'zerotune' has no attribute '{name}'")
