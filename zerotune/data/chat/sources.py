"""Where a chat template comes from: a file, the flag's own text, another model, or zerotune."""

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
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")


def is_text(value: str) -> bool:
    """Whether the value of --chat_template is itself a template."""
    return "{{" in value or "{%" in value


def names_a_missing_file(value: str) -> bool:
    """Whether the value can only be meant as a path, and there is nothing there."""
    looks_like_a_path = (
        value.startswith((".", "/")) or value.count("/") > 1 or value.endswith((".jinja", ".j2", ".txt"))
    )
    return not is_text(value) and looks_like_a_path and not os.path.exists(value)


def read_file(path: str) -> str:
    """The template in a Jinja file."""
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"--chat_template: cannot read {path} as UTF-8 text: {error}") from None
