"""`zerotune.train`."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from zerotune.api.result import Result
from zerotune.errors import UserError
from zerotune.hooks.base import Hook

if TYPE_CHECKING:
    from zerotune.api.keywords import Keywords


def train(
    *,
    config: str | os.PathLike[str] | None = None,
    hooks: Hook | Sequence[Hook] = (),
    ranks: int | None = None,
    **options: Unpack[Keywords],
) -> Result:
    """Do what `zerotune train` does, and return the output folder with its metrics and its model.

    `options` are the flags, by name, and override those in the YAML file `config`. Models, data and functions may be
    objects, which are left as they are. `ranks` starts that many processes, one for each GPU. Under a launcher, every
    rank makes the same call instead. `hooks` run on the first rank.

    Raises `UserError` for a mistake, and `Stopped` after an interrupt. The same call then resumes.
    """
    called_at = time.time()
    from zerotune.api.call import call_of
    from zerotune.api.inputs import check_ranks, checked_hooks
    from zerotune.commands.train import launch
    from zerotune.launchers import adopt_rank
    from zerotune.settings import request

    own_hooks = checked_hooks(hooks)
    adopt_rank()
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks is not None:
        check_ranks(ranks)
        if launched not in (1, ranks):
            raise UserError(f"ranks is {ranks}, and a launcher has already started {launched}. Leave ranks out.")
    with call_of(options, config, keeps_copies=True, ranks=ranks) as call:
        requested = request(call.values, ranks)
        output = requested.settings().output
        if requested.ranks == launched:
            launch(requested, own_hooks, called_at)
        else:
            from zerotune.api.launch import train_on_ranks

            train_on_ranks(requested.ranks, call, own_hooks, called_at, output)
    return Result(output)
