"""Chat templates that print today's date, such as Llama 3.2's, would give other tokens every day."""

import datetime
import functools
import json
import re

_STRFTIME_DIRECTIVE = re.compile("%[-_^]?[A-Za-z]")


def prints_date(template: object) -> bool:
    """Whether the chat template reads the clock."""
    return "strftime_now" in str(template)


@functools.cache
def on_date(template: str, date: datetime.date) -> str:
    """The template with its clock stopped at the start of this day.

    transformers passes only plain data into a template, so its `strftime_now` is shadowed by a macro.
    """
    replacements = ""
    for directive in dict.fromkeys(_STRFTIME_DIRECTIVE.findall(template)):
        # A JSON string is also a Jinja string literal.
        replacements += f".replace({json.dumps(directive)}, {json.dumps(date.strftime(directive))})"
    # The environment trims the newline after a tag, so the template begins on a line of its own, as it did.
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n" + template
