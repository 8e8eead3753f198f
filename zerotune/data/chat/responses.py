"""Parse the token ids that a model has sampled into an assistant message: reasoning, content and tool calls."""

import functools
from collections.abc import Callable, Sequence

from zerotune.data.chat.derived_template import DerivedTemplate
from zerotune.data.chat.encoder import ChatEncoder
from zerotune.data.chat.own_template import OwnTemplate
from zerotune.data.chat.probes import CONTENT, NAMES, REASONING, render_probe, tool_call
from zerotune.data.chat.sampled import Reply, Sampled, decoded
from zerotune.data.chat.template import ANSWER, REASONING_KEYS, USER
from zerotune.errors import UserError
from zerotune.preprocess.fields import Message, Row

_SIMPLE_CALL = tool_call(NAMES[0], {"port": "Cork"})
_RICH_ARGUMENTS = {
    "digits": "7",
    "lines": 'Say "hi",\nto Zoë.',
    "count": 3,
    "ratio": -0.5,
    "exact": True,
    "items": [1, "b"],
    "nested": {"inner": {"on": False}},
}
_RICH_CALLS = [tool_call(NAMES[0], _RICH_ARGUMENTS), tool_call(NAMES[1], {})]

_Parse = Callable[[Sequence[int], Sampled, Sequence[Row]], Reply | None]


def _names(reply: Reply) -> list[str]:
    return [call["function"]["name"] for call in reply.calls]


class ResponseParser:
    """Reads completions in the format of a run's chat template. The format is found on first use, by probing."""

    def __init__(self, chat: ChatEncoder, stop_ids: Sequence[int]) -> None:
        self.chat = chat
        self.stop_ids = frozenset(stop_ids)

    def _parses_back(self, parse: _Parse, turn: Reply) -> bool | None:
        """Whether the rendered turn parses back to itself. None if the template refuses it or leaves a part out."""
        probe = render_probe(self.chat, turn.content, turn.reasoning, turn.calls)
        if not all(part in probe.target for part in (turn.content, turn.reasoning, *_names(turn))):
            return None
        text = self.chat.text
        prompt, joint = text.bare([probe.prompt, probe.prompt + probe.target])
        completion = joint[len(prompt) :]
        if joint[: len(prompt)] != prompt:
            completion = text.answer_alone(prompt, joint, probe.target)
        reply = parse(prompt, decoded(self.chat.template, completion), probe.tools)
        if not reply:
            return False
        return Reply(reply.content.strip(), reply.reasoning.strip(), reply.calls) == turn

    @functools.cached_property
    def _derived(self) -> DerivedTemplate:
        return DerivedTemplate(self.chat)

    @functools.cached_property
    def _given(self) -> OwnTemplate | None:
        try:
            return OwnTemplate(self.chat.text.tokenizer)
        except ValueError:
            return None

    @functools.cached_property
    def _own(self) -> OwnTemplate | None:
        """The tokenizer's response template, unless it misreads a turn that the derived one reads."""
        if not self._given:
            return None
        for turn in (Reply(CONTENT, "", []), Reply(CONTENT, REASONING, []), Reply("", "", [_SIMPLE_CALL])):
            if not self._parses_back(self._given.parse, turn) and self._parses_back(self._derived.parse, turn):
                return None
        return self._given

    @functools.cached_property
    def _call_markup(self) -> set[str]:
        """The words of a well-formed call that the tokenizer's template does not count among its delimiters."""
        probe = render_probe(self.chat, calls=_RICH_CALLS[:1])
        if not self._own:
            return set()
        return self._own.lost_words(probe.target, Reply("", "", _RICH_CALLS[:1]))

    @functools.cached_property
    def _reasoning_keys(self) -> list[str]:
        """The standard key, and those of the two templates, which rewards that were written for TRL read."""
        template = self.chat.template
        keys = ["reasoning_content", template.reasoning_key]
        # transformers copies the standard key to others, so only different texts show which one the template reads.
        with_every_key = ANSWER | {key: f"{REASONING}:{key}:" for key in REASONING_KEYS}
        text = template.probe([USER, with_every_key])
        keys += [key for key in REASONING_KEYS if with_every_key[key] in text]
        if self._given:
            keys += self._given.reasoning_keys
        return keys

    def _parse(self, prompt: Sequence[int], completion: Sampled, tools: Sequence[Row], is_cut: bool = False) -> Reply:
        """The reading of the tokenizer's template, unless it fails or loses text. Then that of the derived one."""
        derived = self._derived.parse(prompt, completion, tools)
        if not self._own:
            return derived
        own = self._own.parse(prompt, completion, tools)
        if not own or len(own.calls) < len(derived.calls):
            return derived
        if own.calls and _names(own) == _names(derived):
            lost = self._own.lost_words(f"{derived.reasoning} {derived.content}", own._replace(calls=[]))
            # Response templates tend to strip an argument's whitespace, and to guess its type.
            own = own._replace(calls=derived.calls)
        elif own.calls and is_cut:
            # transformers closes an open region at the end of the text, which makes a call out of half of one.
            return derived
        else:
            lost = self._own.lost_words(completion.text, own)
            if own.calls:
                lost -= self._call_markup
        # The two then differ only in whitespace, which the derived template keeps.
        is_plain = not own.reasoning and not own.calls and own.content.strip() == derived.content.strip()
        if lost or is_plain:
            return derived
        return own

    def parse(self, prompt: Sequence[int], completion: Sequence[int], tools: Sequence[Row] = ()) -> Message:
        """The message that the sampled ids spell. What is not well-formed structure stays in its content."""
        ids = list(map(int, completion))
        has_stopped = bool(ids) and ids[-1] in self.stop_ids
        if has_stopped:
            ids.pop()
        reply = Reply("", "", [])
        if ids:
            reply = self._parse(prompt, decoded(self.chat.template, ids), tools, is_cut=not has_stopped)
        message: Message = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message |= dict.fromkeys(self._reasoning_keys, reply.reasoning)
        if reply.calls:
            message["tool_calls"] = reply.calls
        return message

    def has_broken_call(self, message: Message) -> bool:
        """Whether the content of a parsed message begins a call, which must then be malformed."""
        calls = self._derived.calls
        return bool(calls and calls.attempt.search(message["content"]))

    @functools.cached_property
    def reads_calls(self) -> bool:
        """Whether a rendered call parses back to the same call. So must parallel ones, if the template writes them."""
        for call in _RICH_CALLS:
            if not self._parses_back(self._parse, Reply("", "", [call])):
                return False
        return self._parses_back(self._parse, Reply("", "", _RICH_CALLS)) is not False

    @functools.cached_property
    def reads_reasoning(self) -> bool:
        """Whether reasoning is told from content."""
        parses_back = self._parses_back(self._parse, Reply(CONTENT, REASONING, []))
        if parses_back is not None:
            return parses_back
        return bool(self._derived.turn.reasoning_closer or (self._own and self._own.reasoning_keys))

    def require_calls(self) -> None:
        """Refuse a template whose tool calls cannot be parsed."""
        if self.reads_calls:
            return
        written = render_probe(self.chat, calls=[tool_call("tide_at", {"port": "Cork", "day": 3})]).target
        reason = "it refuses a turn with a tool call"
        if written:
            reason = f"a call that it writes, such as {written!r:.200}, does not parse back to the same call"
        raise UserError(
            f"tool calls cannot be parsed with this chat template: {reason}. Choose another template with "
            "--chat_template, or give the tokenizer a response_template that reads its calls."
        )
