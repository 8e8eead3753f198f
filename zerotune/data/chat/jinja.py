"""Chat templates for an export, which do in Jinja what zerotune has done to the rows in Python."""

from collections.abc import Mapping

from zerotune.data.chat.adapt import TOOLS_HEADING, Adaptation
from zerotune.data.chat.sources import HEADINGS_NOTE
from zerotune.data.chat.template import REASONING_KEYS

INPUT_STARTS = (None, "first", "last")
"""At which of a message's blank lines Alpaca's input starts, if at any."""

_TEXT_OF = """\
{%- macro text_of(message) -%}
    {%- if message.content is string -%}
        {{- message.content -}}
    {%- elif message.content -%}
        {%- for part in message.content -%}{{- part.text -}}{%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
"""
_HEADINGS = """\
{%- for message in messages -%}
    {%- set text = text_of(message) -%}
    {%- if message.role == 'system' -%}
        {{- text + '\\n\\n' -}}
    {%- elif message.role == 'assistant' -%}
        {{- text + (eos_token if loop.last else '\\n\\n') -}}
    {%- else -%}
        {%- if message.input is defined -%}
            {%- set text = text + ('\\n\\n### Input:\\n' + message.input if message.input else '') -%}
SPLIT\
        {%- endif -%}
        {{- '### Instruction:\\n' + text + '\\n\\n### Response:\\n' -}}
    {%- endif -%}
{%- endfor -%}
"""
_SPLIT = """\
        {%- elif '\\n\\n### Input:\\n' not in text and loop.index >= messages | length - 1 -%}
            {%- set text = text.METHOD('\\n\\n', 1) | join('\\n\\n### Input:\\n') -%}
"""
_CALLS_AS_TEXT = """\
    {%- if message.tool_calls -%}
        {%- set lines = namespace(all=[text_of(message)] | select | list) -%}
        {%- for call in message.tool_calls -%}
            {%- set function = call.function or call -%}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson -%}
            {%- set line = '{"name": ' + function.name | tojson + ', "arguments": ' + arguments + '}' -%}
            {%- set lines.all = lines.all + [line] -%}
        {%- endfor -%}
        {%- set others = dict(message.items() | rejectattr('0', 'eq', 'tool_calls') | list) -%}
        {%- set message = dict(others, content=lines.all | join('\\n')) -%}
    {%- endif -%}
"""
_ARGUMENTS_AS_TEXT = """\
    {%- if message.tool_calls -%}
        {%- set calls = namespace(all=[]) -%}
        {%- for call in message.tool_calls -%}
            {%- set arguments = call.function.arguments -%}
            {%- set text = arguments if arguments is string else arguments | tojson -%}
            {%- set function = dict(call.function, arguments=text) -%}
            {%- set calls.all = calls.all + [dict(call, function=function)] -%}
        {%- endfor -%}
        {%- set message = dict(message, tool_calls=calls.all) -%}
    {%- endif -%}
"""
_RESULTS_AS_TEXT = """\
    {%- if message.role == 'tool' -%}
        {%- set message = {'role': 'user', 'content': message.content} -%}
    {%- endif -%}
"""
_REASONING = """\
    {%- set reasoning = REASONING -%}
    {%- if message.role == 'assistant' and reasoning is string and reasoning -%}
        {%- set message = dict(message, CHANGE) -%}
    {%- endif -%}
"""
_CALLS_IN_SEQUENCE = """\
{%- set sequence = namespace(messages=[], next=0) -%}
{%- for message in messages -%}
    {%- set calls = message.tool_calls or [] -%}
    {%- set results = messages[loop.index : loop.index + calls | length] | selectattr('role', 'eq', 'tool') | list -%}
    {%- if calls | length > 1 and results | length == calls | length -%}
        {%- for call in calls -%}
            {%- set turn = dict(message if loop.first else {'role': 'assistant', 'content': ''}, tool_calls=[call]) -%}
            {%- set own = results | selectattr('tool_call_id', 'eq', call.id or '') | list -%}
            {%- set sequence.messages = sequence.messages + [turn, own[0] if own else results[loop.index0]] -%}
        {%- endfor -%}
        {%- set sequence.next = loop.index + calls | length -%}
    {%- elif loop.index0 >= sequence.next -%}
        {%- set sequence.messages = sequence.messages + [message] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = sequence.messages -%}
"""
_SYSTEM_PROMPT = """\
{%- if messages[0].role != 'system' -%}
    {%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages -%}
{%- endif -%}
"""
_SCHEMAS_AS_TEXT = """\
{%- if tools -%}
    {%- set functions = namespace(all=[]) -%}
    {%- for tool in tools -%}{%- set functions.all = functions.all + [tool.function or tool] -%}{%- endfor -%}
    {%- set listing = HEADING + functions.all | tojson -%}
    {%- if messages[0].role == 'system' -%}
        {%- set system = dict(messages[0], content=text_of(messages[0]) + '\\n\\n' + listing) -%}
        {%- set messages = [system] + messages[1:] -%}
    {%- else -%}
        {%- set messages = [{'role': 'system', 'content': listing}] + messages -%}
    {%- endif -%}
    {%- set tools = none -%}
{%- endif -%}
"""
_SYSTEM_FOLDED = """\
{%- if messages | length > 1 and messages[0].role == 'system' and messages[1].role == 'user' -%}
    {%- set opening = text_of(messages[0]) + '\\n\\n' -%}
    {%- set own = messages[1].content -%}
    {%- set has_image = own is not string and own | selectattr('type', 'in', ['image', 'image_url']) | list -%}
    {%- set question = [{'type': 'text', 'text': opening}] + own if has_image else opening + text_of(messages[1]) -%}
    {%- set messages = [dict(messages[1], content=question)] + messages[2:] -%}
{%- endif -%}
"""
_TYPED_PARTS = """\
{%- set typed = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content -%}
    {%- set typed.messages = typed.messages + [dict(message, content=parts)] -%}
{%- endfor -%}
{%- set messages = typed.messages -%}
"""
_PREAMBLE_NOTE = "{#- These lines prepare a conversation as it was prepared for training. -#}\n"
# Unlike the tags above, the last one must not strip whitespace from the template that follows it.
_END_OF_PREAMBLE = "{#- The model's own template follows. #}\n"


