"""`zerotune plan`: memory, time and checkpoint size, before any weight loads or any GPU is rented."""

import contextlib
import json
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from zerotune import console
from zerotune.commands import add_ranks, check_quickly, read_request
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.hardware import GIB, GPUS, Device, known_gpu
from zerotune.settings import Requested, conflicts
from zerotune.settings.flags import Parser

_GPU_NAMES = ", ".join(gpu.name for gpu in GPUS)


def _duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"


def _amounts(low: float, high: float) -> str:
    return "less than 0.01" if high < 0.01 else f"{low:,.2f} to {high:,.2f}"


def _rates(entry: Json) -> str:
    return "{:,.0f} to {:,.0f}".format(*entry["tokens_per_second"])


def _verdict(plan: Json) -> str:
    if plan["fits"]:
        return "It fits."
    from zerotune.planning.memory import USABLE

    verdict = f"It does not fit in the {USABLE:.0%} of the device's memory that can be relied on"
    if not plan["would_fit"]:
        return f"{verdict}, and no setting that keeps every row changes that. It needs a device with more memory."
    rows = [["What would fit, each on its own", "Host memory per node", "Tokens per second"]]
    for words, costs in plan["would_fit_costs"].items():
        rows.append([f"  {words}", console.size(costs["host_memory_bytes"]), _rates(costs)])
    return f"{verdict}.\n{console.table(rows)}\n"


def _as_text(plan: Json, notes: list[str]) -> str:
    size = console.size
    title = "Peak memory per rank"
    if plan["peak_moment"]:
        title += f", in {plan['peak_moment']}"
    rows = [[title, size(plan["peak_memory_bytes"])]]
    rows += [[f"  {name}", size(count)] for name, count in plan["memory_bytes"].items()]
    rows += [
        ["Device memory per rank", size(plan["device_memory_bytes"])],
        ["Host memory per node", size(plan["host_memory_bytes"])],
        ["One checkpoint", size(plan["checkpoint_bytes"])],
        ["Disk for the output folder", size(plan["disk_bytes"])],
        ["Disk free here", size(plan["free_disk_bytes"])],
        ["Steps", f"{plan['steps']:,}"],
        ["Tokens", f"{plan['tokens']:,}"],
        ["Tokens saved by prefix sharing", f"{plan['shared_fraction']:.0%}"],
        ["Micro-batches per step", f"{plan['micro_batches_per_step']:.1f}"],
        ["Communication per rank and step", size(plan["communication_bytes_per_step"])],
        ["Tokens per second", _rates(plan)],
        ["Time", " to ".join(map(_duration, plan["seconds"]))],
    ]
    if any(plan["gpu_hours"]):
        rows.append(["GPU-hours", _amounts(*plan["gpu_hours"])])
    if plan["cost"]:
        rows.append(["Cost, in your price's currency", _amounts(*plan["cost"])])
    budget = f"{plan['micro_batch_tokens']:,} tokens per micro-batch"
    if plan["longest_example_tokens"] > plan["micro_batch_tokens"]:
        budget += " (a longer example runs alone)"
    for_long_examples = "".join(f"  {measure}\n" for measure in plan["long_context"])
    if for_long_examples:
        for_long_examples = f"Long context:\n{for_long_examples}\n"
    tower = ""
    if plan["vision_tower"]:
        tower = "Vision tower: {in_words}; the largest image has {largest_image_tokens:,} tokens\n"
        tower = tower.format_map(plan["vision_tower"])
    return (
        f"\nEstimate for {plan['parameters']:,} parameters ({plan['trainable_parameters']:,} trainable) "
        f"on {plan['ranks']} x {plan['device']}: ZeRO-{plan['zero_stage']}, {plan['precision']}, "
        f"{plan['layout']}, {budget}, "
        f"gradient checkpointing on {plan['gradient_checkpointing']} of {plan['layers']} layers\n"
        f"{tower}{console.table(rows)}\n\n{for_long_examples}{_verdict(plan)}\n"
        + "".join(f"note: {note}\n" for note in notes)
        + "\n  ".join(["Assumptions:", *plan["assumptions"]])
    )


