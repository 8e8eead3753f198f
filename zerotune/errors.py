"""The ways in which a run ends early, each with its exit status."""


class ZerotuneError(Exception):
    """Ends a command with one message and no traceback."""

    status = 1
    on_all_ranks = False
    """Set where every rank is known to raise this same error, so that only one prints it."""


class UserError(ZerotuneError):
    """A mistake in the options or the data. The message names the cause and the fix."""

    status = 2


class Stopped(ZerotuneError):
    """The run was asked to stop, and the same command goes on from where it was."""

    status = 75  # EX_TEMPFAIL in sysexits.h


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
