"""Messages to the user. They go through the logger named "zerotune", which by default prints them."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TextIO

from tqdm import tqdm

from zerotune.redaction import without_secrets

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)
# These are the control characters but tab and newline, the marks that reorder text, and lone surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SCIENTIFIC_FROM = 1e7
_MIB = 2**20
_GIB = 2**30


def printable(text: str) -> str:
    """Spell out control characters, so that text from a data file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def is_first_rank() -> bool:
    """Whether this is rank 0, as the launcher's environment says. It works before the ranks have met."""
    return os.environ.get("RANK", "0") == "0"


class _Terminal(logging.Handler):
    """Writes past a progress bar, to whatever the standard streams are at the moment. It lets a failed write raise."""

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno == logging.WARNING:
            text = f"note: {text}"
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        tqdm.write(text, file=stream)
        stream.flush()


_logger = logging.getLogger("zerotune")
if not _logger.handlers:  # A program may have configured this logger before it imported zerotune.
    _logger.addHandler(_Terminal())
    _logger.propagate = False
_logger.setLevel(_logger.level or logging.INFO)


def _log(level: int, text: str) -> None:
    # `Logger.log` would obey `logging.disable`, with which `quiet_libraries` silences the other libraries.
    if level >= _logger.getEffectiveLevel():
        record = _logger.makeRecord(_logger.name, level, fn="", lno=0, msg=printable(text), args=(), exc_info=None)
        _logger.handle(record)


def say(text: str) -> None:
    """Log a line about the run's progress or results, from the first rank only."""
    if is_first_rank():
        _log(logging.INFO, text)


def notice(text: str) -> None:
    """Log a warning that something was dropped, truncated, overridden or slowed down, from the first rank only."""
    text = without_secrets(text)
    collected = _collected.get()
    if collected is not None:
        collected.append(text)
    elif is_first_rank():
        _log(logging.WARNING, text)


@contextlib.contextmanager
def collecting_notices() -> Iterator[list[str]]:
    """The notices of this block go into a list, and are not printed."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


class _TolerantStream:
    def __init__(self, stream: TextIO, on_closed_pipe: Callable[[], None]) -> None:
        self._stream = stream
        self._on_closed_pipe = on_closed_pipe

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def _attempt(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                self._on_closed_pipe()

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)


@contextlib.contextmanager
def tolerating_failed_output(on_closed_pipe: Callable[[], None] = lambda: None) -> Iterator[None]:
    """In this block, printing to a closed pipe, a lost terminal or a full disk loses the text and raises nothing."""
    # The two streams are read, replaced and restored as a pair, because another thread may enter this block too.
    streams = sys.stdout, sys.stderr
    tolerant_streams = [_TolerantStream(stream, on_closed_pipe) for stream in streams]
    sys.stdout, sys.stderr = tolerant_streams
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams
        for stream in streams:
            try:
                stream.flush()
            except OSError:  # Python flushes again as it exits, and a failure there would change the exit status.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def complain(text: str) -> None:
    """Print why the process is about to end, from whichever rank this is."""
    with tolerating_failed_output():
        _log(logging.ERROR, text)


def progress(description: str, total: int | None, unit: str) -> tqdm:
    """A transient bar for a long pass, shown only on a terminal."""
    disable = None if is_first_rank() else True  # With None, tqdm shows the bar only on a terminal.
    return tqdm(desc=description, total=total, unit=unit, leave=False, disable=disable)


def metric(value: float) -> str:
    """With four decimals, unless it is as large as a diverged run's perplexity."""
    if abs(value) < _SCIENTIFIC_FROM:
        return f"{value:z.4f}"  # The z prints a value that rounds to -0.0000 without its sign.
    return f"{value:.3g}"


def size(count: float) -> str:
    """A number of bytes in MiB or GiB."""
    if count >= _GIB:
        return f"{count / _GIB:.2f} GiB"
    return f"{count / _MIB:.1f} MiB"


def counted(count: int, noun: str) -> str:
    """As in "1 step" and "2,000 steps"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some(first: Sequence[object], count: int) -> str:
    """The first few of `count` things."""
    names = list(map(str, first))
    if count > len(first):
        names.append("...")
    return ", ".join(names)


def pairs(values: Mapping[str, str]) -> str:
    """Names with their values, on one line."""
    return "; ".join(f"{name}: {value}" for name, value in values.items())


def table(rows: list[list[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [row[0].ljust(widths[0])]
        for cell, width in zip(row[1:], widths[1:], strict=True):
            cells.append(cell.rjust(width))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def quiet_libraries() -> None:
    """Silence the other libraries. Call it before they are imported, because most read these settings only once."""
    quiet = {
        "TRANSFORMERS_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "KINETO_LOG_LEVEL": "6",
        "WANDB_SILENT": "true",
    }
    if not (sys.stderr.isatty() and is_first_rank()):  # A download's progress bar does not belong in a log.
        quiet |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    for name, value in quiet.items():
        os.environ.setdefault(name, value)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
