"""Hold a checkpoint's tensors against the model that its config describes, before any of them loads."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import dot_natural_key

from zerotune.model.loading.blueprint import Blueprint, own_class
from zerotune.model.source.accounting import Ledger, differ
from zerotune.model.source.layout import SourceLayout
from zerotune.model.source.weights import WeightSource
from zerotune.model.structure.skeleton import decoder_layers
from zerotune.options.resolved import ModelSpec

_NEVER_READ = (
    r"(^|\.)(mtp|nextn)\w*\.",  # Multi-token-prediction heads, which only draft tokens for speculative decoding.
    r"^(v_head|value_head)\.",  # The value heads of PPO trainers.
    r"(^|\.)(inv_freq|position_ids|masked_bias|causal_mask|version)$",  # Constants that older versions stored.
)
_DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers")


def _draft_layers(model: PreTrainedModel) -> Iterator[str]:
    """Some families store their multi-token-prediction heads as further decoder layers."""
    text = model.config.get_text_config()
    count = max(getattr(text, name, None) or 0 for name in _DRAFT_LAYER_COUNTS)
    first = len(decoder_layers(model))
    for index in range(first, first + count):
        yield rf"(^|\.)layers\.{index}\."


def _unneeded_patterns(model: PreTrainedModel, form: Blueprint, spec: ModelSpec) -> list[str]:
    patterns = list(_NEVER_READ)
    patterns.extend(model._keys_to_ignore_on_load_unexpected or ())
    patterns.extend(_draft_layers(model))
    for tower in form.towers:
        # A checkpoint may store the tower under another parent, so only the last part of its name must match.
        last_part = tower.rpartition(".")[2]
        patterns.append(rf"(^|\.){re.escape(last_part)}\.")
    # The model computes its buffers that are not persistent, such as masks, by itself.
    buffers = {name for name, _ in model.named_buffers()}
    for name in buffers - set(model.state_dict()):
        patterns.append(re.escape(name.removeprefix(f"{model.base_model_prefix}.")) + "$")
    if spec.ignored_tensors:
        patterns.append(spec.ignored_tensors)
    return patterns


def _other_forms(config: PreTrainedConfig, spec: ModelSpec) -> Iterator[PreTrainedModel]:
    """The classes that the checkpoint may have been saved from, which have other heads, towers or an encoder."""
    yield Blueprint(own_class(config)).skeleton(config, spec.trust_remote_code)
    for name in config.architectures or ():
        model_class: Any = getattr(transformers, name, None)
        if getattr(model_class, "config_class", None) is type(config):
            with torch.device("meta"):
                other = model_class(copy.deepcopy(config))
            yield other


def _without_a_place(layout: SourceLayout, form: Blueprint, config: PreTrainedConfig, spec: ModelSpec) -> list[str]:
    """The stored tensors that the model does not load, and that are not known to be unneeded."""
    patterns = _unneeded_patterns(layout.model, form, spec)
    keys = []
    for key in layout.not_loaded:
        if not any(re.search(pattern, key) for pattern in patterns):
            keys.append(key)
    if not keys:
        return keys
    # Each of the other forms is built only if the ones before it have left keys unexplained.
    for other in _other_forms(config, spec):
        keys = SourceLayout(other, keys).not_loaded
        if not keys:
            break
    return keys


def _missing(layout: SourceLayout) -> list[str]:
    """The parameters that nothing is stored for, apart from a score head, which may be new."""
    stored = set(layout.renamed)
    for conversion in layout.converted.values():
        stored.update(conversion.targets)
    return [name for name, _ in layout.model.named_parameters() if name not in stored and not name.startswith("score.")]


def _check_expert_order(ledger: Ledger, source: WeightSource, pattern: str, keys: list[str]) -> None:
    """transformers stacks an MoE's experts in the order of their names, whatever their numbers are."""
    keys = sorted(keys, key=dot_natural_key)
    after_the_number = pattern.rpartition("*")[2].rstrip("$")
    for position, key in enumerate(keys):
        # The rest of the name may have digits of its own, as "w1" has. Without it, the last number is the expert's.
        up_to_the_number = re.sub(f"{after_the_number}$", "", key)
        numbers = re.findall(r"\d+", up_to_the_number)
        if source.header(key).shape != source.header(keys[0]).shape:
            ledger.note("stored with different shapes", f"{keys[0]} and {key}")
        if not numbers or numbers[-1] != str(position):
            ledger.note("would be loaded as another expert", f"{key} (as number {position})")
            break


def _check_converted(ledger: Ledger, layout: SourceLayout, source: WeightSource) -> None:
    """Check the stored tensors that transformers fuses, splits or transposes as it loads them."""
    tensors = layout.model.state_dict()
    by_targets: dict[tuple[str, ...], list[str]] = defaultdict(list)
    by_pattern: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, conversion in layout.converted.items():
        ledger.check_type(key, source.header(key), tensors[conversion.targets[0]])
        by_targets[conversion.targets].append(key)
        by_pattern[conversion.targets[0], conversion.pattern].append(key)

    for targets, keys in by_targets.items():
        stored = sum(source.header(key).numel() for key in keys)
        needed = sum(tensors[name].numel() for name in targets)
        if stored != needed:
            ledger.note("stored in parts that do not add up", f"{targets[0]} ({stored:,} values, not {needed:,})")

    for (_, pattern), keys in by_pattern.items():
        if "*" in pattern:
            _check_expert_order(ledger, source, pattern, keys)


def _has_own_head(layout: SourceLayout, source: WeightSource) -> bool:
    """Whether the config ties the LM head to the embeddings, and the files hold a different one all the same."""
    model = layout.model
    head = model.get_output_embeddings()
    if head is None or head.weight is not model.get_input_embeddings().weight:
        return False
    name = next(name for name, parameter in model.named_parameters() if parameter is head.weight)
    stored = [source.header(key) for key in layout.renamed.get(name, ())]
    return any(differ(stored[0], other) for other in stored[1:])


def ties(config: PreTrainedConfig) -> bool:
    """Whether the config ties the LM head to the embeddings."""
    text = config.get_text_config()
    return bool(getattr(config, "tie_word_embeddings", False) or getattr(text, "tie_word_embeddings", False))


def untied(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the config whose model has an LM head of its own."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        part.tie_word_embeddings = False
    return config


def audited_config(form: Blueprint, config: PreTrainedConfig, spec: ModelSpec, dtype: torch.dtype) -> PreTrainedConfig:
    """The config to load the checkpoint with. Raises a UserError if the model would not be the stored one."""
    source = WeightSource(spec.name, spec.revision, config, dtype)
    layout = SourceLayout(form.skeleton(config, spec.trust_remote_code), source)
    if _has_own_head(layout, source):
        config = untied(config)
        layout = SourceLayout(form.skeleton(config, spec.trust_remote_code), source)

    ledger = Ledger()
    source.report_to(ledger)
    tensors = layout.model.state_dict(keep_vars=True)
    for name, keys in layout.renamed.items():
        for key in keys:
            ledger.check_match(key, source.header(key), tensors[name])
    _check_converted(ledger, layout, source)
    strays = _without_a_place(layout, form, config, spec)
    ledger.without_a_place(strays)
    advice = ""
    if strays:
        # transformers reports what is missing as it loads. Beside strays it is named here, since they may be misnamed.
        missing = _missing(layout)
        ledger.missing(missing)
        if not missing:
            advice = "Correct the config or, for tensors that the model does not need, pass --ignore_tensors REGEX."
    ledger.settle(f"the weights of {spec.name} do not fit its config", advice)
    return config
