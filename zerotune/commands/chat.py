"""`zerotune chat`: talk to a model, an adapter or a run's result in the terminal."""

import contextlib
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from zerotune import console, ownership
from zerotune.checkpoint import folder, trust
from zerotune.checkpoint.results import exported_result, named_checkpoint
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.settings import Settings
from zerotune.settings.flags import Parser, with_words_split

_OF_THE_RUN = ("chat_template_kwargs", "stop_tokens", "ignore_tensors")
_OF_THE_COMMAND = ("chat_template", "trust_remote_code")
_COMMANDS = "/clear starts a new conversation, and /exit or Ctrl-D ends."


def _parser() -> Parser:
    about = f"Talk to a model with its own chat template and stop tokens. Each line is a message. {_COMMANDS}"
    parser = Parser("chat", about, "MODEL_OR_RUN [flags]")
    add = parser.add_argument
    add("target", type=os.path.expanduser, metavar="MODEL_OR_RUN", help="A run, a checkpoint, a model or an adapter.")
    add("--system", metavar="TEXT", help="A system message.")
    add("--max_new_tokens", type=int, default=1024, metavar="N", help="The most tokens per answer. (default: 1024)")
    add("--temperature", type=float, metavar="T", help="0 is greedy. Default: the model's generation config.")
    add("--chat_template", type=os.path.expanduser, metavar="X", help="As for training. Default: the model's own.")
    add("--chat_template_kwargs", metavar="JSON", help="As for training. Default: the run's.")
    add("--stop_tokens", nargs="+", metavar="TOKEN", help="As for training. Default: the model's and the template's.")
    add("--ignore_tensors", metavar="REGEX", help="As for training. Default: the run's.")
    add("--trust_remote_code", action="store_true", default=None, help="Run the Python code that comes with the model.")
    return parser


@contextlib.contextmanager
def _model_of(target: str, trust_remote_code: bool) -> Iterator[tuple[str, Json]]:
    """The name of a model to load, and the options of the run that made it. A checkpoint is exported for a while."""
    path = Path(target)
    checkpoint = named_checkpoint(path)
    if checkpoint is None:
        is_export = path.name in ownership.EXPORTS
        run = folder.read_run(path.parent if is_export else path)
        if run is None:
            yield target, {}
        elif is_export:
            yield target, run["options"]
        elif (path / ownership.FINAL).is_dir():
            result = exported_result(path)
            console.say(f"Model: {target} stands for {result}")
            yield str(result), run["options"]
        else:
            raise UserError(f"{path} has no checkpoint yet.")
        return
    from zerotune.checkpoint.export import ExportOptions, export, is_export_of

    for name in ownership.EXPORTS:
        if is_export_of(path / name, checkpoint):
            yield str(path / name), checkpoint.state()["options"]
            return
    if fault := checkpoint.fault():
        raise UserError(f"{checkpoint.path} is damaged: {fault}. Name another checkpoint.")
    with tempfile.TemporaryDirectory() as temporary:
        console.say(f"Loading {checkpoint.path}")
        export(checkpoint, Path(temporary) / "model", ExportOptions(trust_remote_code=trust_remote_code))
        yield f"{temporary}/model", checkpoint.state()["options"]


def _messages() -> Iterator[str]:
    """The lines that the user types, or pipes in."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and a history.
        console.say(f"Type a message. {_COMMANDS}")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    prompt = "> " if sys.stdin.isatty() else ""
    try:
        while True:
            line = input(prompt)
            typed = line.strip()
            if typed in ("/exit", "/quit"):
                return
            if typed != "/clear" and re.fullmatch(r"/\w+", typed):
                console.notice(f"{typed} is not a command, and was not sent. {_COMMANDS}")
            elif typed:
                yield line
    except EOFError:
        return
    except UnicodeDecodeError as error:
        raise UserError(f"the input is not UTF-8 text: {error}") from None


def main(words: Sequence[str]) -> None:
    """Load the model, and answer each line of the standard input."""
    parser = _parser()
    parsed = parser.read(words)
    if parsed.max_new_tokens < 1 or not 0 <= (parsed.temperature or 0) < 100:
        parser.error("--max_new_tokens must be 1 or more, and --temperature from 0 to 100")
    given = {}
    for option in (*_OF_THE_RUN, *_OF_THE_COMMAND):
        if getattr(parsed, option) is not None:
            given[option] = getattr(parsed, option)
    given = with_words_split(given)
    Settings.of(given)  # A bad value is refused before any slow import.
    console.quiet_libraries()
    from zerotune.inference.session import ChatSession

    is_trusted = bool(parsed.trust_remote_code)
    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(sys.stderr):  # The standard output holds only the answers.
            name, recorded = stack.enter_context(_model_of(parsed.target, is_trusted))
        trust.check_model_code(Path(name), recorded, is_trusted)
        if recorded and Settings.of(recorded).model_spec.has_score_head:
            raise UserError(f"{parsed.target} is a reward model, which scores answers and cannot write them.")
        settings = Settings.of({key: recorded.get(key) for key in _OF_THE_RUN} | given | {"model_name": name})
        session = ChatSession(
            settings.model_spec, settings.data, parsed.system, parsed.max_new_tokens, parsed.temperature
        )
        for message in _messages():
            if message.strip() == "/clear":
                session.clear()
            else:
                session.answer(message, lambda text: print(console.printable(text), end="", flush=True))
                print(flush=True)
