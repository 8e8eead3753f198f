"""Write an agent's conversation so that the standard output holds only its answers."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from zerotune import console


class TerminalDisplay:
    """Only its end shows whether a turn is an answer, so turns are streamed only to a terminal."""

    def __init__(self, answers: TextIO) -> None:
        self.answers = answers
        self.held_back = ""

    def write(self, text: str) -> None:
        """A piece of the model's turn."""
        if self.answers.isatty():
            print(console.printable(text), end="", file=self.answers, flush=True)
        else:
            self.held_back += text

    def end_turn(self, is_answer: bool) -> None:
        """A turn is an answer unless it has calls."""
        stream = self.answers if is_answer or self.answers.isatty() else sys.stderr
        print(console.printable(self.held_back), file=stream, flush=True)
        self.held_back = ""

    def aside(self, source: str, text: str) -> None:
        """A text that the model is given, and that the person has not typed."""
        print(console.printable(f"[{source}] {text}"), file=sys.stderr, flush=True)


@contextlib.contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """The standard output. Anything else that is written to it, by a tool's subprocess too, goes to standard error."""
    stdout = sys.stdout
    if stdout.isatty():  # Nothing reads the answers there, and line editing needs the terminal.
        yield stdout
        return
    stdout.flush()
    with open(os.dup(stdout.fileno()), "w", encoding=stdout.encoding, errors=stdout.errors) as answers:
        os.dup2(sys.stderr.fileno(), stdout.fileno())
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield answers
        finally:
            stdout.flush()
            os.dup2(answers.fileno(), stdout.fileno())
