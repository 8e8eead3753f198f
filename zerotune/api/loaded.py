"""Whether a loaded model or tokenizer is still what its source has, and a digest of it."""

import contextlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedModel

from zerotune.data.images.processor_class import load_processor
from zerotune.data.tokenizer import fingerprint
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model.source.download import has_weights_here
from zerotune.model.source.layout import SourceLayout
from zerotune.model.source.weights import WeightSource

Weights = Mapping[str, Tensor]
_OF_LOADING = ("transformers_version", "_name_or_path", "_from_model_config", "dtype", "use_cache")
"""These keys of a config say how a model was loaded, and not what it is."""


def _essentials(settings: Json) -> Json:
    kept = {key: value for key, value in settings.items() if key not in _OF_LOADING}
    return {key: _essentials(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _settings_of(config: Any, generation: GenerationConfig | None) -> str:
    parts = [_essentials(config.to_dict()), generation and _essentials(generation.to_diff_dict())]
    return json.dumps(parts, sort_keys=True, default=str)


def _own_settings(model: PreTrainedModel) -> str:
    return _settings_of(model.config, getattr(model, "generation_config", None))


def _has_weights_of(source: WeightSource, skeleton: PreTrainedModel, weights: Weights) -> bool:
    """A model that was loaded in half precision counts as the same, and the run then starts from the stored values."""
    layout = SourceLayout(skeleton, source)
    tied = skeleton.state_dict(keep_vars=True)
    if weights.keys() != tied.keys():
        return False
    # Tensors that are stored as one are near each other in the model, and all at once could double its memory.
    neighbours: dict[str, dict[str, Tensor]] = defaultdict(dict)
    first_names: dict[int, str] = {}
    for name, tensor in weights.items():
        first_name = first_names.setdefault(id(tied[name]), name)
        if name == first_name:
            neighbours[name.rsplit(".", 2)[0]][name] = tensor
        elif not torch.equal(tensor, weights[first_name]):
            return False
    for group in neighbours.values():
        for key, tensor in layout.restore(group).items():
            if key not in source or not torch.equal(source[key].to(tensor.dtype), tensor.cpu()):
                return False
    return True


def is_as_stored(model: PreTrainedModel, weights: Weights, revision: str | None, trusts_code: bool) -> bool:
    """Whether the folder or the cached hub model that it was loaded from has this config and these weights."""
    name = model.name_or_path
    if not name or not has_weights_here(name, revision):
        return False
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusts_code)
    except (OSError, ValueError):
        return False
    with torch.device("meta"):
        skeleton = type(model)._from_config(config)
    generation = getattr(skeleton, "generation_config", None)
    if generation:
        with contextlib.suppress(OSError):
            generation = GenerationConfig.from_pretrained(name, revision=revision)
    if _settings_of(config, generation) != _own_settings(model):
        return False
    return _has_weights_of(WeightSource(name, revision, config, model.dtype), skeleton, weights)


def digest_of_model(model: PreTrainedModel, weights: Weights) -> str:
    """Of its config, and of these of its weights."""
    digest = xxhash.xxh3_64(_own_settings(model).encode())
    for name, tensor in weights.items():
        if tensor.is_meta:
            raise UserError(f"the model's {name} is offloaded, or was never loaded. Pass the model's name instead.")
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest_of_files(part: Any) -> str:
    """Of all that an adapter or a processor saves."""
    digest = xxhash.xxh3_64()
    with tempfile.TemporaryDirectory() as folder:
        part.save_pretrained(folder)
        for file in sorted(Path(folder).glob("*.*")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def is_tokenizer_of(tokenizer: Any, name: str, revision: str | None, trusts_code: bool) -> bool:
    """Whether this model's own tokenizer gives every text the same tokens."""
    try:
        stored = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trusts_code)
    except (OSError, ValueError):
        return False
    return fingerprint(stored) == fingerprint(tokenizer)


def is_processor_of(processor: Any, name: str, revision: str | None, trusts_code: bool) -> bool:
    """Whether this model's own processor has the same chat template, and the same settings for images."""
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusts_code)
        stored = load_processor(name, revision, config.model_type)
    except (OSError, ValueError):
        return False
    has_same_template = stored.chat_template == processor.chat_template
    return bool(has_same_template and stored.image_processor.to_dict() == processor.image_processor.to_dict())