def with_headings(opening: str, input_starts: str | None) -> str:
    """The template that writes Alpaca's prompt, after the text `opening`. A message may have its `input` as a key."""
    split = ""
    if input_starts:
        split = _SPLIT.replace("METHOD", "split" if input_starts == "first" else "rsplit")
    return HEADINGS_NOTE + _TEXT_OF + f"{{{{- {opening!r} -}}}}\n" + _HEADINGS.replace("SPLIT", split)


def defaults(variables: Mapping[str, object]) -> str:
    """Lines that give variables these values, unless a request sets them."""
    lines = ""
    for name, value in variables.items():
        if name.isidentifier():
            # Jinja reads Python's spelling of JSON values.
            lines += (
                f"{{%- if {name} is not defined or {name} is none -%}}{{%- set {name} = {value!r} -%}}{{%- endif -%}}\n"
            )
    return lines


def _for_each_message(adaptation: Adaptation) -> str:
    lines = ""
    if not adaptation.knows_calls:
        lines += _CALLS_AS_TEXT
    elif adaptation.arguments_as_text:
        lines += _ARGUMENTS_AS_TEXT
    if not adaptation.knows_results:
        lines += _RESULTS_AS_TEXT
    change = f"{adaptation.reasoning_key}=reasoning"
    if not adaptation.knows_reasoning:
        change = "content='<think>\\n' + reasoning | trim + '\\n</think>\\n\\n' + text_of(message)"
    reasoning = " or ".join(f"message.{key}" for key in REASONING_KEYS)
    lines += _REASONING.replace("REASONING", reasoning).replace("CHANGE", change)
    return (
        "{%- set prepared = namespace(messages=[]) -%}\n"
        "{%- for message in messages -%}\n"
        f"{lines}"
        "    {%- set prepared.messages = prepared.messages + [message] -%}\n"
        "{%- endfor -%}\n"
        "{%- set messages = prepared.messages -%}\n"
    )


def rewriting(adaptation: Adaptation, system_prompt: str | None, needs_typed_parts: bool) -> str:
    """Lines that rewrite `messages` and `tools` as `Adaptation.apply` does."""
    lines = _TEXT_OF
    if system_prompt:
        lines += _SYSTEM_PROMPT.replace("SYSTEM", repr(system_prompt))
    if not adaptation.knows_parallel_calls:
        lines += _CALLS_IN_SEQUENCE
    lines += _for_each_message(adaptation)
    if not adaptation.knows_schemas:
        lines += _SCHEMAS_AS_TEXT.replace("HEADING", repr(TOOLS_HEADING))
    if not adaptation.knows_system:
        lines += _SYSTEM_FOLDED
    if needs_typed_parts:
        lines += _TYPED_PARTS
    return lines


def after_preamble(lines: str, template: str) -> str:
    """The template, with these lines before it if there are any."""
    if not lines:
        return template
    return _PREAMBLE_NOTE + lines + _END_OF_PREAMBLE + template
