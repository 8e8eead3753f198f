"""Run a test's body as a user's program."""

import os

from tests.support.ranks import Launch


def _without_a_launcher(function, args):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    function(*args)


def program(function, *args, timeout=180):
    """Returns what it printed."""
    result = Launch(_without_a_launcher, function, args, ranks=1).finish(timeout)
    assert result.statuses == [0], result.output
    return result.output


def without(flags, *names):
    return {name: value for name, value in flags.items() if name not in names}
