"""`zerotune chat`: talk to a model, an adapter or a run's result in the terminal."""

import argparse
import contextlib
import io
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from zerotune import console, ownership, toolbox
from zerotune.checkpoint import folder, trust
from zerotune.checkpoint.results import exported_result, named_checkpoint
from zerotune.commands.chat_display import TerminalDisplay, reserved_stdout
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.objectives.grpo_options import GRPOOptions
from zerotune.settings import Settings
from zerotune.settings.flags import Parser, with_words_split

if TYPE_CHECKING:
    from zerotune.inference.agent_session import AgentSetup
    from zerotune.inference.session import ChatModel

_OF_THE_RUN = ("chat_template_kwargs", "stop_tokens", "ignore_tensors")
_OF_THE_COMMAND = ("chat_template", "trust_remote_code")
_IMAGE = "/image"
_COMMANDS = (
    f"{_IMAGE} PATH adds an image to the next message, /clear starts a new conversation, and /exit or Ctrl-D ends."
)
_START = "/start"
_ABOUT_START = f"{_START} begins one with the prompt that --row and the environment give."
_CALL_ROUNDS = 10
_OF_TOOLS = ("row", "max_tool_calling_iterations", "tool_timeout")


def _row(text: str) -> Json:
    with contextlib.suppress(ValueError):
        row = json.loads(text)
        if isinstance(row, dict):
            return row
    raise argparse.ArgumentTypeError("""it should be a JSON object, such as '{"target": 3}'""")


def _parser() -> Parser:
    about = f"Talk to a model with its own chat template and stop tokens. Each line is a message. {_COMMANDS}"
    parser = Parser("chat", about, "MODEL_OR_RUN [flags]")
    add = parser.add_argument
    add("target", type=os.path.expanduser, metavar="MODEL_OR_RUN", help="A run, a checkpoint, a model or an adapter.")
    add("--system", metavar="TEXT", help="A system message.")
    add("--image", nargs="+", action="extend", default=[], metavar="PATH", help="Images for the first message.")
    add("--max_new_tokens", type=int, default=1024, metavar="N", help="The most tokens per answer. (default: 1024)")
    add("--temperature", type=float, metavar="T", help="0 is greedy. Default: the model's generation config.")
    add("--chat_template", type=os.path.expanduser, metavar="X", help="As for training. Default: the model's own.")
    add("--chat_template_kwargs", metavar="JSON", help="As for training. Default: the run's.")
    add("--stop_tokens", nargs="+", metavar="TOKEN", help="As for training. Default: the model's and the template's.")
    add("--ignore_tensors", metavar="REGEX", help="As for training. Default: the run's.")
    add("--trust_remote_code", action="store_true", default=None, help="Run the Python code that comes with the model.")
    add("--tools", nargs="+", action="extend", default=[], metavar="FILE.py:FUNCTION", help="Functions to call.")
    add("--environment", metavar="FILE.py:CLASS", help="It is reset for each conversation, and its methods are tools.")
    add("--row", type=_row, metavar="JSON", help=f"The columns for the environment's reset. {_ABOUT_START}")
    add(
        "--max_tool_calling_iterations",
        type=int,
        metavar="N",
        help=f"The most rounds of calls for one message. Default: the run's, or {_CALL_ROUNDS}.",
    )
    add("--tool_timeout", type=float, metavar="SECONDS", help="As for training. Default: the run's.")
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


def _check_tool_flags(parser: Parser, parsed: argparse.Namespace) -> None:
    for name in _OF_TOOLS:
        if getattr(parsed, name) is not None and not (parsed.tools or parsed.environment):
            parser.error(f"--{name} needs --tools or --environment")
    Settings.of({name: getattr(parsed, name) for name in _OF_TOOLS if name != "row"})


def _has_tools_in_its_data(target: Path) -> bool:
    run = folder.read_run(target) or (target.is_dir() and folder.read_run(target.parent))
    return bool(run and any(source.get("tools") for source in run["data"]["sources"]))


def _mention_missing_tools(parsed: argparse.Namespace, recorded: Json) -> None:
    """A run may come from anyone, so the code that its record names is only suggested, and never loaded."""
    values = Settings.of(recorded).as_json()
    flags = []
    if values["tools"] and not parsed.tools:
        flags += ["--tools", *values["tools"]]
    if values["environment"] and not parsed.environment:
        flags += ["--environment", values["environment"]]
    if flags:
        console.notice(
            "the run was trained with code that runs only if this command names it, so the prompt is not the trained "
            f"one. If you trust that code, pass {shlex.join(flags)}"
        )
    elif recorded and not (parsed.tools or parsed.environment) and _has_tools_in_its_data(Path(parsed.target)):
        console.notice(
            "the run was trained with tools, and none is offered here. Name them with --tools FILE.py:FUNCTION or "
            "--environment FILE.py:CLASS"
        )


