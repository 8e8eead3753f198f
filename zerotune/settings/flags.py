"""Read the values that the user gave on the command line and in the YAML file. They are validated later."""

import argparse
import contextlib
import difflib
import math
import re
import typing
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import yaml

from zerotune import disk
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.options.fields import choices, default_text
from zerotune.settings.recipes.counterparts import COUNTERPARTS
from zerotune.settings.recipes.reading import NULLS
from zerotune.settings.recipes.table import KEYS
from zerotune.settings.schema import all_fields, all_sections

_ALIASES = {"learning_rate": ["--lr"]}
_LAUNCHER_FLAGS = {"--num_gpus", "--num_accelerators", "--nproc_per_node", "--nproc-per-node", "--num_processes"}
_MAY_BE_BARE = ("gradient_checkpointing", "push_to_hub", "shard_frozen_weights")
_MAX_YAML_BYTES = 1 << 18
_TEMPLATE_KWARGS = "chat_template_kwargs"
# A token may hold a comma, so only one that stands between two bracketed tokens separates them.
_BETWEEN_TOKENS = r"(?<=[>\]])(?:\s*,\s*| +)(?=[<\[])"
_SEPARATORS = {"special_tokens": _BETWEEN_TOKENS, "stop_tokens": _BETWEEN_TOKENS, "lora_targets": r"\s*,\s*| +"}


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence that names the closest known word, or nothing if none is close."""
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _known_keys() -> list[str]:
    return [*all_fields(), *KEYS]


def hint(key: str) -> str:
    """A sentence about an unknown key: its counterpart if it is another trainer's, or else the closest known key."""
    if key in COUNTERPARTS:
        return " The counterpart of this key of {}'s is {}.".format(*COUNTERPARTS[key])
    return suggestion(key, _known_keys())


def _in_our_spelling(word: str) -> str:
    """transformers' parser also takes dashes for underscores, and --no_NAME for false."""
    flag, equals, value = word.partition("=")
    name = flag.removeprefix("--").replace("-", "_")
    if not flag.startswith("--"):
        return word
    if name in _known_keys():
        return f"--{name}{equals}{value}"
    return f"--{name[3:]}=false" if name.startswith("no_") and name[3:] in _known_keys() and not equals else word


class _RecipeValue(argparse.Action):
    """A recipe's flag is a switch if no word follows it, and a list if several do."""

    def __call__(self, parser: object, namespace: argparse.Namespace, words: Any, flag: object = None) -> None:
        vars(namespace)[self.dest] = "true" if not words else words[0] if len(words) == 1 else words


class Parser(argparse.ArgumentParser):
    """The parser of one command. It reports a mistake by raising a UserError."""

    def __init__(self, command: str, description: str, usage: str = "[flags]") -> None:
        super().__init__(
            prog=f"zerotune {command}", description=description, allow_abbrev=False, usage=f"%(prog)s {usage}"
        )

    def error(self, message: str) -> NoReturn:
        """Raise, where argparse would print its usage and exit."""
        raise UserError(f"{message}. See {self.prog} --help.")

    def add_options(self) -> "Parser":
        """Add the training flags. Their values stay text here: the schema converts them, as it does the YAML's."""
        self.add_argument(
            "--config", metavar="FILE.yaml", help="A file of options, with the flags' names as keys. Flags override it."
        )
        self.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
        self.add_argument("--deepspeed", nargs="?", help=argparse.SUPPRESS)  # DeepSpeed passes it bare, Trainer a file.
        for section in all_sections():
            group = self.add_argument_group(section.__name__)
            for name, field in section.model_fields.items():
                shape: Json = {"metavar": "|".join(choices(field)) or "X"}
                if field.annotation is bool:
                    shape = {"nargs": "?", "const": True, "metavar": "true|false"}
                elif name in _MAY_BE_BARE:
                    shape |= {"nargs": "?", "const": "true"}
                elif typing.get_origin(field.annotation) is tuple:
                    shape |= {"nargs": "+", "action": "extend"}
                help = f"{field.description} (default: {text})" if (text := default_text(field)) else field.description
                group.add_argument(f"--{name}", *_ALIASES.get(name, []), default=argparse.SUPPRESS, help=help, **shape)
        for key in KEYS:
            if f"--{key}" not in self._option_string_actions:
                self.add_argument(
                    f"--{key}", nargs="*", action=_RecipeValue, default=argparse.SUPPRESS, help=argparse.SUPPRESS
                )
        return self

    def _hint(self, flag: str) -> str:
        if flag.removeprefix("--") in COUNTERPARTS and "--config" in self._option_string_actions:
            return hint(flag.removeprefix("--"))
        if flag not in _LAUNCHER_FLAGS:
            return suggestion(flag, self._option_string_actions)
        if "--ranks" in self._option_string_actions:
            return " Did you mean --ranks?"
        return " It is a launcher's flag, which goes before the script's name."

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Parse the words. The error for an unknown flag suggests a known one."""
        takes_options = "--config" in self._option_string_actions
        parsed, unknown = self.parse_known_args(list(map(_in_our_spelling, words)) if takes_options else words)
        if unknown:
            flags = [word.partition("=")[0] for word in unknown if word.startswith("--")] or unknown
            problems = (f"unknown flag {flag}.{self._hint(flag)}" for flag in flags)
            raise UserError("\n".join(problems) + f" See {self.prog} --help.")
        return parsed


def given_values(parsed: argparse.Namespace) -> Json:
    """The options from the `--config` file, overridden by those from flags."""
    known = set(_known_keys()) - {"deepspeed", "local_rank"}
    flags = {name: value for name, value in vars(parsed).items() if name in known}
    if parsed.deepspeed:
        flags.setdefault("deepspeed_config", parsed.deepspeed)
    return with_file(parsed.config, flags)


def with_file(file: str | None, overrides: Json) -> Json:
    """The options of a YAML file, and after them those that override it."""
    kept = {key: value for key, value in (read_yaml(file) if file else {}).items() if key not in overrides}
    return with_words_split(kept | overrides)


def split_words(name: str, value: str | Sequence[str]) -> list[str]:
    """The items of a list option, each of which may itself be a list with commas."""
    words = [value] if isinstance(value, str) else value
    return [part for word in words for part in re.split(_SEPARATORS[name], str(word))]


def with_words_split(values: Json) -> Json:
    """Lists as other trainers' recipes write them, such as `<a>,<b>` and `q_proj,v_proj`."""
    lists = (name for name in _SEPARATORS if isinstance(values.get(name), str | list | tuple))
    return values | {name: split_words(name, values[name]) for name in lists}


