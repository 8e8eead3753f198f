"""Load the tokenizer as the run will use and save it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from zerotune.errors import UserError, first_line
from zerotune.options.resolved import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# This template needs no new token, because a turn ends with the tokenizer's own EOS.
DEFAULT_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def not_loadable(flag: str, name: str, error: Exception) -> UserError:
    """Why a model's config or tokenizer did not load, with the fix."""
    text = str(error)
    if "trust_remote_code" in text:
        return UserError(f"{flag} {name} comes with its own Python code. If you trust it, pass --trust_remote_code.")
    if (Path(name) / "manifest.json").exists():
        return UserError(f"{flag} {name} is a checkpoint. Make a model of it with: zerotune export {name} FOLDER")
    if Path(name).is_dir():
        return UserError(f"{flag} {name} cannot be loaded: {first_line(error)}")
    return UserError(
        f"{flag} {name} is not a folder here, and cannot be loaded from the hub. Check the name and the revision; "
        f"for a gated model, run `hf auth login`. ({first_line(error)})"
    )


def _home(spec: ModelSpec) -> tuple[str, str]:
    if spec.tokenizer_name:
        return "--tokenizer_name", spec.tokenizer_name
    if spec.stored_lora and (Path(spec.stored_lora) / "tokenizer_config.json").exists():
        return "--load_lora_from", spec.stored_lora  # It may hold added tokens and a template.
    return spec.flag, spec.name


def load_tokenizer(spec: ModelSpec) -> "PreTrainedTokenizerBase":
    """The tokenizer with the added tokens and the chat template that the run uses."""
    from transformers import AutoTokenizer

    flag, name = _home(spec)
    revision = spec.revision if name == spec.name else None
    no_files = UserError(f"{flag} {name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=spec.trust_remote_code)
    except Exception as error:
        raise (no_files if "backend tokenizer" in str(error) else not_loadable(flag, name, error)) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # Some families make an empty one from a config.
        raise no_files
    if tokenizer.eos_token_id is None:
        raise UserError(f"the tokenizer of {name} has no EOS token, so an answer could not end. Use --tokenizer_name.")
    if added := list(spec.added_tokens):
        tokenizer.add_tokens(added, special_tokens=True)
    if spec.chat_template:
        try:
            tokenizer.chat_template = Path(spec.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"--chat_template: cannot read {spec.chat_template} as UTF-8 text: {error}") from None
    tokenizer.chat_template = tokenizer.chat_template or DEFAULT_TEMPLATE
    return tokenizer


def fingerprint(tokenizer: "PreTrainedTokenizerBase") -> str:
    """A digest of all that decides which ids a text gets. The folder's name is not part of it."""
    tokenizer("")  # A call resets the padding and truncation that a saved tokenizer may carry.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    parts = [rules, tokenizer("a b")["input_ids"], tokenizer.special_tokens_map, tokenizer.chat_template]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())
