"""What a run needs beside the device: a node's memory, and disk space."""

import math
import shutil
import sys
from pathlib import Path

from zerotune.hardware import GIB
from zerotune.plan.memory import footprint
from zerotune.plan.scenario import Scenario

_PROCESS = 3 * GIB  # An allowance for Python, the libraries and the CUDA driver in each rank.
_EXPORT = 8 * GIB  # One shard of the export, and its copy while it is written.


def checkpoint_bytes(scenario: Scenario) -> int:
    """fp32 weights and optimizer state for what trains. Frozen weights are stored too, except under an adapter."""
    options, sizes = scenario.settings.saving, scenario.sizes
    frozen = (
        0
        if scenario.spec.uses_lora
        else (sizes.parameters + sizes.tower_parameters - sizes.trainable) * scenario.element_bytes
    )
    name, params = scenario.settings.optimizer_spec.optimizer
    moments = {"sgd": 0, "adagrad": 1, "rmsprop": 1}.get(name.lower(), 2)
    moments += sum(bool(params.get(switch)) for switch in ("momentum", "centered", "amsgrad"))
    return sizes.trainable * 4 * (1 if options.save_only_model else 1 + moments) + frozen


def export_bytes(scenario: Scenario) -> int:
    """The size of `final/`."""
    sizes = scenario.sizes
    if sizes.adapter:
        return sizes.adapter * scenario.element_bytes
    return (sizes.parameters + sizes.tower_parameters) * max(scenario.element_bytes, sizes.stored_bytes)


def memory_bytes(scenario: Scenario) -> int:
    """The peak of the fullest node. A save's snapshot is left out, because it is taken only if there is room."""
    ranks, sizes, needs = scenario.ranks_per_node, scenario.sizes, footprint(scenario)
    if not scenario.device.is_gpu:
        return needs.peak * ranks
    if scenario.spec.load_in_4bit:  # Each rank reads one tensor at a time.
        loading = ranks * sizes.largest_parameter * scenario.element_bytes * 1.0
    else:  # The ranks map the same files.
        loading = scenario.weight_bytes
    return int(ranks * _PROCESS + max(loading, ranks * needs.host, min(_EXPORT, 2 * export_bytes(scenario))))


def disk_bytes(scenario: Scenario, steps: int, steps_per_epoch: int, seconds: float) -> int:
    """The most that the output folder holds. A new checkpoint is complete before an old one is deleted."""
    options, general = scenario.settings.saving, scenario.settings.general
    if scenario.settings.benchmarking.is_on:
        return 0
    periods = (
        (steps, options.checkpoint_steps),
        (steps, options.checkpoint_epochs * steps_per_epoch),
        (seconds, options.checkpoint_minutes * 60),
        (steps, options.keep_best * general.eval_steps),
        (steps, options.keep_best * general.eval_epochs * steps_per_epoch),
    )
    saves = min(steps, 1 + sum(math.ceil(length / period) - 1 for length, period in periods if period))
    return more_disk_bytes(scenario, saves, 0, options.keep_checkpoints + options.keep_best)


def more_disk_bytes(scenario: Scenario, saves: int, present: int, kept: int) -> int:
    """How much the folder grows by at its fullest, from `present` checkpoints, through these saves and the export."""
    size = checkpoint_bytes(scenario)
    while_saving = max(1, min(saves, kept + 1 - present)) * size
    exports = (1 + scenario.settings.saving.keep_best) * export_bytes(scenario)
    return max(while_saving, min(saves, kept - present) * size + exports)


def free_on_disk(output: Path) -> int:
    """The free bytes on the folder's disk. Some network file systems report no size, which counts as no limit."""
    existing = next(folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists())
    usage = shutil.disk_usage(existing)
    return usage.free if usage.total else sys.maxsize


def room_on_disk(output: Path) -> int:
    """The free bytes, and those of the folder's checkpoints, which a resumed run replaces."""
    return free_on_disk(output) + sum(file.stat().st_size for file in output.glob("step_*/rank_*"))
