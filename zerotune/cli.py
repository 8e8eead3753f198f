"""The command line: choose the command, and turn an error into one message and an exit status."""

import contextlib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import NoReturn

from zerotune import console
from zerotune.errors import Stopped, UserError, ZerotuneError, first_line, is_out_of_memory
from zerotune.version import VERSION

COMMANDS = {
    "train": "Fine-tune a model. The default; with no flags, the demo.",
    "preview": "Show the tokens and the loss mask that the data gives.",
    "plan": "Estimate memory, time and checkpoint size before a run.",
    "tune": "Find the fastest settings by short benchmark runs.",
    "sweep": "Train once for each combination of values, and rank the runs.",
    "evaluate": "Compute eval metrics for a run's checkpoints, or for models.",
    "chat": "Talk to a model, an adapter or a run's result.",
    "export": "Turn a checkpoint into a Hugging Face folder.",
    "report": "Draw one or more runs as a web page.",
}
# A rank that does not print an error waits this many seconds for the one that does.
_WAIT_FOR_FIRST_RANK = 5.0
_WAIT_AFTER_SHARED_ERROR = 0.5
# A shell reports a process that a signal has ended as 128 plus the signal's number.
_SIGINT_STATUS = 130
_SIGPIPE_STATUS = 141


def run(words: Sequence[str]) -> None:
    """Run the command that the words name."""
    # DeepSpeed's launcher puts --local_rank in front of everything else.
    words = [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]
    if words[:1] == ["--version"]:
        print(f"zerotune {VERSION}")
        return
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        from zerotune.objectives import shorthands

        if words[0] not in shorthands():
            raise UserError(f"{words[0]} is not a command. The commands are {', '.join(COMMANDS)}.")
        words[:1] = shorthands()[words[0]]  # `zerotune sft` stands for `trl sft`.
    if words[:1] in (["-h"], ["--help"]):
        lines = [f"  zerotune {name:<9} {summary}" for name, summary in COMMANDS.items()]
        lines.append("  zerotune OBJECTIVE Short for train --objective, as in `zerotune dpo`. orpo and simpo work too.")
        print("Commands, each with its own --help:", *lines, "", sep="\n")
    command = "train"
    if words and words[0] in COMMANDS:
        command = words.pop(0)
    importlib.import_module(f"zerotune.commands.{command}").main(words)


def _has_joined_others() -> bool:
    # Importing torch only to ask would take seconds, and a process that has not imported it has joined nobody.
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_initialized() and distributed.get_world_size() > 1


def _exit(status: int, at_once: bool = False) -> NoReturn:
    if at_once or _has_joined_others():
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # Tearing down a process group would wait for ranks that may be gone.
    sys.exit(status)


def _leave(error: ZerotuneError) -> NoReturn:
    """A launcher ends every rank as soon as one exits, so the rank that prints must be the first to go."""
    if error.on_all_ranks:
        speaks = console.is_first_rank()
    else:  # The ranks of a node find the same mistake in the options and files, but a failure may be one rank's.
        speaks = os.environ.get("LOCAL_RANK", "0") == "0" or error.status == ZerotuneError.status
    if speaks:
        text = str(error) if isinstance(error, Stopped) else f"error: {error}"
        console.complain(text)
    elif error.on_all_ranks:
        time.sleep(_WAIT_AFTER_SHARED_ERROR)
    else:
        time.sleep(_WAIT_FOR_FIRST_RANK)
    _exit(error.status, error.abandons_threads)


@contextlib.contextmanager
def exiting_on_errors() -> Iterator[None]:
    """If the block fails, print why, and exit the process with the error's status."""
    try:
        yield
    except ZerotuneError as error:
        _leave(error)
    except BrokenPipeError:  # This happens in `zerotune preview | head`.
        # Python flushes stdout again as it exits, which would fail on the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_SIGPIPE_STATUS)
    except KeyboardInterrupt:
        _exit(_SIGINT_STATUS)
    except Exception as error:
        if is_out_of_memory(error):
            _leave(ZerotuneError(f"out of memory ({first_line(error)}). Free some, or use a machine with more."))
        traceback.print_exc()
        _exit(1)


def main(words: Sequence[str] | None = None) -> None:
    """The entry point of the `zerotune` command. It exits the process if the command fails."""
    if words is None:
        words = sys.argv[1:]
    with exiting_on_errors():
        run(words)