def _agent_setup(parsed: argparse.Namespace, recorded: Json) -> "AgentSetup":
    """Load the code that the command names."""
    from zerotune.inference.agent_session import AgentSetup

    loaded = toolbox.load(toolbox.AgentCode(tuple(parsed.tools), parsed.environment))
    row = parsed.row or {}
    try:
        loaded.environment_of(row)
    except KeyError as error:
        raise UserError(f"--row: {error.args[0]}.") from None
    limits: Json = {"max_tool_calling_iterations": _CALL_ROUNDS, "tool_timeout": GRPOOptions().tool_timeout}
    for source in (Settings.of(recorded).as_json(), vars(parsed)):
        limits |= {name: source[name] for name in limits if source[name] is not None}
    return AgentSetup(loaded, row, limits["max_tool_calling_iterations"], limits["tool_timeout"])


def _attach(model: "ChatModel", path: str) -> None:
    """A person can try again, and must not lose the conversation. A script would take a blind answer for a real one."""
    try:
        model.attach(path)
    except UserError as error:
        if not sys.stdin.isatty():
            raise
        console.notice(str(error).rstrip("."))


def _messages(model: "ChatModel", has_start: bool = False) -> Iterator[str]:
    """The lines that the user types, or pipes in. Those that name an image attach it instead."""
    commands = ("/clear", _START) if has_start else ("/clear",)
    about = f"{_COMMANDS} {_ABOUT_START}" if has_start else _COMMANDS
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and a history.
        console.say(f"Type a message. {about}")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    prompt = "> " if sys.stdin.isatty() else ""
    try:
        while True:
            line = input(prompt)
            typed = line.strip()
            if typed in ("/exit", "/quit"):
                return
            if typed == "/clear":
                model.images.take()
            if typed == _IMAGE:
                console.notice(f"name the file: {_IMAGE} PATH")
            elif re.match(rf"{_IMAGE}\s", typed):
                _attach(model, typed.removeprefix(_IMAGE).strip())
            elif typed not in commands and re.fullmatch(r"/\w+", typed):
                console.notice(f"{typed} is not a command, and was not sent. {about}")
            elif typed:
                yield line
    except EOFError:
        return
    except UnicodeDecodeError as error:
        raise UserError(f"the input is not UTF-8 text: {error}") from None


def _talk(model: "ChatModel", system: str | None) -> None:
    from zerotune.inference.session import ChatSession

    session = ChatSession(model, system)
    for message in _messages(model):
        if message.strip() == "/clear":
            session.clear()
        else:
            session.answer(message, lambda text: print(console.printable(text), end="", flush=True))


def _talk_with_tools(model: "ChatModel", system: str | None, setup: "AgentSetup", answers: TextIO) -> None:
    from zerotune.inference.agent_session import AgentSession

    session = AgentSession(model, setup, system, TerminalDisplay(answers))
    for message in _messages(model, has_start=True):
        if message.strip() == "/clear":
            session.clear()
        elif message.strip() == _START:
            session.answer(None)
        else:
            session.answer(message)


def _refuse_a_score_head(target: str, settings: Settings) -> None:
    from zerotune.model.loading.classifier import stored_classes
    from zerotune.model.lora.stored_adapter import with_base_model

    outputs = stored_classes(with_base_model(settings.model_spec))
    if len(outputs) == 1:
        raise UserError(f"{target} is a reward model, which scores answers and cannot write them.")
    if outputs:
        raise UserError(
            f"{target} is a classifier, which labels texts and cannot write answers. Run it with transformers' "
            "text-classification pipeline, or measure it with `zerotune evaluate`."
        )


def main(words: Sequence[str]) -> None:
    """Load the model, and answer each line of the standard input."""
    parser = _parser()
    parsed = parser.read(words)
    if parsed.max_new_tokens < 1 or not 0 <= (parsed.temperature or 0) < 100:
        parser.error("--max_new_tokens must be 1 or more, and --temperature from 0 to 100")
    _check_tool_flags(parser, parsed)
    given = {}
    for option in (*_OF_THE_RUN, *_OF_THE_COMMAND):
        if getattr(parsed, option) is not None:
            given[option] = getattr(parsed, option)
    given = with_words_split(given)
    Settings.of(given)  # A bad value is refused before any slow import.
    console.quiet_libraries()
    from zerotune.inference.session import ChatModel

    is_trusted = bool(parsed.trust_remote_code)
    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(sys.stderr):  # The standard output holds only the answers.
            name, recorded = stack.enter_context(_model_of(parsed.target, is_trusted))
        trust.check_model_code(Path(name), recorded, is_trusted)
        settings = Settings.of({key: recorded.get(key) for key in _OF_THE_RUN} | given | {"model_name": name})
        _refuse_a_score_head(parsed.target, settings)
        _mention_missing_tools(parsed, recorded)
        setup = None
        if parsed.tools or parsed.environment:
            answers = stack.enter_context(reserved_stdout())
            setup = _agent_setup(parsed, recorded)
        model = ChatModel(settings.model_spec, settings.data, parsed.max_new_tokens, parsed.temperature)
        stack.callback(model.close)
        for path in parsed.image:
            model.attach(path)
        if setup:
            _talk_with_tools(model, parsed.system, setup, answers)
        else:
            _talk(model, parsed.system)
