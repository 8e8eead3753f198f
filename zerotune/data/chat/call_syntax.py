"""The ways in which templates write one call's name and arguments. Each takes its delimiters from a rendered probe."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from zerotune.data.chat.call_values import QUOTED, find_tool, read_json, read_literal, read_unquoted, without_repeats
from zerotune.data.chat.delimiters import KEY, NAME, TAG, either, pattern, stripped_pattern, text_between
from zerotune.data.chat.probes import KEYS, NAMES, tool_call
from zerotune.preprocess.fields import Row

NUMBERS = {KEYS[0]: 73191, KEYS[1]: 73192}
"""The arguments of a probe. Numbers show the delimiters of a value without any quotes."""
STRINGS = {KEYS[0]: "zerotuneValue\\a"}
"""The arguments of a probe that shows how a string is quoted, and whether it is escaped."""
_FIRST_NUMBER, _LAST_NUMBER = map(str, NUMBERS.values())
_MOST_LEVELS = 16
_BARE_KEY = r"""[^\s<>"'=:(){},][^\n<>"'=:(){},]{0,200}?"""
_HEADER = re.compile(rf"(?P<to>to=\S*){NAMES[0]}(?P<channel><[^<>]+>)\w+ (?P<type>\w+)(?P<body><[^<>]+>)")

Captures = Mapping[str, list[str]]
"""What each named group of a pattern matched within one call."""


class CallSyntax(Protocol):
    """One call, from its name to the end of its arguments. The patterns are for the `regex` module."""

    def span(self, probe: str, name: str) -> tuple[int, int]:
        """Where the call with this name and `NUMBERS` stands in a probe. Raises ValueError if it is not there."""

    def definitions(self) -> str:
        """The groups that the pattern refers to."""

    def pattern(self, following: str) -> str:
        """A pattern for a call. `following` matches what may come after one."""

    def read(self, captures: Captures, tools: Sequence[Row]) -> Row:
        """The call that the pattern matched. Raises ValueError if it is malformed."""


def _object_definitions() -> str:
    """Defines `(?&object0)`, which only balances the braces. Whether they hold JSON shows when they are read.

    The depth is limited, because a model that opens objects in an endless loop would otherwise take quadratic time.
    """
    levels = []
    for level in range(_MOST_LEVELS):
        members = rf'[^{{}}"<]++|"(?:[^"\\]++|\\.)*+"|(?&object{level + 1})'
        levels.append(rf'(?P<object{level}>\{{(?=\s*+["}}])(?:{members})*+\}})')
    return "".join(levels) + f"(?P<object{_MOST_LEVELS}>(?!))"


def _checked_call(name: object, arguments: object) -> Row:
    if isinstance(arguments, str):  # OpenAI's API holds them as JSON text, and some models write that.
        arguments = read_json(arguments)
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    return tool_call(name, arguments)


def _name(captures: Captures, tools: Sequence[Row]) -> str:
    """A name that is not in quotes may hold spaces only if a tool has it. Otherwise it is taken for prose."""
    name = captures["name"][0].strip()
    if " " in name and not find_tool(tools, name):
        raise ValueError(f"{name} is not a name")
    return name


def _json_objects(text: str) -> Iterator[tuple[Row, int, int]]:
    """Each JSON object in the text, with its span. Inner ones come before those that hold them."""
    for brace in reversed(list(re.finditer(r"\{", text))):
        try:
            found, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        yield found, brace.start(), end


@dataclass(frozen=True)
class _JsonCall:
    """One JSON object holds both: `{"name": "f", "arguments": {"a": 1}}`, or without the keys, `{"f": {"a": 1}}`."""

    name_key: str = ""
    arguments_key: str = ""
    allowed_keys: frozenset[str] = frozenset()

    def span(self, probe: str, name: str) -> tuple[int, int]:
        for found, start, end in _json_objects(probe):
            if name in found or found.get(self.name_key) == name:
                return start, end
        raise ValueError("the probe lacks the call")

    def definitions(self) -> str:
        return _object_definitions()

    def pattern(self, following: str) -> str:
        return "(?P<json>(?&object0))"

    def read(self, captures: Captures, tools: Sequence[Row]) -> Row:
        found = read_json(captures["json"][0])
        if not self.name_key:
            [(name, arguments)] = found.items()
            return _checked_call(name, arguments)
        if not found.keys() <= self.allowed_keys:
            raise ValueError("the call has a key that would be lost")
        return _checked_call(found.get(self.name_key), found.get(self.arguments_key))


@dataclass(frozen=True)
class _JsonArguments:
    """The name is plain text, and a JSON object follows: `f[ARGS]{"a": 1}`."""

    head: str
    """A pattern for all before the object."""
    before_name: str = ""
    """The part of the probe before the name that `head` covers."""

    def span(self, probe: str, name: str) -> tuple[int, int]:
        for found, start, end in reversed(list(_json_objects(probe))):
            if found == NUMBERS and name in probe[:start]:
                return probe.rindex(self.before_name + name, 0, start), end
        raise ValueError("the probe lacks the call")

    def definitions(self) -> str:
        return _object_definitions()

    def pattern(self, following: str) -> str:
        return rf"{self.head}\s*+(?P<json>(?&object0))"

    def read(self, captures: Captures, tools: Sequence[Row]) -> Row:
        return _checked_call(_name(captures, tools), read_json(captures["json"][0]))


@dataclass(frozen=True)
class _Pairs:
    """Keys and values with delimiters: `f(a=1, b="x")`, or `f<key>a</key><value>1</value>`. All are a probe's text."""

    after_name: str
    before_key: str
    before_value: str
    before_string: str
    """In place of `before_value`. It differs if the format quotes strings or labels them."""
    after_value: str
    separator: str
    closing_tags: tuple[str, ...]
    escapes: bool

    @property
    def _quote(self) -> str:
        if self.before_string.startswith(self.before_value):
            return self.before_string.removeprefix(self.before_value)
        return ""

    @property
    def _quote_token(self) -> str:
        """A quote that is not Python's or JSON's."""
        return self._quote.strip("'\"")

    def span(self, probe: str, name: str) -> tuple[int, int]:
        first_key = probe.index(KEYS[0], probe.index(name))
        last_value_end = probe.index(_LAST_NUMBER, first_key) + len(_LAST_NUMBER)
        return probe.rindex(name, 0, first_key), last_value_end + len(self.after_value)

    def _string(self) -> str:
        if not self._quote_token:
            return QUOTED
        quote = re.escape(self._quote_token)
        return f"(?>{quote}.*?{quote})|{QUOTED}"

    def definitions(self) -> str:
        return rf"""(?P<nested>[\[{{](?:{self._string()}|[^\[\]{{}}"']|(?&nested))*+[\]}}])"""

    def _quoted_pair(self, following: str) -> str:
        before_key = stripped_pattern(self.before_key)
        before_value = stripped_pattern(self.before_value)
        after_value = stripped_pattern(self.after_value)
        values = [f"(?P<value>{self._string()}|(?&nested)|[\\w.+-]++)"]
        if not self.escapes and not self._quote_token:
            # The string may hold its own quote, so only what follows shows where it ends.
            next_key = rf"{stripped_pattern(self.separator)}\s*+{before_key}{_BARE_KEY}{before_value}"
            end = rf"(?={after_value}\s*+{either([next_key, following])})"
            values.insert(0, f"(?P<value>(?P<verbatim>{self._quote}.*?{self._quote})){end}")
        return rf"{before_key}(?P<key>{_BARE_KEY})\s*+{before_value}\s*+(?>{'|'.join(values)})\s*+{after_value}"

    def _unquoted_pair(self, following: str) -> str:
        before_key = stripped_pattern(self.before_key)
        before_value = either([pattern(self.before_value), pattern(self.before_string)])
        key = KEY if before_key else _BARE_KEY
        # A value may mention the tag that ends it, so that tag counts only if more markup follows.
        next_key = rf"{stripped_pattern(self.separator)}\s*+{before_key}{key}{before_value}"
        markup = either([next_key, following, *map(stripped_pattern, self.closing_tags), r"\Z"])
        value = rf"(?>(?P<value>.*?){pattern(self.after_value)}(?=\s*+{markup}))"
        return f"{before_key}(?>(?P<key>{key})(?P<label>{before_value})){value}"

    def pattern(self, following: str) -> str:
        if self._quote:
            pair = self._quoted_pair(following)
        else:
            pair = self._unquoted_pair(following)
        pairs = rf"(?:\s*+{pair}(?:\s*+{stripped_pattern(self.separator)}\s*+{pair})*+)?"
        return rf"(?P<name>{NAME})\s*+{stripped_pattern(self.after_name)}{pairs}"

    def _values(self, captures: Captures, tool: Row | None) -> Iterator[object]:
        for index, text in enumerate(captures["value"]):
            if text in captures.get("verbatim", ()):
                yield text[1:-1]
            elif self._quote:
                yield read_literal(text, self._quote_token)
            elif self.before_string == self.before_value:
                yield read_unquoted(text, tool, captures["key"][index])
            elif re.fullmatch(pattern(self.before_string), captures["label"][index]):
                yield text
            else:
                yield read_literal(text)

    def read(self, captures: Captures, tools: Sequence[Row]) -> Row:
        name = _name(captures, tools)
        values = self._values(captures, find_tool(tools, name))
        return tool_call(name, without_repeats(zip(captures["key"], values, strict=True)))


def _json_call(probe: str) -> CallSyntax | None:
    for found, _, _ in _json_objects(probe):
        if found == {NAMES[0]: NUMBERS}:
            return _JsonCall()
        name_keys = [key for key, value in found.items() if value == NAMES[0]]
        arguments_keys = [key for key, value in found.items() if value in (NUMBERS, json.dumps(NUMBERS))]
        if name_keys and arguments_keys:
            return _JsonCall(name_keys[0], arguments_keys[0], frozenset({*found, "id", "type"}))
    return None


def _addressed(header: re.Match[str]) -> CallSyntax:
    """A header with a recipient, a channel and a type. Models write the first two in either order, and tag the type."""
    channel = rf"(?:{re.escape(header['channel'])}\w+)?"
    recipient = rf"{re.escape(header['to'])}(?P<name>{NAME})"
    content_type = rf"(?:(?:\s+|\s*+{TAG.pattern}){header['type']})?"
    head = rf"{channel} ?{recipient}{channel}{content_type}\s*+{re.escape(header['body'])}"
    return _JsonArguments(head, header["to"])


def _json_arguments(probe: str) -> CallSyntax | None:
    for found, start, _ in _json_objects(probe):
        if found != NUMBERS:
            continue
        header = _HEADER.search(probe)
        if header:
            return _addressed(header)
        after_name = probe[:start].rpartition(NAMES[0])[2]
        return _JsonArguments(rf"(?P<name>{NAME})\s*+{stripped_pattern(after_name)}")
    return None


def _pairs(probe: str, with_string: str) -> CallSyntax | None:
    if KEYS[0] not in probe or _LAST_NUMBER not in probe:
        return None
    after_name = probe.partition(KEYS[0])[0].rpartition(NAMES[0])[2]
    after_first = probe.partition(_FIRST_NUMBER)[2].partition(KEYS[1])[0]
    # Some formats name the closing tag after the key.
    after_last = probe.partition(_LAST_NUMBER)[2].replace(KEYS[1], KEYS[0])
    shared = os.path.commonprefix([after_first, after_last])
    after_value = shared[: max(map(shared.rfind, ">]\"'")) + 1]
    between = after_first.removeprefix(after_value)
    before_key = os.path.commonprefix([after_name[::-1], between[::-1]])[::-1]
    string = STRINGS[KEYS[0]]
    return _Pairs(
        after_name=after_name.removesuffix(before_key),
        before_key=before_key,
        before_value=text_between(probe, KEYS[0], _FIRST_NUMBER),
        before_string=text_between(with_string, KEYS[0], string.partition("\\")[0]),
        after_value=after_value,
        separator=between.removesuffix(before_key),
        closing_tags=tuple(TAG.findall(after_last.removeprefix(after_value))),
        escapes=string not in with_string,
    )


def find_syntax(probe: str, with_string: str) -> CallSyntax | None:
    """The syntax of two probes with one call each. The first has `NUMBERS` as its arguments, the second `STRINGS`."""
    return _json_call(probe) or _json_arguments(probe) or _pairs(probe, with_string)
