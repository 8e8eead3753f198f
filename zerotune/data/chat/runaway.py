"""Stop a chat template that does not come to an end. Jinja's sandbox limits a single range, but not nested loops."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from zerotune.errors import UserError

_MOST_LINES = 1_000_000


class _Runaway(BaseException):
    """Not an Exception, so that it is not taken for a conversation that the template refuses."""


@contextlib.contextmanager
def limited_work() -> Iterator[None]:
    """Count the lines of template code that run in this block. That is slow, so it is only for short probes."""
    lines = 0

    def count(*_: object) -> Any:
        nonlocal lines
        lines += 1
        if lines > _MOST_LINES:
            raise _Runaway
        return count  # A trace function returns the one that is to see the frame's next line.

    def on_call(frame: FrameType, *_: object) -> Any:
        if frame.f_code.co_filename == "<template>":  # Jinja compiles a template from a string under this name.
            return count
        return None

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    except _Runaway:
        raise UserError(
            f"the chat template takes over {_MOST_LINES:,} steps to render one exchange. Give another with "
            "--chat_template FILE."
        ) from None
    finally:
        sys.settrace(earlier)
