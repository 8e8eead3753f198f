"""Load the tokenizer as the run will use and save it."""

import contextlib
import difflib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from zerotune.data.chat import sources
from zerotune.data.chat.runaway import limited_work
from zerotune.data.images.processor import processor_template
from zerotune.errors import UserError, first_line
from zerotune.options.resolved import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TAG = re.compile(r"([<\[])/?(\w+[>\]])")
"""An opening or closing tag. The groups of </think> are "<" and "think>"."""


def not_loadable(flag: str, name: str, error: Exception) -> UserError:
    """Why a model's config or tokenizer did not load, with the fix."""
    text = str(error)
    if "trust_remote_code" in text:
        return UserError(f"{flag} {name} comes with its own Python code. If you trust it, pass --trust_remote_code.")
    if Path(name).is_dir():
        return UserError(f"{flag} {name} cannot be loaded: {first_line(error)}")
    return UserError(
        f"{flag} {name} is not a folder here, and cannot be loaded from the hub. Check the name and the revision; "
        f"for a gated model, run `hf auth login`. ({first_line(error)})"
    )


def _home(spec: ModelSpec) -> tuple[str, str]:
    """The flag that names the tokenizer's source, and that name."""
    if spec.tokenizer_name:
        return "--tokenizer_name", spec.tokenizer_name
    if spec.stored_lora and (Path(spec.stored_lora) / "tokenizer_config.json").exists():
        return "--load_lora_from", spec.stored_lora  # It may hold added tokens and a template.
    return spec.flag, spec.name


def _revision(name: str, spec: ModelSpec) -> str | None:
    if name == spec.name:
        return spec.revision
    return spec.pinned(name)


