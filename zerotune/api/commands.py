"""`zerotune.preview`, `plan`, `evaluate` and `export`. Each prints what its command prints, and returns it too."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Unpack

from zerotune.formats import DataSummary, Json

if TYPE_CHECKING:
    from zerotune.api.keywords import Keywords, ModelInput, Name


class Preview(NamedTuple):
    """What the data gives."""

    rows: list[Json]
    """The rows that were shown, with their token ids and labels, as `zerotune preview --json` prints them."""
    summary: DataSummary

    def _ipython_display_(self) -> None:
        """The call has already printed it in a form that can be read."""


def preview(
    *, rows: int = 3, unabridged: bool = False, config: Name | None = None, **options: Unpack[Keywords]
) -> Preview:
    """Show the tokens and the loss mask of the first rows, or with 0 of all. `options` are those of `train`."""
    from zerotune.api.call import call_of
    from zerotune.commands import preview as command
    from zerotune.settings import request

    with call_of(options, config) as call:
        corpus = command.show(request(call.values), rows, as_json=False, abridges=not unabridged)
        return Preview(list(command.lines_of(corpus, rows)), corpus.summary())


def plan(
    *,
    ranks: int = 1,
    gpu: str | None = None,
    gpu_gib: float | None = None,
    ranks_per_node: int = 8,
    price_per_gpu_hour: float | None = None,
    config: Name | None = None,
    **options: Unpack[Keywords],
) -> Json:
    """Estimate a run's memory, time and cost, as `zerotune plan --json` does. `options` are those of `train`."""
    from zerotune.api.call import call_of
    from zerotune.api.inputs import check_ranks
    from zerotune.commands import plan as command
    from zerotune.settings import request

    check_ranks(ranks)
    with call_of(options, config) as call:
        machine = command.Machine(gpu, gpu_gib, ranks_per_node, price_per_gpu_hour)
        return command.show(request(call.values, ranks), machine, as_json=False)


def evaluate(
    *targets: ModelInput,
    scorer: str | Callable[..., float] | None = None,
    tool_call_accuracy: bool = True,
    tool_call_max_new_tokens: int | None = None,
    output: Name | None = None,
    config: Name | None = None,
    **options: Unpack[Keywords],
) -> dict[str, dict[str, float]]:
    """The eval metrics of runs, checkpoints or models, by their names. `options` override a run's own.

    They are written as a table only if `output` names a file.
    """
    from zerotune.api.call import call_of
    from zerotune.commands import evaluate as command

    with call_of({**options, "scorer": scorer}, config, targets=targets) as call:
        values = dict(call.values)
        asked = command.EvalRequest(call.targets, values.pop("scorer"), tool_call_accuracy, tool_call_max_new_tokens)
        return command.show(asked, values, Path(output).expanduser() if output else None)


def export(
    checkpoint: Name,
    destination: Name | None = None,
    *,
    merge: bool = False,
    base: Name | None = None,
    dtype: Literal["bf16", "fp16", "fp32"] | None = None,
    shard_gib: float | None = None,
    ignore_tensors: str | None = None,
    trust_remote_code: bool = False,
    push_to_hub: str | None = None,
    hub_revision: str | None = None,
    hub_private_repo: bool | None = None,
) -> Path | None:
    """Write a run's result, a checkpoint or an adapter as a Hugging Face folder, and return that folder."""
    from zerotune.commands import export as command

    values = {
        "base": base,
        "dtype": dtype,
        "shard_gib": shard_gib,
        "ignore_tensors": ignore_tensors,
        "push_to_hub": push_to_hub,
        "hub_revision": hub_revision,
        "hub_private_repo": hub_private_repo,
    }
    words = [f"--{name}={value}" for name, value in values.items() if value is not None]
    words += ["--merge"] * merge + ["--trust_remote_code"] * trust_remote_code
    paths = [os.fspath(path) for path in (checkpoint, destination) if path is not None]
    command.run([*words, "--", *paths])
    return None if destination is None else Path(destination).expanduser()
