"""The command line and the YAML file -> the values that the user gave, not yet checked."""

import argparse
import difflib
import typing
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from pydantic.fields import FieldInfo

from zerotune.errors import UserError
from zerotune.options.schema import SECTIONS, Options

_ALIASES = {"learning_rate": ["--lr"]}
_LAUNCHER_FLAGS = {"--num_gpus", "--num_accelerators", "--nproc_per_node", "--nproc-per-node", "--num_processes"}


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def default_text(field: FieldInfo) -> str:
    if field.default is None or field.default is False or field.default == ():
        return ""
    return " ".join(map(str, field.default)) if isinstance(field.default, tuple) else str(field.default)


def choices(field: FieldInfo) -> tuple[str, ...]:
    kinds = (field.annotation, *typing.get_args(field.annotation))
    return next((typing.get_args(kind) for kind in kinds if typing.get_origin(kind) is typing.Literal), ())


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, usage: str = "[flags]") -> None:
        super().__init__(
            prog=f"zerotune {command}", description=description, allow_abbrev=False, usage=f"%(prog)s {usage}"
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def add_options(self) -> "Parser":
        """Add the training flags. Their values stay text here: the schema converts them, as it does the YAML's."""
        self.add_argument("--config", metavar="FILE.yaml", help="Options, with the flags' names as keys. A flag wins.")
        self.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
        self.add_argument("--deepspeed", nargs="?", help=argparse.SUPPRESS)  # bare in DeepSpeed, a file in Trainer
        for section in SECTIONS:
            group = self.add_argument_group(section.__name__)
            for name, field in section.model_fields.items():
                shape: dict[str, Any] = {"metavar": "|".join(choices(field)) or "X"}
                if field.annotation is bool:
                    shape = {"nargs": "?", "const": True, "metavar": "true|false"}
                elif typing.get_origin(field.annotation) is tuple:
                    shape |= {"nargs": "+", "action": "extend"}
                help = f"{field.description} (default: {text})" if (text := default_text(field)) else field.description
                group.add_argument(f"--{name}", *_ALIASES.get(name, []), default=argparse.SUPPRESS, help=help, **shape)
        return self

    def _hint(self, flag: str) -> str:
        if flag not in _LAUNCHER_FLAGS:
            return suggestion(flag, self._option_string_actions)
        if "--ranks" in self._option_string_actions:
            return " Did you mean --ranks?"
        return " It is a launcher's flag, which goes before the script's name."

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(words)
        if unknown:
            flags = [word.partition("=")[0] for word in unknown if word.startswith("--")] or unknown
            problems = (f"unknown flag {flag}.{self._hint(flag)}" for flag in flags)
            raise UserError("\n".join(problems) + f" See {self.prog} --help.")
        return parsed


def given_values(parsed: argparse.Namespace) -> dict[str, Any]:
    flags = {name: value for name, value in vars(parsed).items() if name in Options.model_fields}
    if parsed.deepspeed:
        flags.setdefault("deepspeed_config", parsed.deepspeed)
    return (read_yaml(parsed.config) if parsed.config else {}) | flags


def read_yaml(file: str) -> dict[str, Any]:
    try:
        content = Path(file).expanduser().read_bytes()
        # BaseLoader leaves every scalar as text, like a flag: `model_revision: 007` and `kernels: off` survive.
        values = yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise UserError(f"--config: cannot read {file}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"--config: {file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"--config: {file} must hold lines of 'name: value'.")
    document = yaml.compose(content, yaml.BaseLoader)
    keys = [key.value for key, _ in document.value] if document and values else []
    problems = [f"{file}: the key {key} stands twice. Keep one." for key in values if keys.count(key) > 1]
    unknown = (key for key in values if key not in Options.model_fields)
    problems += [f"{file}: unknown key {key}.{suggestion(key, Options.model_fields)}" for key in unknown]
    if problems:
        raise UserError("\n".join(problems))
    return {key: value for key, value in values.items() if value not in ("", "null", "~")}