def _from_pretrained(flag: str, name: str, spec: ModelSpec) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    revision = _revision(name, spec)
    no_files = UserError(f"{flag} {name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=spec.trust_remote_code)
    except Exception as error:
        if "backend tokenizer" in str(error):
            raise no_files from None
        raise not_loadable(flag, name, error) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # Some families make an empty one from a config.
        raise no_files
    return tokenizer


def _is_half_of_a_tag_pair(token: str, tokens: set[str]) -> bool:
    tag = _TAG.fullmatch(token)
    if not tag:
        return False
    bracket, rest = tag.groups()
    return bracket + rest in tokens and f"{bracket}/{rest}" in tokens


def _add_tokens(tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[str]) -> None:
    """A pair of tags, such as <think> and </think>, is not made special: servers parse it out of the decoded text."""
    from transformers import AddedToken

    was_special = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
    all_tokens = {*tokens, *was_special}
    for token in tokens:
        is_special = was_special.get(token) or not _is_half_of_a_tag_pair(token, all_tokens)
        tokenizer.add_tokens(AddedToken(token, special=is_special, normalized=False), special_tokens=is_special)


def _borrow_template(tokenizer: "PreTrainedTokenizerBase", name: str, spec: ModelSpec) -> None:
    """Take another model's chat template, and those of its added tokens that the template writes."""
    other = _from_pretrained("--chat_template", name, spec)
    if not other.chat_template:
        raise UserError(f"--chat_template {name} is a model without a chat template.")
    tokenizer.chat_template = other.chat_template
    # A template may build a token from its parts, as '<|' + role + '|>', so it is also run.
    turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant")]
    written = str(other.chat_template)
    for probe in (turns, turns[1:]):  # Some templates refuse a system turn.
        with contextlib.suppress(Exception):  # A template may raise anything.
            written += tokenizer.apply_chat_template(probe, tokenize=False)
    existing = tokenizer.get_added_vocab()
    missing = []
    for token in other.added_tokens_decoder.values():
        if token.content.strip() and token.content in written and token.content not in existing:
            missing.append(token)
    tokenizer.add_tokens(missing)


def _set_template(tokenizer: "PreTrainedTokenizerBase", value: str, spec: ModelSpec) -> None:
    if os.path.exists(value) and not os.path.isdir(value):
        tokenizer.chat_template = sources.read_file(value)
    elif sources.is_text(value):
        tokenizer.chat_template = value
    elif value.lower() == "chatml":
        tokenizer.chat_template = sources.CHATML
        existing = tokenizer.get_added_vocab()
        _add_tokens(tokenizer, [token for token in sources.CHATML_TOKENS if token not in existing])
    else:
        _borrow_template(tokenizer, value, spec)


def as_stored(spec: ModelSpec) -> tuple[str, str | None, "PreTrainedTokenizerBase"]:
    """The name and revision of the tokenizer's source, and the tokenizer without the run's changes."""
    flag, name = _home(spec)
    return name, _revision(name, spec), _from_pretrained(flag, name, spec)


def load_tokenizer(spec: ModelSpec) -> "PreTrainedTokenizerBase":
    """The tokenizer with the added tokens and the chat template that the run uses."""
    flag, name = _home(spec)
    tokenizer = _from_pretrained(flag, name, spec)
    if tokenizer.eos_token_id is None and tokenizer.mask_token_id is not None:
        raise UserError(
            f"{flag} {name} has the tokenizer of an encoder-only model such as BERT, with a mask token and no EOS. "
            "Only decoder-only language models, such as Qwen or Llama, can be trained, also as classifiers."
        )
    if tokenizer.eos_token_id is None:
        raise UserError(f"the tokenizer of {name} has no EOS token, so an answer could not end. Use --tokenizer_name.")
    _add_tokens(tokenizer, spec.added_tokens)
    if spec.chat_template:
        _set_template(tokenizer, spec.chat_template, spec)
    elif spec.loading.reads_images:
        tokenizer.chat_template = processor_template(spec) or tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template or sources.DEFAULT_TEMPLATE
    return tokenizer


def padding_id(tokenizer: "PreTrainedTokenizerBase") -> int:
    """The token that a score head takes for padding."""
    if tokenizer.pad_token_id is None:
        return int(tokenizer.eos_token_id)
    return int(tokenizer.pad_token_id)


def has_own_template(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """False if `load_tokenizer` had to supply the plain template. A model that was saved with that one has its own."""
    # This tests identity, since a template that was read from a file is another object even if its text is the same.
    return bool(tokenizer.chat_template) and tokenizer.chat_template is not sources.DEFAULT_TEMPLATE


def writes_headings(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether the chat template is the one that an export gets if it was trained with Alpaca's headings."""
    return sources.HEADINGS_NOTE in str(tokenizer.chat_template)


def template_writes_bos(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether the model's chat template starts a text with the BOS, and does not use it to open every turn."""
    bos = tokenizer.bos_token
    if not bos or bos == tokenizer.eos_token or tokenizer.chat_template in (sources.DEFAULT_TEMPLATE, sources.CHATML):
        return False
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    text = ""
    with contextlib.suppress(Exception), limited_work():  # A broken template does not stop a run on strings.
        text = tokenizer.apply_chat_template(turns, tokenize=False)
    return text.startswith(bos) and text.count(bos) == 1


def _configured_stop_ids(name: str, revision: str | None) -> list[int] | None:
    from transformers.utils import cached_file

    for file in ("generation_config.json", "config.json"):
        with contextlib.suppress(OSError, ValueError):  # Loading the model reports a file that cannot be read.
            path = cached_file(name, file, revision=revision)
            config = json.loads(Path(path or "").read_bytes())
            text_config = config.get("text_config", {})  # A multimodal model nests its language model's settings.
            ids = config.get("eos_token_id", text_config.get("eos_token_id"))
            if isinstance(ids, list):
                return ids
            if ids is not None:
                return [ids]
    return None


def model_stop_tokens(spec: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> tuple[str, ...]:
    """The stop tokens of the model's generation config. An id that is ordinary text for this tokenizer is left out."""
    ids = None
    if spec.stored_lora:
        ids = _configured_stop_ids(spec.stored_lora, spec.pinned(spec.stored_lora))
    if not ids:
        ids = _configured_stop_ids(spec.name, spec.revision) or []
    added = tokenizer.added_tokens_decoder
    return tuple(added[token_id].content for token_id in ids if token_id in added)


def check_stop_tokens(tokens: Sequence[str], tokenizer: "PreTrainedTokenizerBase") -> None:
    """Refuse a stop token that the tokenizer may split, or merge with its neighbours."""
    for token in tokens:
        added = tokenizer.get_added_vocab()
        if token in added:
            continue
        advice = "Add"
        close = difflib.get_close_matches(token, added, n=1, cutoff=0.85)
        if close:
            advice = f"Did you mean {close[0]}? If not, add"
        raise UserError(
            f"--stop_tokens {token} is not one of the tokenizer's added tokens. {advice} it with --special_tokens."
        )


def fingerprint(tokenizer: "PreTrainedTokenizerBase") -> str:
    """A digest of all that decides which ids a text gets. The folder's name is not part of it."""
    tokenizer("")  # A call resets the padding and truncation that a saved tokenizer may carry.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    parts = [
        rules,
        tokenizer("a b")["input_ids"],
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        has_own_template(tokenizer),
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())
