"""What a run needs beside the device: a node's memory, and disk space."""

import math
import shutil
import sys
from pathlib import Path

from zerotune.hardware import GIB
from zerotune.planning import vision
from zerotune.planning.memory import footprint
from zerotune.planning.scenario import Scenario

_PROCESS = 3 * GIB  # An allowance for Python, the libraries and the CUDA driver in each rank.
_EXPORT = 8 * GIB  # One shard of the export, and its copy while it is written.
_FP32_BYTES = 4
_STATE_TENSORS = {"sgd": 0, "adagrad": 1, "rmsprop": 1}
"""How many tensors of state an optimizer has per weight. Any other has Adam's two moments."""
_SWITCHES_WITH_STATE = ("momentum", "centered", "amsgrad")


def _optimizer_state_tensors(scenario: Scenario) -> int:
    name, params = scenario.settings.optimizer_spec.optimizer
    count = _STATE_TENSORS.get(name.lower(), 2)
    for switch in _SWITCHES_WITH_STATE:
        if params.get(switch):
            count += 1
    return count


def checkpoint_bytes(scenario: Scenario) -> int:
    """fp32 weights and optimizer state for what trains. Frozen weights are stored too, except under an adapter."""
    sizes = scenario.sizes
    total = sizes.trainable * _FP32_BYTES
    if not scenario.settings.saving.save_only_model:
        total += sizes.trainable * _FP32_BYTES * _optimizer_state_tensors(scenario)
    if not scenario.spec.uses_lora:
        frozen = sizes.parameters + sizes.tower_parameters - sizes.trainable
        total += frozen * scenario.element_bytes
    return total


def export_bytes(scenario: Scenario) -> int:
    """The size of `final/`."""
    sizes = scenario.sizes
    if sizes.adapter:
        return sizes.adapter * scenario.element_bytes
    return (sizes.parameters + sizes.tower_parameters) * max(scenario.element_bytes, sizes.stored_bytes)


def memory_bytes(scenario: Scenario) -> int:
    """The peak of the fullest node. A save's snapshot is left out, because it is taken only if there is room."""
    ranks = scenario.ranks_per_node
    per_rank = footprint(scenario)
    if not scenario.device.is_gpu:
        return per_rank.peak * ranks
    loading: float
    if scenario.spec.load_in_4bit:  # Each rank reads one tensor at a time.
        loading = ranks * scenario.sizes.largest_parameter * scenario.element_bytes
    else:  # The ranks map the same files.
        loading = scenario.weight_bytes
    training = ranks * (per_rank.host + vision.prefetched(scenario))
    exporting = min(_EXPORT, 2 * export_bytes(scenario))
    return int(ranks * _PROCESS + max(loading, training, exporting))


def disk_bytes(scenario: Scenario, steps: int, steps_per_epoch: int, seconds: float) -> int:
    """The most that the output folder holds. A new checkpoint is complete before an old one is deleted."""
    options = scenario.settings.saving
    general = scenario.settings.general
    if scenario.settings.benchmarking.is_on:
        return 0
    # Each pair is the run's length and the time between two saves, in the same unit.
    periods = [
        (steps, options.checkpoint_steps),
        (steps, options.checkpoint_epochs * steps_per_epoch),
        (seconds, options.checkpoint_minutes * 60),
    ]
    if options.keep_best:  # Any evaluation may find a new best model.
        periods.append((steps, general.eval_steps))
        periods.append((steps, general.eval_epochs * steps_per_epoch))
    saves = 1  # The run ends with a save.
    for length, period in periods:
        if period:
            saves += math.ceil(length / period) - 1
    kept = options.keep_checkpoints + options.keep_best
    return more_disk_bytes(scenario, min(steps, saves), present=0, kept=kept)


def more_disk_bytes(scenario: Scenario, saves: int, present: int, kept: int) -> int:
    """How much the folder grows by at its fullest, from `present` checkpoints, through these saves and the export."""
    size = checkpoint_bytes(scenario)
    while_saving = max(1, min(saves, kept + 1 - present)) * size
    exports = (1 + scenario.settings.saving.keep_best) * export_bytes(scenario)
    after_exporting = min(saves, kept - present) * size + exports
    return max(while_saving, after_exporting)


def free_on_disk(output: Path) -> int:
    """The free bytes on the folder's disk. Some network file systems report no size, which counts as no limit."""
    # The output folder may not exist yet, so its nearest parent that does is asked.
    output = output.absolute()
    existing = next(folder for folder in (output, *output.parents) if folder.exists())
    usage = shutil.disk_usage(existing)
    if not usage.total:
        return sys.maxsize
    return usage.free


def room_on_disk(output: Path) -> int:
    """The free bytes, and those of the folder's checkpoints, which a resumed run replaces."""
    return free_on_disk(output) + sum(file.stat().st_size for file in output.glob("step_*/rank_*"))
