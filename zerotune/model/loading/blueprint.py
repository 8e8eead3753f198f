"""The class that a checkpoint is loaded as, and the parts of it that are left out."""

import copy
import re
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune.model.lora import stored_adapter
from zerotune.model.structure import towers
from zerotune.options.resolved import ModelSpec

_GENERATING = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM", "AutoModelForCausalLM")


class Blueprint(NamedTuple):
    """How to build a model."""

    auto_class: Any
    towers: tuple[str, ...] = ()
    """The modules that are left out."""
    freezes_remains: bool = False
    trained_towers: tuple[str, ...] = ()

    def skeleton(self, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
        """The model on the meta device. It has every parameter's name and shape, and takes no memory."""
        with torch.device("meta"):
            model = self.auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        towers.remove(model, self.towers)
        if self.freezes_remains:
            towers.freeze_remains(model, self.trained_towers)
        return model


def own_class(config: PreTrainedConfig) -> Any:
    """The auto class that builds the architecture which the config names."""
    causal = transformers.AutoModelForCausalLM
    remote_classes = getattr(config, "auto_map", None) or {}
    if causal.__name__ in remote_classes or config.is_encoder_decoder:
        return causal

    named = []
    supporting = []
    remote = []
    for name in _GENERATING:
        auto_class = getattr(transformers, name)
        if type(config) in auto_class._model_mapping:
            supporting.append(auto_class)
            if auto_class._model_mapping[type(config)].__name__ in (config.architectures or ()):
                named.append(auto_class)
        if auto_class.__name__ in remote_classes:
            remote.append(auto_class)
    by_preference = [*named, *supporting, *remote, causal]
    return by_preference[0]


def _adapted_modules(spec: ModelSpec) -> set[str]:
    """The names of the modules that the stored adapter has tensors for, without what peft adds at either end."""
    keys = stored_adapter.headers(spec)
    return {re.sub(r"^base_model\.model\.|\.(lora_|token_adapter|base_layer|weight$).*", "", key) for key in keys}


def _best_fit_for_adapter(forms: list[Blueprint], config: PreTrainedConfig, spec: ModelSpec) -> Blueprint:
    """The form that has the most of the stored adapter's modules. The earliest wins a tie."""
    adapted = _adapted_modules(spec)

    def matching_modules(form: Blueprint) -> int:
        modules = dict(form.skeleton(config, spec.trust_remote_code).named_modules())
        return len(adapted.intersection(modules))

    return max(forms, key=matching_modules)


def blueprint(config: PreTrainedConfig, spec: ModelSpec) -> Blueprint:
    """The checkpoint's own class without its frozen towers, unless a stored run or adapter has another form."""
    if spec.has_score_head:
        generic = Blueprint(transformers.AutoModelForSequenceClassification)
    else:
        generic = Blueprint(transformers.AutoModelForCausalLM)
    if not spec.loading.keeps_own_class:
        return generic
    whole = generic
    if not spec.has_score_head:
        whole = Blueprint(own_class(config))
    if not config.sub_configs:
        return whole

    tower_names = towers.find(whole.skeleton(config, spec.trust_remote_code))
    text_only = Blueprint(whole.auto_class, tower_names, freezes_remains=True)
    if spec.trains_vision and not spec.stored_lora:
        trained = tuple(filter(towers.is_for_images, tower_names))
        left_out = tuple(name for name in tower_names if name not in trained)
        return text_only._replace(towers=left_out, trained_towers=trained)
    if not spec.stored_lora:
        return text_only
    forms = [text_only, whole]
    if type(config) in generic.auto_class._model_mapping:
        forms.append(generic)
    return _best_fit_for_adapter(forms, config, spec)


def skeleton(config: PreTrainedConfig, spec: ModelSpec) -> PreTrainedModel:
    """The spec's model on the meta device."""
    return blueprint(config, spec).skeleton(config, spec.trust_remote_code)


def has_same_type(model: PreTrainedModel, source: PreTrainedConfig) -> bool:
    """It does not if a stored run or adapter has taken only the text model out of a multimodal checkpoint."""
    return bool(model.config.model_type == source.model_type)
