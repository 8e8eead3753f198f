"""Read a YAML file of options, within limits that keep a hostile one from taking time or memory."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import yaml

from zerotune import disk
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.settings.hints import hint
from zerotune.settings.recipes.reading import NULLS
from zerotune.settings.recipes.table import KEYS
from zerotune.settings.schema import all_fields

_MAX_BYTES = 1 << 18
_MOST_UNKNOWN_KEYS = 100
_TEMPLATE_KWARGS = "chat_template_kwargs"
_NESTED_OPTIONS = ("rope_scaling",)
"""These are recipes' keys too, and are read as those are."""


def _read_bounded(file: str) -> bytes:
    with disk.user_path(file).open("rb") as stream:
        content = stream.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise UserError(f"--config: {file} is over the limit of {_MAX_BYTES:,} bytes. Is it a data file?")
    return content


def _is_plain(value: object) -> bool:
    """Aliases let a few bytes of YAML stand for gigabytes, so a value's size is bounded before anything expands it."""
    words = value if isinstance(value, list) else [value]
    if not all(isinstance(word, str) for word in words):
        return False
    return sum(len(str(word)) for word in words) <= _MAX_BYTES


def _is_small(value: object) -> bool:
    """The same bound for a recipe's nested value."""
    size = 0
    pending = [value]
    while pending and size <= _MAX_BYTES:
        item = pending.pop()
        if isinstance(item, dict):
            item = [*item, *item.values()]
        if isinstance(item, list):
            pending += item
        if isinstance(item, list | str):
            size += len(item)
    return size <= _MAX_BYTES


def _is_flat_mapping(value: object) -> bool:
    return isinstance(value, dict) and _is_plain(list(value.values()))


def _typed(node: yaml.ScalarNode) -> object:
    """A number, a boolean or null. Quoted text stays text, and so does anything else that YAML would convert."""
    if not node.style:
        with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
            value = yaml.safe_load(node.value)
            if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
                return value
    return node.value


def _syntax_problem(error: Exception) -> str:
    """What is wrong and where. PyYAML's own message quotes the line, which may hold a token."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return " ".join(str(error).split())
    parts = []
    for what, mark in ((error.context, error.context_mark), (error.problem, error.problem_mark)):
        if what:
            parts.append(f"{what} in line {mark.line + 1}" if mark else what)
    return ", ".join(parts)


def _is_one_value(key: str, value: object) -> bool:
    return _is_plain(value) or (key == _TEMPLATE_KWARGS and _is_flat_mapping(value))


def _are_alternatives(key: str, value: object) -> bool:
    return isinstance(value, list) and _is_small(value) and all(_is_one_value(key, item) for item in value)


def _template_kwargs(node: yaml.Node, as_text: Any) -> object:
    """These keep YAML's own types, because a template can tell false from "false"."""
    if isinstance(node, yaml.MappingNode):
        return {name.value: _typed(value) for name, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_template_kwargs, node.value, as_text))
    return as_text


def _problems(values: Json, document: yaml.Node, is_sweep: bool) -> Iterator[str]:
    known = all_fields()
    # The loader keeps only the last of two equal keys, and the document has both.
    for key, count in Counter(key.value for key, _ in document.value).items():
        if count > 1:
            yield f"the key {key} appears twice. Keep one."
    unknown = [key for key in values if key not in known and key not in KEYS]
    for key in unknown[:_MOST_UNKNOWN_KEYS]:
        yield f"unknown key {key}.{hint(key)}"
    for key, value in values.items():
        if key in known and key not in _NESTED_OPTIONS:
            if _is_one_value(key, value):
                continue
            if not is_sweep:
                yield f"{key} must be one value or a short, flat list, with nothing nested in it."
            elif not _are_alternatives(key, value):
                yield f"{key} must be one value, a short list of values, or a short list of flat lists."
        elif key in KEYS and not _is_small(value):
            yield f"{key} is too large."


def read_yaml(file: str, is_sweep: bool = False) -> Json:
    """The options in a YAML file. Every value stays text, as a flag's value does, and an empty one is None.

    For a sweep, a key may also have a list of such values.
    """
    try:
        content = _read_bounded(file)
        # BaseLoader leaves every scalar as text, like a flag: `model_revision: 007` and `kernels: off` survive.
        values = yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise UserError(f"--config: cannot read {file}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"--config: {file} is not valid YAML: {_syntax_problem(error)}.") from None
    if not isinstance(values, dict):
        raise UserError(f"--config: {file} must hold lines of 'name: value'.")
    document = yaml.compose(content, yaml.BaseLoader)
    if not values or document is None:
        raise UserError(f"--config: {file} is empty. It should hold lines of 'name: value'.")
    if problems := list(_problems(values, document, is_sweep)):
        raise UserError("\n".join(f"{file}: {problem}" for problem in problems))
    for key, node in document.value:
        if key.value == _TEMPLATE_KWARGS:
            values[_TEMPLATE_KWARGS] = _template_kwargs(node, values[_TEMPLATE_KWARGS])
    return {key: None if value in NULLS else value for key, value in values.items()}
