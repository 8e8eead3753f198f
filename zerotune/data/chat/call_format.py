"""How a template writes a turn's tool calls: one call's syntax, and the markup before, between and after the calls."""

from collections.abc import Sequence
from dataclasses import dataclass

import regex

from zerotune.data.chat.call_syntax import NUMBERS, STRINGS, CallSyntax, find_syntax
from zerotune.data.chat.delimiters import TAG, either, pattern, squeezed, stripped_pattern
from zerotune.data.chat.encoder import ChatEncoder
from zerotune.data.chat.probes import AFTER_A_RESULT, CONTENT, NAMES, render_probe, tool_call
from zerotune.data.chat.turn_format import TurnFormat
from zerotune.preprocess.fields import Row

_CALLS = [tool_call(name, NUMBERS) for name in NAMES]


def _leading_whitespace(text: str) -> str:
    return text.removesuffix(text.lstrip())


def _between_calls(chat: ChatEncoder, syntax: CallSyntax) -> str | None:
    """None if the template writes only one call in a turn."""
    probe = render_probe(chat, calls=_CALLS).target
    try:
        _, first_end = syntax.span(probe, NAMES[0])
        second_start, _ = syntax.span(probe, NAMES[1])
    except ValueError:
        return None
    return probe[first_end:second_start].replace(NAMES[1], NAMES[0])


def _after_content(chat: ChatEncoder, syntax: CallSyntax, before: str) -> str:
    """What the template puts between a turn's content and the markup of its first call."""
    probe = render_probe(chat, CONTENT, calls=_CALLS[:1]).target
    try:
        start, _ = syntax.span(probe, NAMES[0])
    except ValueError:
        return ""
    return probe[:start].partition(CONTENT)[2].removesuffix(before)


def _before_later_calls(chat: ChatEncoder, syntax: CallSyntax, turn: TurnFormat) -> str:
    """The markup before the calls of a turn that follows a tool's result. DeepSeek-V3's template shortens it."""
    probe = turn.without_text(render_probe(chat, calls=_CALLS[:1], history=AFTER_A_RESULT).target)
    try:
        start, _ = syntax.span(probe, NAMES[0])
    except ValueError:
        return ""
    return probe[:start]


def _block(syntax: CallSyntax, before: str, before_later: str, between: str | None, after: str) -> str:
    """A pattern for calls with their markup. It matches only one if each has all of that markup to itself."""
    opening = stripped_pattern(before)
    closing = stripped_pattern(after)
    if opening:
        opening = either([opening, stripped_pattern(before_later)]) + r"\s*+"
    if closing:
        closing = r"\s*+" + closing
    if between is None or squeezed(between) == squeezed(after + before):
        calls = f"(?P<call>{syntax.pattern(closing)})"
    else:
        separator = stripped_pattern(between)
        call = f"(?P<call>{syntax.pattern(either([separator, closing]))})"
        calls = rf"{call}(?:\s*+{separator}\s*+{call})*"
    return f"(?(DEFINE){syntax.definitions()}){opening}{calls}{closing}"


def _attempt(probe: str) -> "regex.Pattern[str]":
    """A call begins with the first tag before its name or, if there is none, with all that precedes the name."""
    before_name = probe.partition(NAMES[0])[0].rstrip("\"'")
    tag = TAG.search(before_name)
    if tag:
        return regex.compile(regex.escape(tag.group()))
    if before_name.strip():
        return regex.compile(rf"^[ \t]*{stripped_pattern(before_name)}", regex.MULTILINE)
    return regex.compile(either([]))


@dataclass(frozen=True)
class CallFormat:
    """Finds and reads tool calls."""

    syntax: CallSyntax
    block: "regex.Pattern[str]"
    in_text: str
    """A pattern for the block in a turn, where its group is `calls`, with the whitespace that the template adds."""
    content_opener: str
    """The markup before the content of a turn with calls."""
    attempt: "regex.Pattern[str]"
    """It finds the beginning of a call, whether the rest is well-formed or not."""

    def read(self, block: str, tools: Sequence[Row]) -> list[Row]:
        """The calls in a text that `in_text` has found. Raises ValueError if one is malformed."""
        match = self.block.fullmatch(block)
        if not match:
            raise ValueError("the calls are malformed")
        calls = []
        for start, end in match.spans("call"):
            captures = {}
            for group in self.block.groupindex:
                spans = [span for span in match.spans(group) if start <= span[0] and span[1] <= end]
                captures[group] = [block[first:last] for first, last in spans]
            calls.append(self.syntax.read(captures, tools))
        names = {call["function"]["name"] for call in calls}
        if not names.issuperset(match.capturesdict().get("repeated_name", ())):
            raise ValueError("a call has two different names")
        return calls


def find_call_format(chat: ChatEncoder, turn: TurnFormat) -> CallFormat | None:
    """None if the template's calls are in no syntax that can be read."""
    probe = turn.without_text(render_probe(chat, calls=_CALLS[:1]).target)
    with_string = render_probe(chat, calls=[tool_call(NAMES[0], STRINGS)]).target
    syntax = find_syntax(probe, with_string)
    if not syntax:
        return None
    try:
        start, end = syntax.span(probe, NAMES[0])
    except ValueError:
        return None
    before = probe[:start]
    after = probe[end:]
    between = _between_calls(chat, syntax)
    before_later = _before_later_calls(chat, syntax, turn)
    block = _block(syntax, before, before_later, between, after)

    leading = max(_leading_whitespace(before), _leading_whitespace(before_later), key=len)
    trailing = after[len(after.rstrip()) :]
    lead_in = f"(?:{pattern(_after_content(chat, syntax, before))})?{pattern(leading)}"
    calls = f"(?P<calls>{block})"
    if not TAG.search(probe) or not chat.adaptation.knows_calls:
        # Nothing marks these as calls, so they count only on lines of their own at the end of the turn.
        first_character = regex.escape(probe.lstrip()[0])
        end_of_turn = either([r"\Z", first_character, stripped_pattern(turn.content_closer)])
        start_of_line = either([r"\A", r"[\n>]", stripped_pattern(turn.reasoning_closer)])
        calls = rf"(?<={start_of_line} ?){calls}(?=\s*+{end_of_turn})"
    elif before.startswith(NAMES[0]) or not before:
        # A name that comes first could otherwise start in the middle of a word.
        calls = rf"(?<![\w.-]){calls}"

    with_content = render_probe(chat, CONTENT, calls=_CALLS[:1]).target
    content_opener = ""
    if CONTENT in with_content.partition(NAMES[0])[0]:
        content_opener = turn.without_reasoning(with_content.partition(CONTENT)[0])
    in_text = lead_in + calls + pattern(trailing)
    return CallFormat(syntax, regex.compile(block, regex.DOTALL), in_text, content_opener, _attempt(probe))
