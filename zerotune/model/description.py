"""What a saved model holds besides its weights."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from zerotune import console, disk
from zerotune.data.corpus import Corpus
from zerotune.data.images.processor import processor_home
from zerotune.data.images.processor_class import PROCESSOR_FILES
from zerotune.data.images.resolution import with_settings
from zerotune.data.served_template import check_saved, with_template
from zerotune.data.tokenizer import padding_id
from zerotune.formats import Json
from zerotune.model.loading.classifier import ADAPTER_HEAD, head_settings
from zerotune.model.loading.load import rope_overrides
from zerotune.model.rope import config as rope
from zerotune.model.rope.stored import ADAPTER_FILE
from zerotune.model.source import side_files
from zerotune.options.resolved import ModelSpec

if TYPE_CHECKING:
    from peft import LoraConfig


def _name_stop_tokens(
    folder: Path,
    config: PreTrainedConfig,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    corpus: Corpus,
    teacher_stops: Sequence[int],
) -> None:
    """Servers differ in where they look: in the generation config, in the model's config or at the tokenizer's EOS."""
    generation = copy.deepcopy(model.generation_config)
    stops = stop_ids(model, tokenizer, corpus, teacher_stops)
    generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    generation.to_json_file(folder / "generation_config.json")  # save_pretrained refuses many real ones.
    if not (corpus.has_chats and corpus.stop_tokens):
        teacher_adds_stops = stops != stop_ids(model, tokenizer, corpus, ())
        if teacher_adds_stops:
            set_eos_ids(config, stops)
        return

    # The end-of-turn token goes first, because some config classes keep only one EOS id.
    end_of_turn = corpus.stop_tokens[0]
    end_of_turn_id = tokenizer.convert_tokens_to_ids(end_of_turn)
    stops = list(dict.fromkeys([end_of_turn_id, *stops]))
    set_eos_ids(config, stops)
    if end_of_turn_id not in _model_stop_ids(model) and corpus.pipeline.encoder.chat.can_be_eos(end_of_turn):
        _set_special_token(folder, "eos_token", end_of_turn)


def _edit_json(file: Path, changes: Json) -> None:
    if file.exists():
        disk.write_json(file, json.loads(file.read_bytes()) | changes)


def _set_special_token(folder: Path, role: str, token: str) -> None:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        _edit_json(folder / name, {role: token})


def suit_tokenizer_to_classifier(folder: Path, tokenizer: PreTrainedTokenizerBase, max_length: int | None) -> None:
    """Make the folder's tokenizer give a pipeline's padded and truncated batches the logits of training."""
    _set_special_token(folder, "pad_token", tokenizer.convert_ids_to_tokens(padding_id(tokenizer)))
    # The pipeline passes no position ids, so padding on the left would shift a text's positions.
    changes: Json = {"padding_side": "right"}
    if max_length:
        changes["model_max_length"] = max_length
    _edit_json(folder / "tokenizer_config.json", changes)


def set_eos_ids(config: PreTrainedConfig, ids: list[int]) -> None:
    """Put the stop tokens into a model's config, or only the first if its class allows no list."""
    text = config.get_text_config()
    text.eos_token_id = ids[0]
    if len(ids) > 1:
        with contextlib.suppress(StrictDataclassError):
            text.eos_token_id = ids


def _files_in(folder: Path) -> dict[str, bytes]:
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            name = path.relative_to(folder).as_posix()
            files[name] = path.read_bytes()
    return files


def _edited_config(stored: Json, source: PreTrainedConfig, config: PreTrainedConfig) -> Json:
    edited = side_files.edited_config(stored, source.to_dict(), config.to_dict())
    if rope.entries(config) == rope.entries(source):
        return edited
    with contextlib.suppress(Exception):  # Each config class raises its own errors.
        reloaded = type(source).from_dict(copy.deepcopy(edited))
        if rope.entries(reloaded) == rope.entries(config):
            return edited
    # The source's older keys cannot express this scaling, such as one of the sliding-window layers.
    return side_files.edited_config(stored, source.to_dict(), config.to_dict(), keeps_rope_format=False)


