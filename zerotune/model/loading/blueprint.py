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

    def skeleton(self, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
        """The model on the meta device. It has every parameter's name and shape, and takes no memory."""
        with torch.device("meta"):
            model = self.auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        towers.remove(model, self.towers)
        if self.freezes_remains:
            towers.freeze_remains(model)
        return model


def own_class(config: PreTrainedConfig) -> Any:
    """The auto class that builds the architecture which the config names."""
    causal, remote = transformers.AutoModelForCausalLM, getattr(config, "auto_map", None) or {}
    if causal.__name__ in remote or config.is_encoder_decoder:
        return causal
    classes = [getattr(transformers, name) for name in _GENERATING]
    known = [auto for auto in classes if type(config) in auto._model_mapping]
    named = [auto for auto in known if auto._model_mapping[type(config)].__name__ in (config.architectures or ())]
    return next(iter([*named, *known, *(auto for auto in classes if auto.__name__ in remote)]), causal)


def _adapted_modules(spec: ModelSpec) -> set[str]:
    keys = stored_adapter.headers(spec)
    return {re.sub(r"^base_model\.model\.|\.(lora_|token_adapter|base_layer|weight$).*", "", key) for key in keys}


def blueprint(config: PreTrainedConfig, spec: ModelSpec) -> Blueprint:
    """The checkpoint's own class without its towers, unless a stored run or adapter was made for another form."""
    scoring = transformers.AutoModelForSequenceClassification
    causal = Blueprint(scoring if spec.has_score_head else transformers.AutoModelForCausalLM)
    if not spec.loading.keeps_own_class:
        return causal
    whole = causal if spec.has_score_head else Blueprint(own_class(config))
    if not config.sub_configs:
        return whole
    text = Blueprint(whole.auto_class, towers.find(whole.skeleton(config, spec.trust_remote_code)), True)
    if not spec.stored_lora:
        return text
    adapted = _adapted_modules(spec)
    forms = [text, whole, *[causal] * (type(config) in causal.auto_class._model_mapping)]
    return max(
        forms, key=lambda form: len(adapted & {*dict(form.skeleton(config, spec.trust_remote_code).named_modules())})
    )


def skeleton(config: PreTrainedConfig, spec: ModelSpec) -> PreTrainedModel:
    """The spec's model on the meta device."""
    return blueprint(config, spec).skeleton(config, spec.trust_remote_code)


def has_same_type(model: PreTrainedModel, source: PreTrainedConfig) -> bool:
    """It does not if a stored run or adapter has taken only the text model out of a multimodal checkpoint."""
    return bool(model.config.model_type == source.model_type)
