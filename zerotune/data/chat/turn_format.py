"""How a template sets a turn's reasoning and content apart."""

from dataclasses import dataclass

from zerotune.data.chat.delimiters import TAG, text_between
from zerotune.data.chat.encoder import ChatEncoder
from zerotune.data.chat.probes import AFTER_A_RESULT, CONTENT, NAMES, REASONING, Probe, render_probe, tool_call
from zerotune.data.chat.template import USER

_THINK_TAGS = ("<think>", "</think>")
"""Datasets hold reasoning in these, so templates look for them in a message's content."""


@dataclass(frozen=True)
class TurnFormat:
    """The markup that the template prints. Any of it may be empty."""

    reasoning_opener: str = ""
    reasoning_closer: str = ""
    separator: str = ""
    """Where each part of a turn is a message of its own, as with gpt-oss, this starts the next one."""
    content_opener: str = ""
    content_closer: str = ""
    header: str = ""
    """The turn's own header, where the prompt after a tool's result lacks it."""

    def without_reasoning(self, target: str) -> str:
        """A probe's target without the empty reasoning block that some templates start it with."""
        closer = self.reasoning_closer.strip()
        head, found, rest = target.partition(closer or "\0")
        if found and head.strip() in ("", self.reasoning_opener.strip()):
            return rest.lstrip("\n").removeprefix(self.separator)
        return target

    def without_text(self, target: str) -> str:
        """The target of a probe that has only calls, without the markup of its empty reasoning and content."""
        target = target.removeprefix(self.header)
        target = self.without_reasoning(target).removeprefix(self.content_opener)
        if self.separator:
            target = target.removeprefix(self.content_closer + self.separator)
        return target.removesuffix(self.content_closer)


def _from_last_tag(text: str) -> str:
    tags = list(TAG.finditer(text))
    if tags:
        return text[tags[-1].start() :]
    return text.rstrip().rpartition("\n")[2]


def _opener(probe: Probe) -> str:
    """The markup before the reasoning, which the model writes or else the prompt ends with."""
    written = probe.target.partition(REASONING)[0]
    if written.strip():
        return written
    return _from_last_tag(probe.prompt + written)


def _split_after_first_tag(markup: str) -> tuple[str, str]:
    tag = TAG.search(markup)
    if not tag:
        return markup, ""
    return markup[: tag.end()], markup[tag.end() :]


def _unprinted_reasoning(chat: ChatEncoder) -> tuple[str, str]:
    """The opener and closer of a template that never prints reasoning, although its model writes some."""
    template = chat.template
    if template.thinking_switch:
        prompt_on = template.probe([USER], (), True, **{template.thinking_switch: True})
        prompt_off = template.probe([USER], (), True, **{template.thinking_switch: False})
        # Thinking is turned off by a prompt that ends with an empty block.
        header = _from_last_tag(prompt_on)
        empty_block = prompt_off.rpartition(header)[2]
        if header in prompt_off and len(TAG.findall(empty_block)) == 2:
            closer = _from_last_tag(empty_block)
            return empty_block.removesuffix(closer), closer.strip()
    opener, closer = _THINK_TAGS
    inline = {"role": "assistant", "content": opener + REASONING + closer + CONTENT}
    history = template.probe([USER, inline, USER], generation=True)
    if CONTENT in history and REASONING not in history:
        return _THINK_TAGS
    return "", ""


def _reasoning_markup(chat: ChatEncoder) -> tuple[str, str, str]:
    """The opener of the reasoning, its closer, and what stands between that and the content."""
    probe = render_probe(chat, CONTENT, REASONING)
    if CONTENT in probe.target.partition(REASONING)[2]:
        closer, rest = _split_after_first_tag(text_between(probe.target, REASONING, CONTENT))
        if closer.strip():
            return _opener(probe), closer, rest
    # Some templates print reasoning only before a tool call.
    probe = render_probe(chat, "", REASONING, [tool_call(NAMES[0], {})])
    closer, _ = _split_after_first_tag(text_between(probe.target, REASONING, NAMES[0]))
    if TAG.search(closer):
        return _opener(probe), closer, ""
    return *_unprinted_reasoning(chat), ""


def _header(chat: ChatEncoder) -> str:
    """The end of an ordinary prompt, if a turn that follows a tool's result has to write that itself."""
    prompt = render_probe(chat, CONTENT).prompt
    head = render_probe(chat, CONTENT, history=AFTER_A_RESULT).target.partition(CONTENT)[0]
    if TAG.search(head) and prompt.endswith(head):
        return head
    return ""


def find_turn_format(chat: ChatEncoder) -> TurnFormat:
    """The format that the template's rendering of a few probes shows."""
    opener, closer, before_content = _reasoning_markup(chat)
    head, _, content_closer = render_probe(chat, CONTENT).target.partition(CONTENT)
    content_opener = TurnFormat(opener, closer).without_reasoning(head)
    separator = before_content.removesuffix(content_opener)
    if not TAG.search(separator):
        closer += separator
        separator = ""
    content_opener = content_opener.removeprefix(separator)
    return TurnFormat(opener, closer, separator, content_opener, content_closer, _header(chat))
