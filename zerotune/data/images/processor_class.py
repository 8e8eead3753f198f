"""Load a model's own processor for images alone, so that it needs neither torchvision nor a video decoder."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

from zerotune.formats import Json

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def stored_settings(name: str, revision: str | None) -> dict[str, Json]:
    """Those of the processor's files that the model has, by name."""
    from transformers.utils import cached_file

    settings = {}
    for file in PROCESSOR_FILES:
        try:
            path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
        except OSError:  # Offline, a file that is not in the cache counts as missing.
            continue
        if path:
            settings[file] = json.loads(Path(path).read_bytes())
    return settings


def _with_pillow_twin(class_name: str) -> Any:
    """A processor may import a helper from its torchvision image processor, which the Pillow one has too."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    family = class_name.removesuffix("Processor").lower()
    if family not in PROCESSOR_MAPPING_NAMES:
        raise ImportError(f"{class_name} needs torchvision")
    package = f"transformers.models.{family}"
    twin = f"{package}.image_processing_{family}"
    sys.modules[twin] = importlib.import_module(f"{package}.image_processing_pil_{family}")
    try:
        return getattr(importlib.import_module(f"{package}.processing_{family}"), class_name)
    finally:
        del sys.modules[twin]


def _class_of(settings: dict[str, Json], model_type: str) -> Any:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

    names = [file.get("processor_class") for file in settings.values()]
    name = next(filter(None, names), PROCESSOR_MAPPING_NAMES.get(model_type))
    found = name and processor_class_from_name(name)
    if not found:
        raise ValueError(f"transformers has no class {name or 'for it'}")
    if getattr(found, "is_dummy", False):  # transformers puts this in place of a class whose packages are missing.
        return _with_pillow_twin(name)
    return found


def load_processor(name: str, revision: str | None, model_type: str, **parts: object) -> Any:
    """What `AutoProcessor` gives, with an empty part for video. `parts` take the place of the stored ones."""
    from transformers.video_processing_utils import VideoProcessorMixin

    own = _class_of(stored_settings(name, revision), model_type)
    if "video_processor" in own.get_attributes():
        parts["video_processor"] = VideoProcessorMixin()
    # The check of the parts' classes looks among the video processors, which fails without torchvision.
    unchecked: Any = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked.from_pretrained(name, revision=revision, **parts)
