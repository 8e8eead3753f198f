"""The ways in which a run ends early, each with its exit status."""

from zerotune.redaction import without_secrets

_LONGEST_LINE = 2000


def _shortened(line: str) -> str:
    if len(line) <= _LONGEST_LINE:
        return line
    half = _LONGEST_LINE // 2
    return f"{line[:half]} ... {line[-half:]}"


class ZerotuneError(Exception):
    """Ends a command with one message and no traceback."""

    status = 1
    on_all_ranks = False
    """Set where every rank is known to raise this same error, so that only one prints it."""
    abandons_threads = False
    """Set where a library's threads are still at work, and Python would wait for them as it exits."""

    def __str__(self) -> str:
        """A message may quote the user's input, which can be huge or hold a password."""
        lines = super().__str__().split("\n")
        # Secrets are hidden first, because shortening could leave a part of one that is no longer recognised.
        return "\n".join(_shortened(without_secrets(line)) for line in lines)

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback, and would obey an escape sequence in them."""
        return [f"{type(self).__name__}: {self}".replace("\x1b", r"\x1b")]


class UserError(ZerotuneError):
    """A mistake in the options or the data. The message names the cause and the fix."""

    status = 2


class WriteFailed(ZerotuneError):
    """The system refused a write."""


class Stopped(ZerotuneError):
    """The run was asked to stop, and the same command resumes it."""

    status = 75  # EX_TEMPFAIL in sysexits.h


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    for line in str(error).splitlines():
        if line.strip():
            return line.strip()
    return type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch, safetensors and the system each report a failed allocation in their own words."""
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
    if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
