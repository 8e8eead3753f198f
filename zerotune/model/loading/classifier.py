"""A classifier's classes: in a model's config, and in a file beside an adapter."""

import json
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from zerotune.data.tokenizer import not_loadable
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.model.lora import stored_adapter
from zerotune.options.resolved import ModelSpec

ADAPTER_HEAD = "head_config.json"
"""What a classifier's adapter changes in its base's config, as arguments of `from_pretrained`."""


def head_settings(classes: Sequence[str]) -> Json:
    """The entries of a config that give its model one output for each class."""
    return {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
        "problem_type": "single_label_classification",
    }


def has_stored_head(config: PreTrainedConfig) -> bool:
    """Whether the config is that of a checkpoint with a score head."""
    return any("ForSequenceClassification" in name for name in config.architectures or ())


def _named_by_adapter(spec: ModelSpec) -> tuple[str, ...]:
    name = str(spec.stored_lora)
    try:
        path = cached_file(name, ADAPTER_HEAD, revision=spec.pinned(name))
    except (OSError, ValueError):  # If the adapter itself cannot be read, loading it reports that.
        return ()
    try:
        names = json.loads(Path(path or "").read_bytes())["id2label"]
        return tuple(str(names[str(index)]) for index in range(len(names)))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"the {ADAPTER_HEAD} of the adapter {name} cannot be read: {first_line(error)}") from None


def _of_the_base(spec: ModelSpec) -> tuple[str, ...]:
    try:
        config = AutoConfig.from_pretrained(spec.name, revision=spec.revision, trust_remote_code=spec.trust_remote_code)
    except Exception as error:
        raise not_loadable(spec.flag, spec.name, error) from None
    if not has_stored_head(config):
        return ()
    return tuple(str(name) for _, name in sorted(config.id2label.items()))


def stored_classes(spec: ModelSpec) -> tuple[str, ...]:
    """A name for each output of the score head that the spec's weights hold. A reward model has one, and an LM none."""
    if spec.stored_lora and (named := _named_by_adapter(spec)):
        return named
    if spec.random_init:
        return ()
    of_the_base = _of_the_base(spec)
    if of_the_base or not spec.stored_lora:
        return of_the_base
    for key, tensor in stored_adapter.headers(spec).items():
        if key.endswith(".score.weight"):  # peft stores the head, but no names for its outputs.
            return tuple(f"LABEL_{index}" for index in range(len(tensor)))
    return ()


def adapter_classes(spec: ModelSpec) -> tuple[str, ...]:
    """The classes of the spec's stored adapter, if it is a classifier's and not a reward model's."""
    classes = stored_classes(spec)
    return classes if len(classes) > 1 else ()
