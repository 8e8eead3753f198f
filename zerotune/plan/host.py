"""What a run needs beside the device: a node's memory, and disk space."""

import math
import shutil
from pathlib import Path

from zerotune.hardware import GIB
from zerotune.plan.memory import footprint
from zerotune.plan.scenario import Scenario

_PROCESS = 3 * GIB  # An allowance for Python, the libraries and the CUDA driver in each rank.
_EXPORT = 8 * GIB  # One shard of the export, and its copy while it is written.


def checkpoint_bytes(scenario: Scenario) -> int:
    """fp32 weights and optimizer state for what trains. Frozen weights are stored too, except under an adapter."""
    options, shape = scenario.options, scenario.shape
    frozen = 0 if options.adapted else (shape.parameters - shape.trainable) * scenario.element_bytes
    return shape.trainable * (8 if options.optimizer == "rmsprop" else 12) + frozen


def export_bytes(scenario: Scenario) -> int:
    return (scenario.shape.adapter or scenario.shape.parameters) * scenario.element_bytes


def memory_bytes(scenario: Scenario) -> int:
    """The peak of the fullest node."""
    ranks, shape, needs = scenario.ranks_per_node, scenario.shape, footprint(scenario)
    if not scenario.device.is_gpu:
        return needs.peak * ranks
    if scenario.options.load_in_4bit:  # Each rank reads one tensor at a time.
        loading = ranks * shape.largest_parameter * scenario.element_bytes * 1.0
    else:
        loading = scenario.weight_bytes * (1 if scenario.zero["stage"] == 3 else ranks)
    # A save first copies what is on the GPUs to the host.
    saving = 0 if scenario.settings.deepspeed.offloads("optimizer") else checkpoint_bytes(scenario) / scenario.ranks
    training = ranks * (needs.host + (0 if scenario.options.measuring else saving))
    return int(ranks * _PROCESS + max(loading, training, min(_EXPORT, 2 * export_bytes(scenario))))


def disk_bytes(scenario: Scenario, steps: int, steps_per_epoch: int, seconds: float) -> int:
    """The most that the output folder holds. A new checkpoint is complete before an old one is deleted."""
    options = scenario.options
    if options.measuring:
        return 0
    periods = (
        (steps, options.checkpoint_steps),
        (steps, options.checkpoint_epochs * steps_per_epoch),
        (seconds, options.checkpoint_minutes * 60),
        (steps, options.keep_best * options.eval_steps),
    )
    saves = min(steps, 1 + sum(math.ceil(length / period) - 1 for length, period in periods if period))
    kept, size = options.keep_checkpoints + options.keep_best, checkpoint_bytes(scenario)
    return max(min(saves, kept + 1) * size, min(saves, kept) * size + export_bytes(scenario))


def room_on_disk(output: Path) -> int:
    """Free bytes where the folder is or will be, and those of its checkpoints, which a resumed run replaces."""
    existing = next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists())
    return shutil.disk_usage(existing).free + sum(file.stat().st_size for file in output.glob("step_*/rank_*"))
