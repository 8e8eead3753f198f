"""`zerotune sweep`: train once for each combination of values, and rank the runs."""

import os
from collections.abc import Sequence

from zerotune import console, launchers
from zerotune.distributed.stop import StopRequest
from zerotune.errors import UserError
from zerotune.sweep.grid import make_grid, sweep_folder_of
from zerotune.sweep.lists import SweepParser, given_lists


def _parser() -> SweepParser:
    about = (
        "Train once for each combination of the values that the training flags are given, as in --learning_rate 1e-5 "
        "1e-4 --beta 0.1 0.5, and rank the runs. The same command resumes."
    )
    parser = SweepParser("sweep", about)
    parser.add_argument(
        "--ranks", type=int, default=1, metavar="N", help="The number of ranks of each run: one per GPU. (default: 1)"
    )
    parser.add_argument(
        "--parallel",
        type=int,
        metavar="N",
        help="The most runs that train side by side. Default: as many as the idle GPUs allow, and 1 on a CPU.",
    )
    parser.add_argument("--gpus", nargs="+", metavar="ID", help="The GPUs to use, idle or not. Default: the idle ones.")
    parser.add_argument("--dry_run", action="store_true", help="Check and list the runs, and train none.")
    parser.add_options()
    return parser


def _is_under_a_launcher() -> bool:
    environment = os.environ | launchers.rank_variables(os.environ)
    # Even with one process, torchrun and deepspeed set variables that would mislead the runs' ranks.
    is_launched = "TORCHELASTIC_RUN_ID" in environment or "CROSS_RANK" in environment
    return is_launched or environment.get("WORLD_SIZE", "1") != "1"


def main(words: Sequence[str]) -> None:
    """Run the sweep that the words describe."""
    parser = _parser()
    parsed = parser.read(words)
    if parsed.ranks < 1 or (parsed.parallel is not None and parsed.parallel < 1):
        parser.error("--ranks and --parallel must be 1 or more")
    if _is_under_a_launcher():
        raise UserError("a sweep starts its runs' ranks itself. Run it once, without a launcher, and pass --ranks N.")
    gpus = parsed.gpus and ",".join(parsed.gpus).split(",")
    grid = make_grid(given_lists(parsed), parsed.ranks)
    settings = grid[0].settings
    if not settings.general.verbose:
        console.quiet_libraries()

    stop = StopRequest(settings.saving.max_minutes, settings.saving.override_checkpoints, may_exit=True)
    with stop.listening():
        # torch is imported only now, so that --help and a mistyped option are answered at once.
        from zerotune.sweep.run import Resources, sweep

        sweep(grid, sweep_folder_of(grid), Resources(parsed.ranks, parsed.parallel, gpus), stop, parsed.dry_run)