class Machine(NamedTuple):
    """What a run is planned for."""

    gpu: str | None
    gpu_gib: float | None
    ranks_per_node: int
    price_per_gpu_hour: float | None

    def device(self) -> Device | None:
        """None for this machine's own. It checks all of the fields."""
        device = known_gpu(self.gpu) if self.gpu else None
        if self.gpu and device is None:
            raise UserError(
                f"--gpu {self.gpu} is unknown. Choose the nearest of {_GPU_NAMES}, with --gpu_gib for its memory."
            )
        if self.ranks_per_node < 1 or not (self.gpu_gib is None or (device and 0 < self.gpu_gib < 1e6)):
            raise UserError("--ranks_per_node and --gpu_gib must be above 0, and --gpu_gib needs --gpu.")
        if not (self.price_per_gpu_hour is None or 0 < self.price_per_gpu_hour < math.inf):
            raise UserError("--price_per_gpu_hour must be above 0.")
        if device and self.gpu_gib:
            return device._replace(memory=int(self.gpu_gib * GIB))
        return device


def show(requested: Requested, machine: Machine, as_json: bool) -> Json:
    """Plan a run, and print and return the estimate."""
    check_quickly(requested)
    device = machine.device()
    per_node = min(requested.ranks, machine.ranks_per_node)
    price = machine.price_per_gpu_hour

    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        from zerotune.data.prompts import load_prompts
        from zerotune.distributed import device as devices
        from zerotune.distributed import meters
        from zerotune.model.loading.load import DTYPES
        from zerotune.model.selfcheck import padding_notice
        from zerotune.planning import advice
        from zerotune.planning.estimate import estimate
        from zerotune.planning.fitting import what_would_fit
        from zerotune.training.resolve import resolve

        with console.collecting_notices() as notes:
            planned_for = device or devices.describe(devices.local_device(), per_node)
            if price and not planned_for.is_gpu:
                raise UserError("--price_per_gpu_hour needs a GPU to plan for. Name one with --gpu.")
            conflicts.check_has_an_end(requested.settings())
            job = resolve(requested, planned_for, machine.ranks_per_node)
            settings = job.settings
            # These load the user's own code and files, whose errors must show before a GPU is rented.
            job.objective.start(job.corpus, settings.general.seed, job.setup.longest)
            job.objective.identity()
            if settings.samples.sample_prompts:
                load_prompts(settings.samples.sample_prompts, job.corpus)
            job.corpus.announce(job.objective.name)
            job.corpus.served_template.announce(is_new_run=True)
            advice.before_loading(job)
        reason = job.scenario.dry_run.why_padded
        if reason and settings.speed.layout != "padded":
            if settings.speed.layout == "packed":
                raise UserError(f"--layout packed: {job.setup.sizes.class_name} cannot be packed: {reason}.")
            notes.append(padding_notice(job.setup.sizes.class_name, reason))
        changes = what_would_fit(job)
        with console.collecting_notices() as too_large:  # The text's verdict says the same.
            advice.about_device_memory(job, changes)
        sharing = 1 if job.device.is_gpu else per_node  # CPU ranks divide the cores among them.
        dtype = DTYPES[job.setup.execution.precision]
        matmul_throughput = job.device.flops or meters.matmul_throughput(devices.local_device(), dtype) / sharing
        plan = estimate(job, matmul_throughput, notes + too_large, changes)
    plan["cost"] = price and [price * hours for hours in plan["gpu_hours"]]
    console.say(json.dumps(plan) if as_json else _as_text(plan, notes))
    return plan


def main(words: Sequence[str]) -> None:
    """Plan the run that the flags describe."""
    parser = add_ranks(Parser("plan", "Estimate a run's memory, time, cost and checkpoint size."))
    parser.add_argument("--gpu", metavar="NAME", help=f"One of {_GPU_NAMES}. Default: this machine's device.")
    parser.add_argument("--gpu_gib", type=float, metavar="N", help="That GPU's memory, if yours has another amount.")
    parser.add_argument("--ranks_per_node", type=int, default=8, metavar="N", help="(default: 8)")
    parser.add_argument("--price_per_gpu_hour", type=float, metavar="X", help="In any currency. It gives the cost.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, and nothing else.")
    parsed, requested = read_request(parser, words)
    show(requested, Machine(parsed.gpu, parsed.gpu_gib, parsed.ranks_per_node, parsed.price_per_gpu_hour), parsed.json)
