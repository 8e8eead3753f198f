"""One rank of one run of a sweep. `zerotune sweep` starts it, and sends it the options through a pipe."""

import sys

from zerotune import cli, console
from zerotune.commands.train import launch
from zerotune.settings import request
from zerotune.sweep.processes import join_sweep


def _train() -> None:
    requested = request(join_sweep(int(sys.argv[1])))
    if not requested.settings().general.verbose:
        console.quiet_libraries()
    launch(requested)


if __name__ == "__main__":
    with cli.exiting_on_errors():
        _train()
