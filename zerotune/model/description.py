"""What a saved model holds besides its weights."""

import copy
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from zerotune import disk

if TYPE_CHECKING:
    from peft import LoraConfig


def _save(
    folder: Path,
    model: PreTrainedModel,
    adapter: "LoraConfig | None",
    tokenizer: PreTrainedTokenizerBase,
    stop_token: str | None,
) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    if getattr(config, "auto_map", None) and "transformers_modules" in type(model).__module__:
        folder.mkdir(parents=True, exist_ok=True)
        custom_object_save(model, folder)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if adapter is not None:
        adapter = copy.deepcopy(adapter)
        adapter.inference_mode = True
        adapter.save_pretrained(folder)
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        stops = stop_ids(model, tokenizer, stop_token)
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
        generation.to_json_file(folder / "generation_config.json")  # save_pretrained refuses many real ones.


def description_files(
    model: PreTrainedModel, adapter: "LoraConfig | None", tokenizer: PreTrainedTokenizerBase, stop_token: str | None
) -> dict[str, bytes]:
    """The config, the tokenizer's files and the like, by name. They do not change during a run."""
    with tempfile.TemporaryDirectory() as name, disk.writing(folder := Path(name)):
        _save(folder, model, adapter, tokenizer, stop_token)
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stop_token: str | None) -> list[int]:
    """The ids that end generation: the model's own, and those that training teaches it to end with."""
    own = model.generation_config.eos_token_id
    taught = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(stop_token) if stop_token else None]
    return list(
        dict.fromkeys(token for token in [*(own if isinstance(own, list) else [own]), *taught] if token is not None)
    )
