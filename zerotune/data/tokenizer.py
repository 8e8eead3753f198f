"""Load the tokenizer as the run will use and save it."""

import json
from pathlib import Path
from typing import Any

import xxhash

from zerotune.errors import UserError, first_line
from zerotune.options import Options

CONTROL_TOKENS = {True: "<|good|>", False: "<|bad|>"}

# Needs no new token: a turn ends with the tokenizer's own EOS.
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


def added_tokens(options: Options) -> list[str]:
    return [*options.special_tokens, *(CONTROL_TOKENS.values() if options.objective == "csft" else ())]


def _home(options: Options) -> tuple[str, str]:
    if options.tokenizer_name:
        return "--tokenizer_name", options.tokenizer_name
    if options.load_lora_from and (Path(options.load_lora_from) / "tokenizer_config.json").exists():
        return "--load_lora_from", options.load_lora_from  # it may hold added tokens and a template
    return "--model_name", str(options.model_name)


def load_tokenizer(options: Options) -> Any:
    from transformers import AutoTokenizer

    flag, name = _home(options)
    revision = options.model_revision if name == options.model_name else None
    no_files = UserError(f"{flag} {name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=options.trust_remote_code)
    except Exception as error:
        raise (no_files if "backend tokenizer" in str(error) else not_loadable(flag, name, error)) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # from a config alone, some families make an empty one
        raise no_files
    if tokenizer.eos_token_id is None:
        raise UserError(f"the tokenizer of {name} has no EOS token, so an answer could not end. Use --tokenizer_name.")
    if added := added_tokens(options):
        tokenizer.add_tokens(added, special_tokens=True)
    if options.chat_template:
        try:
            tokenizer.chat_template = Path(options.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"--chat_template: cannot read {options.chat_template} as UTF-8 text: {error}") from None
    tokenizer.chat_template = tokenizer.chat_template or DEFAULT_TEMPLATE
    return tokenizer


def fingerprint(tokenizer: Any) -> str:
    """Of all that decides which ids a text gets, and of nothing else, such as the folder's name."""
    tokenizer("")  # a call resets the padding and truncation that a saved tokenizer may carry
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    parts = [rules, tokenizer("a b")["input_ids"], tokenizer.special_tokens_map, tokenizer.chat_template]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())
