"""The command line, with a step, an evaluation or sampling that takes longer than any launcher waits."""

import os
import time
from pathlib import Path


def stuck_in(phase, marker, line, grace=None):
    """The first rank never ends step 4, or the evaluation or sampling before it. The second waits in a collective."""
    from zerotune import cli
    from zerotune.checkpoint import rescue
    from zerotune.training import observers
    from zerotune.training.step import Trainer

    rescue.GRACE_SECONDS = grace or rescue.GRACE_SECONDS
    module, name, stuck_at = {
        "step": (Trainer, "step", 4),
        "evaluation": (Trainer, "evaluate", 2),
        "sampling": (observers, "generate", 2),
    }[phase]
    function, calls = getattr(module, name), []

    def stuck(*arguments):
        calls.append(None)
        if len(calls) == stuck_at and os.environ["RANK"] == "0":
            Path(marker).touch()
            time.sleep(600)
        return function(*arguments)

    setattr(module, name, stuck)
    cli.main(line)