def write_config(folder: Path, config: PreTrainedConfig, spec: ModelSpec) -> None:
    """Write config.json. The source's is already in the folder, unless it could not be fetched."""
    file = folder / "config.json"
    source = AutoConfig.from_pretrained(spec.name, revision=spec.revision, trust_remote_code=spec.trust_remote_code)
    if file.exists() and source.model_type == config.model_type:
        stored = json.loads(file.read_bytes())
        disk.write_json(file, _edited_config(stored, source, config))
    else:
        vars(config).pop("quantization_config", None)
        config.save_pretrained(folder)


def _warn_if_base_does_not_stop(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, corpus: Corpus) -> None:
    if not (model.can_generate() and corpus.has_chats):
        return
    end_of_turn_ids = tokenizer.convert_tokens_to_ids(list(corpus.stop_tokens[:1]))
    if set(end_of_turn_ids) - set(_model_stop_ids(model)):
        console.notice(
            f"the base model does not stop at {corpus.stop_tokens[0]}, and transformers loads an adapter with its "
            "base's generation config. Use the adapter's generation_config.json, or run `zerotune export --merge`"
        )


def _save(
    folder: Path,
    model: PreTrainedModel,
    spec: ModelSpec,
    adapter: "LoraConfig | None",
    tokenizer: PreTrainedTokenizerBase,
    corpus: Corpus,
    teacher_stops: Sequence[int],
) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    tokenizer = with_template(tokenizer, corpus.served_template.source)
    tokenizer.save_pretrained(folder)
    saved = _files_in(folder)
    files = side_files.of_the_source(spec, tokenizer, saved)
    processor = corpus.pipeline.encoder.images
    if processor or (spec.stored_lora and config.sub_configs):  # A stored adapter may have its own resolution.
        files |= side_files.read_files(*processor_home(spec), PROCESSOR_FILES)
    if processor:
        files = side_files.with_processor_template(files, tokenizer, saved)
    if processor and processor.settings:
        files = with_settings(files, processor.settings)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    has_remote_code = getattr(config, "auto_map", None) and "transformers_modules" in type(model).__module__
    if has_remote_code:
        custom_object_save(model, folder)
    if model.can_generate():
        _name_stop_tokens(folder, config, model, tokenizer, corpus, teacher_stops)
    if spec.classes:
        suit_tokenizer_to_classifier(folder, tokenizer, corpus.spec.options.max_length)
    write_config(folder, config, spec)
    if adapter is not None:
        _warn_if_base_does_not_stop(model, tokenizer, corpus)
        adapter = copy.deepcopy(adapter)
        adapter.inference_mode = True
        adapter.save_pretrained(folder)
        if overrides := rope_overrides(spec):
            disk.write_json(folder / ADAPTER_FILE, overrides)
        if spec.classes:
            disk.write_json(
                folder / ADAPTER_HEAD, head_settings(spec.classes) | {"pad_token_id": padding_id(tokenizer)}
            )


def description_files(
    model: PreTrainedModel,
    spec: ModelSpec,
    adapter: "LoraConfig | None",
    tokenizer: PreTrainedTokenizerBase,
    corpus: Corpus,
    teacher_stops: Sequence[int],
    is_new_run: bool,
) -> dict[str, bytes]:
    """The config, the tokenizer's files and the like, by name. They do not change during a run.

    A new run is refused unless these files give the prompts that it trains with.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with disk.writing(folder):
            _save(folder, model, spec, adapter, tokenizer, corpus, teacher_stops)
            files = _files_in(folder)
        if is_new_run and corpus.served_template.exact:
            saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
            check_saved(corpus.served_template, saved, corpus.pipeline.encoder)
        return files


def _model_stop_ids(model: PreTrainedModel) -> list[int]:
    eos = model.generation_config.eos_token_id
    if eos is None:
        return []
    if isinstance(eos, list):
        return eos
    return [eos]


def stop_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, corpus: Corpus, teacher_stops: Sequence[int]
) -> list[int]:
    """The ids that end generation: those that the data or a teacher teaches, and the model's own.

    The model's own give way to any that the user has named.
    """
    ids: list[int] = []
    if not corpus.spec.options.stop_tokens:
        ids.extend(_model_stop_ids(model))
    ids.append(tokenizer.eos_token_id)
    ids.extend(map(tokenizer.convert_tokens_to_ids, corpus.stop_tokens))
    ids.extend(teacher_stops)
    return list(dict.fromkeys(ids))
