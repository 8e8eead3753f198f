"""Divide the time of a chrome trace among the kinds of work, so that the shares add up to one."""

import re
from collections.abc import Iterable

from zerotune.distributed.meters import WAITING_FOR_DATA
from zerotune.formats import Json

MATMUL, ATTENTION, COMMUNICATION, OPTIMIZER = "matmul", "attention", "communication", "optimizer"
OTHER, IDLE = "other operators", "GPU idle"
KINDS = (MATMUL, ATTENTION, COMMUNICATION, WAITING_FOR_DATA, OPTIMIZER, OTHER)

STEP_SPANS = ("sample", "score", "data", "forward", "backward", "optimizer", WAITING_FOR_DATA)
_DATA_SPANS = f"^(data|{WAITING_FOR_DATA})$"
# Each rule has a kind, and patterns for an event's category and name. Where events overlap, the first rule takes the
# time. So communication counts only while nothing computes, which is the part of it that slows the step.
_GPU_RULES = (
    (OPTIMIZER, "gpu_user_annotation", "^optimizer$"),
    (ATTENTION, "kernel", "flash|fmha|attention"),
    (MATMUL, "kernel", "gemm|gemv|nvjet|cutlass|xmma|cublas"),
    (OTHER, "kernel", "^(?!nccl)"),
    (COMMUNICATION, "kernel|gpu_memcpy", "^nccl|HtoD|DtoH"),
    (OTHER, "gpu_memcpy|gpu_memset", ""),
    (WAITING_FOR_DATA, "user_annotation", _DATA_SPANS),
    (OPTIMIZER, "user_annotation", "^optimizer$"),
    (COMMUNICATION, "user_annotation", "^gloo:"),
)
_CPU_RULES = (
    (OPTIMIZER, "user_annotation", "^optimizer$"),
    (WAITING_FOR_DATA, "user_annotation", _DATA_SPANS),
    (ATTENTION, "cpu_op", "^aten::.*attention"),
    (MATMUL, "cpu_op", r"^aten::(mm|addmm_?|bmm|baddbmm|_grouped_mm)$|^bitsandbytes::gem"),
    (COMMUNICATION, "user_annotation", "^gloo:"),
)


def time_shares(events: Iterable[Json], on_gpu: bool) -> dict[str, float]:
    """Shares of the time from the first step's start to the last one's end. `events` are a trace's `traceEvents`."""
    rules = _GPU_RULES if on_gpu else _CPU_RULES
    kinds = [*(kind for kind, _, _ in rules), IDLE if on_gpu else OTHER]
    rule_of: dict[tuple[str, str], int | None] = {}
    changes: list[tuple[float, int, int]] = []  # A time, a rule, and whether one of its events starts or ends.
    bounds: list[float] = []
    for event in events:
        if event.get("ph") != "X":
            continue
        category, name = key = event.get("cat", ""), event["name"]
        if key not in rule_of:
            matches = (re.fullmatch(rule[1], category) and re.search(rule[2], name, re.IGNORECASE) for rule in rules)
            rule_of[key] = next((index for index, match in enumerate(matches) if match), None)
        start, end = event["ts"], event["ts"] + event["dur"]
        if (rule := rule_of[key]) is not None:
            changes += [(start, rule, 1), (end, rule, -1)]
        if category.endswith("user_annotation") and name in STEP_SPANS:
            bounds += [start, end]
    if not bounds:
        return {}

    now, last = min(bounds), max(bounds)
    length, open_events = last - now, [0] * len(rules) + [1]
    totals = dict.fromkeys((*KINDS, kinds[-1]), 0.0)
    for time, rule, change in [*sorted(changes), (last, 0, 0)]:
        if (until := min(time, last)) > now:
            totals[next(kind for kind, count in zip(kinds, open_events, strict=True) if count > 0)] += until - now
            now = until
        open_events[rule] += change
    return {kind: total / length for kind, total in totals.items()}
