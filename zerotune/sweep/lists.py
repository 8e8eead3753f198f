"""Read the values that each option is to take, from the flags and the YAML file."""

import argparse
import typing
from typing import Any

from typing_extensions import override

from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.settings import schema
from zerotune.settings.flags import Parser
from zerotune.settings.recipes.reading import NULLS
from zerotune.settings.yaml_file import read_yaml

Lists = dict[str, list[Any]]
"""The values to try for each option that was given. None leaves the option out."""

_OR = "--or"
_NULL = "null"
# One value of these keys of other trainers' recipes is itself a list.
_RECIPE_LISTS = (
    "dataset_configs",
    "dataset_splits",
    "datasets",
    "debug",
    "fsdp",
    "include_for_metrics",
    "label_names",
    "lora_modules_to_save",
    "lora_target_modules",
    "loss_type",
    "loss_weights",
    "optim_target_modules",
)


def takes_several(name: str) -> bool:
    """Whether one run takes a list for this option, so that a plain list does not sweep it."""
    field = schema.all_fields().get(name)
    if field is None:
        return name in _RECIPE_LISTS
    return typing.get_origin(field.annotation) is tuple


def _as_values(name: str, words: list[str]) -> list[Any]:
    """The values that the words after one flag stand for."""
    if not words:
        return ["true"]
    if not takes_several(name):
        return words
    if name in _RECIPE_LISTS and len(words) == 1:  # It may be JSON.
        return words
    return [words]


class _Values(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, words: Any, flag: object = None) -> None:
        lists: Lists = namespace.lists
        values = _as_values(self.dest, words)
        # As in `zerotune train`, a repeated flag extends a list, and replaces any other value.
        if self.dest in lists and takes_several(self.dest) and self.dest not in _RECIPE_LISTS:
            lists[self.dest][-1] += words
        else:
            lists[self.dest] = values
        namespace.last_option = self.dest


class _Alternative(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, words: Any, flag: object = None) -> None:
        name = namespace.last_option
        if name is None:
            raise UserError(f"{_OR} must follow a training flag, as in --dataset_name a.jsonl {_OR} b.jsonl.")
        namespace.lists[name] += _as_values(name, words)


class SweepParser(Parser):
    """Its training flags take any number of values, which `given_lists` returns."""

    @override
    def add_options(self) -> Parser:
        self.set_defaults(lists={}, last_option=None)
        self.add_argument(
            _OR,
            nargs="+",
            action=_Alternative,
            metavar="X",
            help="Another value for the flag before it. It is for the flags of which one run takes several words, "
            f"as in --lora_targets q_proj v_proj {_OR} all-linear.",
        )
        return super().add_options()

    @override
    def _flag_shape(self, name: str, usual: Json) -> Json:
        may_be_bare = usual.get("nargs") in ("?", "*")
        return {"nargs": "*" if may_be_bare else "+", "action": _Values}


def _from_file(file: str, name: str, value: object) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    if takes_several(name):
        is_list_of_lists = any(isinstance(item, list) for item in value)
        if not is_list_of_lists:
            return [value]
        if not all(isinstance(item, list) or item in NULLS for item in value):
            raise UserError(f"{file}: {name} mixes lists and single values. Write each as a list: [[a, b], [c]].")
    if not value:
        raise UserError(f"{file}: {name} is an empty list. Give it a value or more, or leave it out.")
    return [None if item in NULLS else item for item in value]


def given_lists(parsed: argparse.Namespace) -> Lists:
    """The lists from the `--config` file, overridden by those from flags."""
    from_flags: Lists = {}
    for name, values in parsed.lists.items():
        if len(values) > 1:
            values = [None if value in (_NULL, [_NULL]) else value for value in values]
        from_flags[name] = values
    if parsed.deepspeed:
        from_flags.setdefault("deepspeed_config", [parsed.deepspeed])

    lists: Lists = {}
    in_file = read_yaml(parsed.config, is_sweep=True) if parsed.config else {}
    # The order matters: of a recipe's key and an option that set the same thing, the later one wins.
    for name, value in in_file.items():
        if name not in from_flags:
            lists[name] = _from_file(parsed.config, name, value)
    return lists | from_flags
