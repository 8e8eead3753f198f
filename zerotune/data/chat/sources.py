"""Where a chat template comes from: a file, the flag's own text, another model, or zerotune."""

import json
import os
from pathlib import Path

from zerotune.errors import UserError

# This template needs no new token, because a turn ends with the tokenizer's own EOS.
DEFAULT_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
CHATML = (
    "{% if bos_token and bos_token not in (eos_token, '<|im_start|>', '<|endoftext|>') %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
HEADINGS_NOTE = "{#- This template writes the instruction prompt that the model was trained on. -#}\n"
"""The template of a model that was trained with Alpaca's headings starts with this."""
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_MAX_TEMPLATE_BYTES = 1 << 20
_MAX_JSON_BYTES = 16 << 20
_FILE_SUFFIXES = (".jinja", ".j2", ".txt", ".json")


def is_text(value: str) -> bool:
    """Whether the value of --chat_template is itself a template."""
    return "{{" in value or "{%" in value


def names_a_missing_file(value: str) -> bool:
    """Whether the value can only be meant as a path, and there is nothing there."""
    # A model's name on the hub has at most one slash.
    looks_like_a_path = value.startswith((".", "/")) or value.count("/") > 1 or value.endswith(_FILE_SUFFIXES)
    return not is_text(value) and looks_like_a_path and not os.path.exists(value)


def read_file(path: str) -> str | dict[str, str]:
    """The template in a Jinja file, or in a chat_template.json or tokenizer_config.json, which may name several."""
    is_json = path.lower().endswith(".json")
    limit = _MAX_JSON_BYTES if is_json else _MAX_TEMPLATE_BYTES
    if os.path.getsize(path) > limit:
        raise UserError(f"--chat_template: {path} is over the limit of {limit:,} bytes. Is it a data file?")
    try:
        text = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"--chat_template: cannot read {path} as UTF-8 text: {error}") from None
    if not is_json:
        return text
    try:
        template = json.loads(text)["chat_template"]
        if isinstance(template, str):
            return template
        return {entry["name"]: entry["template"] for entry in template}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"--chat_template {path} is not a JSON object with a template under 'chat_template'.") from None
