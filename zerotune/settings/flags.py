"""Read the values that the user gave on the command line and in the YAML file. They are validated later."""

import argparse
import re
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.options.fields import Words, choices, default_text, least_number
from zerotune.settings.hints import hint, known_keys, suggestion
from zerotune.settings.recipes.counterparts import COUNTERPARTS
from zerotune.settings.recipes.table import KEYS
from zerotune.settings.schema import all_sections
from zerotune.settings.yaml_file import read_yaml

_ALIASES = {"learning_rate": ["--lr"]}
_LAUNCHER_FLAGS = {"--num_gpus", "--num_accelerators", "--nproc_per_node", "--nproc-per-node", "--num_processes"}
_MAY_BE_BARE = ("activation_offloading", "gradient_checkpointing", "push_to_hub", "shard_frozen_weights")
# A token may hold a comma, so only one that stands between two bracketed tokens separates them.
_BETWEEN_TOKENS = r"(?<=[>\]])(?:\s*,\s*| +)(?=[<\[])"
_SEPARATORS = {"special_tokens": _BETWEEN_TOKENS, "stop_tokens": _BETWEEN_TOKENS, "lora_targets": r"\s*,\s*| +"}


def _in_our_spelling(word: str) -> str:
    """transformers' parser also takes dashes for underscores, and --no_NAME for false."""
    flag, equals, value = word.partition("=")
    name = flag.removeprefix("--").replace("-", "_")
    if not flag.startswith("--"):
        return word
    if name in known_keys():
        return f"--{name}{equals}{value}"
    negated = name.removeprefix("no_")
    if negated in known_keys() and not equals:
        return f"--{negated}=false"
    return word


def _shape(name: str, field: FieldInfo) -> Json:
    """How many words an option's flag takes, as arguments for argparse."""
    if field.annotation in (bool, bool | None):
        return {"nargs": "?", "const": True, "metavar": "true|false"}
    shape: Json = {"metavar": "|".join(choices(field)) or "X"}
    if least_number(field) is not None:
        shape["metavar"] += "|N"
    if name in _MAY_BE_BARE:
        shape |= {"nargs": "?", "const": "true"}
    elif typing.get_origin(field.annotation) is tuple or field.annotation == Words | None:
        shape |= {"nargs": "+", "action": "extend"}
    return shape


def _help(field: FieldInfo) -> str:
    default = default_text(field)
    return f"{field.description} (default: {default})" if default else str(field.description)


class _RecipeValue(argparse.Action):
    """A recipe's flag is a switch if no word follows it, and a list if several do."""

    def __call__(self, parser: object, namespace: argparse.Namespace, words: Any, flag: object = None) -> None:
        if len(words) <= 1:
            words = words[0] if words else "true"
        vars(namespace)[self.dest] = words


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
        """Add the training flags. Their values stay text here: the schema converts them, as it does the YAML's.

        Only `train` lists them in its help, where they would bury any other command's own flags.
        """
        is_listed = self.prog.endswith(" train")
        if not is_listed:
            self.epilog = "It also takes the training flags, which `zerotune train --help` lists."
        self.add_argument(
            "--config", metavar="FILE.yaml", help="A file of options, with the flags' names as keys. Flags override it."
        )
        self.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
        self.add_argument("--deepspeed", nargs="?", help=argparse.SUPPRESS)  # DeepSpeed passes it bare, Trainer a file.
        for section in all_sections():
            group = self.add_argument_group(section.__name__)
            for name, field in section.model_fields.items():
                group.add_argument(
                    f"--{name}",
                    *_ALIASES.get(name, []),
                    default=argparse.SUPPRESS,
                    help=_help(field) if is_listed else argparse.SUPPRESS,
                    **self._flag_shape(name, _shape(name, field)),
                )
        for key in KEYS:
            if f"--{key}" not in self._option_string_actions:
                shape = self._flag_shape(key, {"nargs": "*", "action": _RecipeValue})
                self.add_argument(f"--{key}", default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)
        return self

    def _flag_shape(self, name: str, usual: Json) -> Json:
        """The arguments for argparse that say how a training flag takes its words. A sweep's flags take more."""
        return usual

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
        if "--config" in self._option_string_actions:
            words = list(map(_in_our_spelling, words))
        parsed, unknown = self.parse_known_args(words)
        if unknown:
            flags = [word.partition("=")[0] for word in unknown if word.startswith("--")] or unknown
            problems = (f"unknown flag {flag}.{self._hint(flag)}" for flag in flags)
            raise UserError("\n".join(problems) + f" See {self.prog} --help.")
        return parsed


def given_values(parsed: argparse.Namespace) -> Json:
    """The options from the `--config` file, overridden by those from flags."""
    known = set(known_keys()) - {"deepspeed", "local_rank"}
    flags = {name: value for name, value in vars(parsed).items() if name in known}
    if parsed.deepspeed:
        flags.setdefault("deepspeed_config", parsed.deepspeed)
    return with_file(parsed.config, flags)


def with_file(file: str | None, overrides: Json) -> Json:
    """The options of a YAML file, and after them those that override it."""
    from_file = read_yaml(file) if file else {}
    # The order matters: of a recipe's key and an option that set the same thing, the later one wins.
    kept = {key: value for key, value in from_file.items() if key not in overrides}
    return with_words_split(kept | overrides)


def with_words_split(values: Json) -> Json:
    """Lists as other trainers' recipes write them, such as `<a>,<b>` and `q_proj,v_proj`."""
    values = dict(values)
    for name, separator in _SEPARATORS.items():
        words = values.get(name)
        if isinstance(words, str):
            words = [words]
        if isinstance(words, list | tuple):
            values[name] = [part for word in words for part in re.split(separator, str(word))]
    return values
