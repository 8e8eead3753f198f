"""Print keywords.py, from which an editor completes a call's keywords: `python -m zerotune.api.stubs`."""

import json
import textwrap
import types
import typing

from pydantic.fields import FieldInfo

from zerotune.options.fields import rules
from zerotune.settings import schema

_OPENING = '''"""The keywords of the Python API, for editors and type checkers. `make options` writes this file."""

import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

import datasets
import pandas
import peft
import transformers

Name: TypeAlias = str | os.PathLike[str]
ModelInput: TypeAlias = Name | transformers.PreTrainedModel | peft.PeftModel
TokenizerInput: TypeAlias = Name | transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin
Streamed: TypeAlias = datasets.IterableDataset | datasets.IterableDatasetDict
Table: TypeAlias = datasets.Dataset | datasets.DatasetDict | pandas.DataFrame
OneSource: TypeAlias = Name | Table | Streamed | Sequence[Mapping[str, Any]]
DataInput: TypeAlias = OneSource | Sequence[OneSource] | Mapping[str, OneSource]
Function: TypeAlias = str | Callable[..., Any]


class Keywords(TypedDict, total=False):
    """Each is also a flag. A call also takes the keys of TRL's recipes."""

    model: ModelInput | None
    """A hub id, a folder, or a loaded model, which is left as it is."""
    tokenizer: TokenizerInput | None
    """Default: the model's."""
    dataset: DataInput | None
    """The training data."""
    train_dataset: DataInput | None
    """The same as `dataset`."""'''
_TAKING_OBJECTS = {
    **dict.fromkeys(("model_name", "ref_model", "teacher_model", "reward_model"), "ModelInput"),
    **dict.fromkeys(("dataset_name", "eval_dataset"), "DataInput"),
    **dict.fromkeys(("reward_funcs", "tools"), "Function | Sequence[Function]"),
    **dict.fromkeys(("preprocessor", "loss"), "Function"),
    "tokenizer_name": "TokenizerInput",
    "sample_prompts": "OneSource",
    "environment": "Function | Mapping[str, Callable[[], object]]",
}
_INDENT = " " * 4
_LINE_LENGTH = 114


def _members(kind: typing.Any) -> list[str]:
    """A type's alternatives, as source code."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in _members(argument)]
    if origin is typing.Annotated:
        return _members(arguments[0])
    if origin is typing.Literal:
        return [f"Literal[{', '.join(map(json.dumps, arguments))}]"]
    if origin is tuple:
        [item] = _members(arguments[0])
        return [item, f"Sequence[{item}]"]
    if origin is dict:
        return ["Mapping[str, Any]"]
    if kind is types.NoneType:
        return []
    return [kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"]


def _declaration(name: str, field: FieldInfo) -> str:
    members = [_TAKING_OBJECTS[name]] if name in _TAKING_OBJECTS else _members(field.annotation)
    if rules(field).is_path:
        members = ["Name" if member == "str" else member for member in members]
    lines = textwrap.wrap(str(field.description), _LINE_LENGTH - 3, break_on_hyphens=False)
    description = f"\n{_INDENT}".join(lines)
    return f'{_INDENT}{name}: {" | ".join([*members, "None"])}\n{_INDENT}"""{description}"""'


def module() -> str:
    """The text of keywords.py."""
    declarations = [_declaration(name, field) for name, field in schema.all_fields().items()]
    return "\n".join([_OPENING, *declarations, ""])


if __name__ == "__main__":
    print(module(), end="")