def _read_bounded(file: str) -> bytes:
    with disk.user_path(file).open("rb") as stream:
        if len(content := stream.read(_MAX_YAML_BYTES + 1)) > _MAX_YAML_BYTES:
            raise UserError(f"--config: {file} is over the limit of {_MAX_YAML_BYTES:,} bytes. Is it a data file?")
    return content


def _is_plain(value: object) -> bool:
    """Aliases let a few bytes of YAML stand for gigabytes, so a value's size is bounded before anything expands it."""
    words = value if isinstance(value, list) else [value]
    return all(isinstance(word, str) for word in words) and sum(len(str(word)) for word in words) <= _MAX_YAML_BYTES


def _is_small(value: object) -> bool:
    """The same bound for a recipe's nested value."""
    size, pending = 0, [value]
    while pending and size <= _MAX_YAML_BYTES:
        item = pending.pop()
        inner = [*item, *item.values()] if isinstance(item, dict) else item if isinstance(item, list) else []
        size += len(item if isinstance(item, str) else inner)
        pending += inner
    return size <= _MAX_YAML_BYTES


def _typed(text: str) -> object:
    """A number, a boolean or null. Anything else that YAML would convert, such as a date, stays text."""
    with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
        value = yaml.safe_load(text)
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
    return text


def _typed_mapping(node: yaml.MappingNode) -> Json:
    """A flat mapping with YAML's own types, because a template can tell false from "false"."""
    return {key.value: value.value if value.style else _typed(value.value) for key, value in node.value}


def _yaml_problem(error: Exception) -> str:
    """What is wrong and where. PyYAML's own message quotes the line, which may hold a token."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return " ".join(str(error).split())
    parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
    return ", ".join(f"{what} in line {mark.line + 1}" if mark else what for what, mark in parts if what)


def read_yaml(file: str) -> Json:
    """The options in a YAML file. Every value stays text, as a flag's value does, and an empty one is None."""
    try:
        content = _read_bounded(file)
        # BaseLoader leaves every scalar as text, like a flag: `model_revision: 007` and `kernels: off` survive.
        values = yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise UserError(f"--config: cannot read {file}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"--config: {file} is not valid YAML: {_yaml_problem(error)}.") from None
    if not isinstance(values, dict):
        raise UserError(f"--config: {file} must hold lines of 'name: value'.")
    document = yaml.compose(content, yaml.BaseLoader)
    if not values or document is None:
        raise UserError(f"--config: {file} is empty. It should hold lines of 'name: value'.")
    keys = Counter(key.value for key, _ in document.value)
    problems = [f"{file}: the key {key} appears twice. Keep one." for key in values if keys[key] > 1]
    known = all_fields()
    unknown = [key for key in values if key not in known and key not in KEYS][:100]
    problems += [f"{file}: unknown key {key}.{hint(key)}" for key in unknown]
    mapping = values.get(_TEMPLATE_KWARGS)
    is_flat = isinstance(mapping, dict) and _is_plain(list(mapping.values()))
    nested = (
        key for key in values if key in known and not (_is_plain(values[key]) or (is_flat and key == _TEMPLATE_KWARGS))
    )
    problems += [f"{file}: {key} must be one value or a short, flat list, with nothing nested in it." for key in nested]
    problems += [
        f"{file}: {key} is too large."
        for key in values
        if key in KEYS and key not in known and not _is_small(values[key])
    ]
    if problems:
        raise UserError("\n".join(problems))
    if is_flat:
        values[_TEMPLATE_KWARGS] = next(
            _typed_mapping(node) for key, node in document.value if key.value == _TEMPLATE_KWARGS
        )
    return {key: None if value in NULLS else value for key, value in values.items()}
