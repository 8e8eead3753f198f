"""Give loaded models and tokenizers a name on disk, from which a run loads its own copy.

One that is still as it was loaded keeps the name of its source. Any other is saved, under a digest of its content.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from filelock import FileLock
from peft import PeftModel, get_peft_model_state_dict
from peft.utils.save_and_load import get_base_model_state_dict
from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from zerotune import console, disk, ownership
from zerotune.api import loaded
from zerotune.api.inputs import kind_of
from zerotune.checkpoint.folder import read_run
from zerotune.data.tokenizer import fingerprint
from zerotune.distributed import patches
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.lora.stored_adapter import is_adapter, with_base_model
from zerotune.model.source.download import has_weights_here
from zerotune.model.source.side_files import beside_the_weights
from zerotune.model.structure import towers
from zerotune.options.resolved import ModelSpec


def checked_model(option: str, model: Any) -> Any:
    """The model without `torch.compile`'s wrapper."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel | PeftModel):
        keyword = option.removesuffix("_name")
        raise UserError(f"{keyword} is {kind_of(model)}. Pass a hub id, a folder, or a model of transformers or peft.")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise UserError("the model has an adapter from add_adapter or load_adapter. Load it as a peft.PeftModel.")
    return model


def trainable_in(model: PreTrainedModel) -> str | None:
    """The value of --trainable that keeps frozen what the caller has frozen. A tower is frozen anyway."""
    in_towers = {id(tensor) for tower in towers.of_images(model).values() for tensor in tower.parameters()}
    trains = {name: tensor.requires_grad for name, tensor in model.named_parameters() if id(tensor) not in in_towers}
    if len(set(trains.values())) < 2:  # A model with nothing to train has only been prepared for inference.
        return None
    names = [name for name, tensor in model.named_parameters() if tensor.requires_grad]
    return f"({'|'.join(map(re.escape, names))})$"


@dataclass(frozen=True)
class Shelf:
    """The folder in which changed objects are saved. An adapter needs its base model for good, so it is the run's."""

    home: Path
    revision: str | None
    trusts_code: bool
    written: list[Path] = field(default_factory=list)

    def _saved(self, kind: str, digest: str, write: Callable[[Path], object]) -> str:
        folder = self.home / f"{ownership.STARTING}{kind}_{digest}"
        # Under a launcher every rank gets here. One of them writes, and the others then find its result.
        with disk.writing(folder):
            self.home.mkdir(parents=True, exist_ok=True)
            with FileLock(self.home / ".starting.lock"):
                if not folder.exists():
                    console.say(f"The {kind} is stored nowhere as it is now, so it is saved to {folder}")
                    partial = disk.temporary_name(folder)
                    write(partial)
                    disk.rename(partial, folder)
                    self.written.append(folder)
        return str(folder)

    def delete_unused(self) -> None:
        """After a refusal, delete what this call has saved, unless it has become part of the run."""
        record = read_run(self.home)
        recorded = json.dumps(record["options"]) if record else ""
        for folder in self.written:
            if folder.name not in recorded:
                shutil.rmtree(folder, ignore_errors=True)

    def _base(self, model: PreTrainedModel, weights: loaded.Weights) -> str:
        source = model.name_or_path
        if loaded.is_as_stored(model, weights, self.revision, self.trusts_code):
            return str(source)

        def write(folder: Path) -> None:
            with patches.state_dict_replaced(model, dict(weights)):
                model.save_pretrained(folder)
            if source and has_weights_here(source, self.revision):
                for name, content in beside_the_weights(source, self.revision).items():
                    (folder / name).write_bytes(content)

        return self._saved("model", loaded.digest_of_model(model, weights), write)

    def _adapter(self, model: PeftModel, base: str) -> str:
        if len(model.peft_config) > 1 or model.get_model_status().merged_adapters:
            raise UserError("the peft model has several adapters, or a merged one. Pass one with a single adapter.")
        [(name, config)] = model.peft_config.items()
        settings = {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
        weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        digest = xxhash.xxh3_64_hexdigest(f"{loaded.digest_of_model(model, weights)} {settings} {base}".encode())

        def write(folder: Path) -> None:
            described = type(config).from_peft_type(**config.to_dict() | {"base_model_name_or_path": base})
            described.save_pretrained(folder)
            save_file({key: tensor.clone() for key, tensor in weights.items()}, folder / "adapter_model.safetensors")

        return self._saved("adapter", digest, write)

    def model(self, model: PreTrainedModel | PeftModel) -> str:
        """A name that an option takes for it. That of an adapter also stands for its base model."""
        if not isinstance(model, PeftModel):
            return self._base(model, model.state_dict())
        base = self._base(model.get_base_model(), get_base_model_state_dict(model))
        return self._adapter(model, str(Path(base).resolve()) if Path(base).is_dir() else base)

    def tokenizer(self, tokenizer: object, model_name: str) -> str | None:
        """A name for --tokenizer_name, or None if it is the model's own."""
        if is_adapter(Path(model_name)) and not Path(model_name, "tokenizer_config.json").exists():
            model_name = with_base_model(ModelSpec(model_name)).name
        if isinstance(tokenizer, ProcessorMixin):
            if not loaded.is_processor_of(tokenizer, model_name, self.revision, self.trusts_code):
                raise UserError(
                    f"the processor differs from that of {model_name}, which is the one that prepares the images. "
                    "Leave it out, and pass max_pixels or chat_template."
                )
            tokenizer = tokenizer.tokenizer
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise UserError(f"tokenizer is {kind_of(tokenizer)}. Pass a hub id, a folder, or one of transformers'.")
        if loaded.is_tokenizer_of(tokenizer, model_name, self.revision, self.trusts_code):
            return None
        return self._saved("tokenizer", fingerprint(tokenizer)[:16], tokenizer.save_pretrained)


def with_names(values: Json, models: Json, tokenizer: object, shelf: Shelf) -> Json:
    """The options, with a name for each of the `models`, by its option, and for the tokenizer if there is one."""
    named = values | {option: shelf.model(model) for option, model in models.items()}
    trained = models.get("model_name")
    if isinstance(trained, PreTrainedModel) and Path(named["model_name"]).is_dir():
        named["model_revision"] = None  # It was the source's.
    if isinstance(trained, PreTrainedModel) and not (values.get("lora_r") or values.get("trainable")):
        named["trainable"] = trainable_in(trained)
    if tokenizer is not None and not named.get("model_name"):
        raise UserError("a tokenizer is passed, but no model. Pass model too.")
    if tokenizer is not None:
        named["tokenizer_name"] = shelf.tokenizer(tokenizer, str(named["model_name"]))
    return named


@contextlib.contextmanager
def off_the_gpu(models: Sequence[torch.nn.Module]) -> Iterator[None]:
    """The caller's weights wait in host memory, because the run plans with the whole GPU."""
    devices = {tensor: tensor.device for model in models for tensor in model.parameters() if tensor.is_cuda}
    try:
        for tensor in devices:
            tensor.data = tensor.data.cpu()
        torch.cuda.empty_cache()
        yield
    finally:
        for tensor, device in devices.items():
            tensor.data = tensor.data.to(device)
