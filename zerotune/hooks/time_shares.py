"""Divide the time of a chrome trace among the kinds of work, so that the shares add up to one."""

import functools
import re
from collections.abc import Iterable, Sequence

from zerotune.distributed.meters import WAITING_FOR_DATA
from zerotune.formats import Json

MATMUL = "matmul"
ATTENTION = "attention"
COMMUNICATION = "communication"
OPTIMIZER = "optimizer"
OTHER = "other operators"
IDLE = "GPU idle"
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


def _first_rule(rules: Sequence[tuple[str, str, str]], category: str, name: str) -> int | None:
    for index, (_, categories, names) in enumerate(rules):
        if re.fullmatch(categories, category) and re.search(names, name, re.IGNORECASE):
            return index
    return None


def time_shares(events: Iterable[Json], on_gpu: bool) -> dict[str, float]:
    """Shares of the time from the first step's start to the last one's end. `events` are a trace's `traceEvents`."""
    rules = _GPU_RULES if on_gpu else _CPU_RULES
    rest = IDLE if on_gpu else OTHER
    rule_of = functools.cache(functools.partial(_first_rule, rules))
    changes: list[tuple[float, int, int]] = []  # A time, a rule, and whether one of its events starts or ends.
    bounds: list[float] = []
    for event in events:
        if event.get("ph") != "X":  # Only these events have a duration.
            continue
        category = event.get("cat", "")
        start = event["ts"]
        end = start + event["dur"]
        rule = rule_of(category, event["name"])
        if rule is not None:
            changes += [(start, rule, 1), (end, rule, -1)]
        if category.endswith("user_annotation") and event["name"] in STEP_SPANS:
            bounds += [start, end]
    if not bounds:
        return {}

    # Sweep through the changes. Each stretch of time goes to the first rule that has an event open.
    first = min(bounds)
    last = max(bounds)
    now = first
    open_events = [0] * len(rules)
    totals = dict.fromkeys((*KINDS, rest), 0.0)
    for time, rule, change in [*sorted(changes), (last, 0, 0)]:
        until = min(time, last)
        if until > now:
            open_kinds = (kind for (kind, _, _), count in zip(rules, open_events, strict=True) if count > 0)
            totals[next(open_kinds, rest)] += until - now
            now = until
        open_events[rule] += change
    return {kind: total / (last - first) for kind, total in totals.items()}
