"""Assistant turns with marks in them, rendered as training sees them. They show how a template writes each part."""

from collections.abc import Sequence
from typing import NamedTuple

from zerotune.data.chat.encoder import ChatEncoder
from zerotune.data.chat.template import USER, TemplateLimit, calling, result
from zerotune.preprocess.fields import Message, Row
from zerotune.preprocess.shapes import ParsedRow

CONTENT = "zerotuneContent"
REASONING = "zerotuneReasoning"
NAMES = ("zerotuneFirst", "zerotuneSecond")
KEYS = ("zerotuneKeyA", "zerotuneKeyB")
"""In alphabetical order, because some templates sort the arguments."""
CALL_ID = "zerotune7"  # Mistral's templates insist on nine characters.
AFTER_A_RESULT = (USER, calling({}), result("a"))
"""A history after which some templates start a turn in another way."""
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class Probe(NamedTuple):
    """A rendered turn. The texts are empty if the template refuses it."""

    prompt: str
    target: str
    """Without its stop token."""
    tools: list[Row]


def tool_call(name: str, arguments: Row) -> Row:
    """A call in OpenAI's form."""
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _schema(call: Row) -> Row:
    """A tool that takes the call's arguments."""
    function = call["function"]
    properties = {}
    for key, value in function["arguments"].items():
        properties[key] = {"type": _JSON_TYPES[type(value)], "description": "a"}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": function["name"], "description": "a", "parameters": parameters}}


def render_probe(
    chat: ChatEncoder,
    content: str = "",
    reasoning: str = "",
    calls: Sequence[Row] = (),
    history: Sequence[Message] = (USER,),
) -> Probe:
    """The turn that follows the history. Thinking is on only if it has reasoning, whatever the run has set."""
    turn: Message = {"role": "assistant", "content": content}
    if calls:
        turn["tool_calls"] = [call | {"id": CALL_ID} for call in calls]
    variables = {}
    if chat.template.thinking_switch:
        variables[chat.template.thinking_switch] = bool(reasoning)
    tools = [_schema(call) for call in calls]
    row = ParsedRow("single", list(history), [[turn]], tools, template_kwargs=variables)
    conversation = chat.conversation([*history, turn], row, set())
    *earlier, last = conversation.turns
    if reasoning:
        # It is added after the turn has been adapted, so that only the template's own notion of reasoning shows.
        last = last | {chat.template.reasoning_key: reasoning}
    try:
        served = chat.per_turn.served.render(conversation.with_turns([*earlier, last]), len(earlier))
    except TemplateLimit:
        return Probe("", "", tools)
    target = served.target
    stop = chat.stops.pattern.search(target)
    if stop:
        target = target[: stop.start()]
    return Probe(served.text[: served.start], target, tools)
