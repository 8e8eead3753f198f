"""The source's config, tokenizer and processor files, edited only where training has changed something.

transformers would write them in its newest format, which older versions and other programs misread.
"""

import fnmatch
import functools
import json
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import PreTrainedTokenizerBase

from zerotune import console, disk
from zerotune.data.images.processor_class import PROCESSOR_FILES
from zerotune.data.tokenizer import as_stored
from zerotune.errors import first_line
from zerotune.formats import Json
from zerotune.model.rope.config import PARAMETERS
from zerotune.model.rope.stored import in_current_format, in_stored_format
from zerotune.model.source.download import is_hub_id
from zerotune.options.resolved import ModelSpec

_OF_THE_MODEL = ("config.json", "*processor_config.json", "LICENSE*", "NOTICE*")
_OF_THE_VOCABULARY = (
    "tokenizer_config.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
_OF_THE_TEMPLATE = ("chat_template.jinja", "chat_template.json")
_NOT_FROM_TRAINING = ("transformers_version", "_name_or_path", "dtype", "use_cache")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def _snapshot(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path | None:
    """The cached folder of a hub model, with as many of these files as can be had. The first is a plain name."""
    download = functools.partial(snapshot_download, name, revision=revision, allow_patterns=[*patterns])
    try:
        with disable_progress_bars():  # The files are small, and a notebook would show four bars for them.
            # Without the hub, a download may return whatever happens to be cached. A dry run then raises.
            download(dry_run=True)
            return Path(download())
    except Exception as error:
        if "LICENSE*" in patterns:  # Loading has already cached the files of the config and of the tokenizer.
            console.notice(
                f"the export may lack the processor and license files of {name}, which `zerotune export` adds once "
                f"the hub can be reached: {first_line(error.__cause__ or error)}"
            )
    cached = try_to_load_from_cache(name, patterns[0], revision=revision)
    if not isinstance(cached, str):  # It is a marker object if the file is known not to exist.
        return None
    return Path(cached).parent


def read_files(name: str, revision: str | None, patterns: tuple[str, ...]) -> dict[str, bytes]:
    """The files of a folder or a hub model whose names match. Offline, they are those that are cached."""
    folder: Path | None = Path(name)
    if not Path(name).is_dir():
        folder = _snapshot(name, revision, patterns)
    if folder is None:
        return {}
    files = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns):
            files[path.name] = path.read_bytes()
    return files


def edited_config(stored: Json, before: Json, after: Json, keeps_rope_format: bool = True) -> Json:
    """Apply to a stored config the changes from `before` to `after`, which are as transformers has parsed it."""
    edited = {key: value for key, value in stored.items() if key != "quantization_config"}
    for key, value in after.items():
        if key in _NOT_FROM_TRAINING or key == "quantization_config" or value == before.get(key):
            continue
        is_sub_config = isinstance(value, dict) and "model_type" in value
        if key == PARAMETERS and keeps_rope_format:
            edited = in_stored_format(edited, before.get(key) or {}, value)
        elif key == PARAMETERS:
            edited = in_current_format(edited, value)
        elif not is_sub_config:
            edited[key] = value
        elif isinstance(stored.get(key), dict):
            edited[key] = edited_config(stored[key], before[key], value, keeps_rope_format)
        else:  # An older format has the text model's keys at the top.
            edited = edited_config(edited, before[key], value, keeps_rope_format)
    return edited


def with_dtype(config: Json, dtype: str) -> Json:
    """The config with this dtype under whichever names it has for it, also in its parts."""
    edited = dict(config)
    for key, part in config.items():
        if isinstance(part, dict) and not part.keys().isdisjoint(_DTYPE_KEYS):
            edited[key] = with_dtype(part, dtype)
    present_keys = [key for key in _DTYPE_KEYS if key in config]
    for key in present_keys or ["dtype"]:
        edited[key] = dtype
    return edited


def _code_patterns(spec: ModelSpec, pattern: str) -> tuple[str, ...]:
    """Python files are copied only from a model whose code the user trusts."""
    return (pattern,) if spec.trust_remote_code else ()


def _tokenizer_files(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, saved: dict[str, bytes]) -> dict[str, bytes]:
    """The source's tokenizer files, with the run's chat template and added tokens. `saved` fills any gaps."""
    source_name, revision, original = as_stored(spec)
    code = _code_patterns(spec, "tokenization_*.py")
    files = read_files(source_name, revision, (*_OF_THE_VOCABULARY, *_OF_THE_TEMPLATE, *code))
    if "tokenizer_config.json" not in files:
        return files | saved

    # Only keys that the source's config has are changed, so that it stays in its own format.
    config = json.loads(files["tokenizer_config.json"])
    changes: Json = {}
    if original.chat_template != tokenizer.chat_template:
        for name in _OF_THE_TEMPLATE:
            files.pop(name, None)
        files |= {name: content for name, content in saved.items() if name.endswith(".jinja")}
        if "chat_template" in config:
            changes["chat_template"] = tokenizer.chat_template
    if original.added_tokens_decoder != tokenizer.added_tokens_decoder:
        if "tokenizer.json" not in saved:
            return files | saved
        files["tokenizer.json"] = saved["tokenizer.json"]
        if "added_tokens_decoder" in config:
            added = tokenizer.added_tokens_decoder
            changes["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added.items()}
        if "added_tokens.json" in files:
            new = {token: index for token, index in tokenizer.get_added_vocab().items() if index >= len(original)}
            files["added_tokens.json"] = disk.as_json(json.loads(files["added_tokens.json"]) | new)
    if changes:
        files["tokenizer_config.json"] = disk.as_json(config | changes)
    return saved | files


def of_the_source(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, saved: dict[str, bytes]) -> dict[str, bytes]:
    """The source's files by name, with the run's tokenizer. `saved` is what `tokenizer.save_pretrained` writes."""
    code = _code_patterns(spec, "*.py")
    model_files = read_files(spec.name, spec.revision, (*_OF_THE_MODEL, *code))
    return model_files | _tokenizer_files(spec, tokenizer, saved)


def beside_the_weights(name: str, revision: str | None) -> dict[str, bytes]:
    """The files that a model's `save_pretrained` leaves out: its tokenizer, processor and license."""
    files = read_files(name, revision, (*_OF_THE_MODEL, *_OF_THE_VOCABULARY, *_OF_THE_TEMPLATE))
    files.pop("config.json", None)
    return files


def with_processor_template(
    files: dict[str, bytes], tokenizer: PreTrainedTokenizerBase, saved: dict[str, bytes]
) -> dict[str, bytes]:
    """The files, such that a processor gets the tokenizer's template.

    A processor never reads tokenizer_config.json for it, and prefers its own two files to chat_template.jinja.
    """
    files = files | {name: content for name, content in saved.items() if name == "chat_template.jinja"}
    for name in ("chat_template.json", "processor_config.json"):
        stored = json.loads(files.get(name, b"{}"))
        if stored.get("chat_template", tokenizer.chat_template) != tokenizer.chat_template:
            files[name] = disk.as_json(stored | {"chat_template": tokenizer.chat_template})
    return files


def add_missing(target: Path, name: str, revision: str | None) -> None:
    """Add a hub model's processor and license files to an export that lacks them."""
    is_on_the_hub = revision is not None or (is_hub_id(name) and try_to_load_from_cache(name, "config.json"))
    if not is_on_the_hub:  # A folder that is gone may have a name that looks like a hub id.
        return
    for file, content in read_files(name, revision, _OF_THE_MODEL).items():
        if not (target / file).exists():
            (target / file).write_bytes(content)


def for_a_merge(spec: ModelSpec, *others: str) -> dict[str, bytes]:
    """The files of a stored adapter's base model. The tokenizer, processor and `others` are the adapter's, if any."""
    of_tokenizer = (*_OF_THE_VOCABULARY, *_OF_THE_TEMPLATE)
    code = _code_patterns(spec, "*.py")
    base_files = read_files(spec.name, spec.revision, (*_OF_THE_MODEL, *others, *code))
    adapter_files = read_files(str(spec.stored_lora), None, (*of_tokenizer, *PROCESSOR_FILES, *others))
    if "tokenizer_config.json" not in adapter_files:
        base_files |= read_files(spec.name, spec.revision, of_tokenizer)
    return base_files | adapter_files
