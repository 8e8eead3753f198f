"""Which modules and parameters a new adapter goes on, and their names as peft's config needs them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zerotune.errors import UserError
from zerotune.model.structure.skeleton import fused_weights, weight_shape

_ALSO_CALLED = {
    "q_proj": ("qkv_proj",),
    "k_proj": ("qkv_proj",),
    "v_proj": ("qkv_proj",),
    "o_proj": ("self_attn.out_proj",),
    "gate_proj": ("gate_up_proj", "w1", "input_linear"),
    "up_proj": ("gate_up_proj", "w3", "input_linear"),
    "down_proj": ("w2", "output_linear"),
    "w1": ("gate_up_proj",),
    "w2": ("experts.down_proj",),
    "w3": ("gate_up_proj",),
}
"""The names that recipes usually list, and what other families call those matrices or have fused them into."""
_MODULES = (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d)
"""peft wraps these as modules. Any other matrix is adapted as a parameter."""


class Targets(NamedTuple):
    """Full names within the model."""

    modules: list[str]
    parameters: list[str]
    skipped: list[str]
    """The names that were asked for, and that this model has nothing to adapt under."""


def ends_with(name: str, suffix: str) -> bool:
    """Whether the last parts of a dotted name are `suffix`."""
    return f".{name}".endswith(f".{suffix}")


def _peft_allows(model: PreTrainedModel, name: str) -> bool:
    """peft could not load an adapter on the parts of a Mamba mixer that its fused kernel reads directly."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def _adaptable(model: PreTrainedModel) -> tuple[list[str], list[str]]:
    modules, parameters = [], []
    for name, module in model.named_modules():
        if isinstance(module, _MODULES):
            modules.append(name)
        elif name:
            own = module.named_parameters(recurse=False)
            matrices = [key for key, weight in own if key == "weight" and len(weight_shape(weight)) == 2]
            parameters += [f"{name}.{key}" for key in fused_weights(module) or matrices]
    return modules, parameters


def _by_default(model: PreTrainedModel, modules: list[str], parameters: list[str]) -> tuple[list[str], list[str]]:
    """Every linear layer and every expert. Routers and indexers make discrete choices, and are left alone."""
    heads = (model.get_output_embeddings(), getattr(model, "score", None))

    def is_wanted(name: str) -> bool:
        module, (parent, _, last) = model.get_submodule(name), name.rpartition(".")
        is_router = last == "gate" and hasattr(model.get_submodule(parent), "experts")
        chooses = is_router or {"router", "indexer"} & set(name.split("."))
        return isinstance(module, nn.Linear | Conv1D) and module not in heads and not chooses

    experts = [name for name in parameters if fused_weights(model.get_submodule(name.rpartition(".")[0]))]
    return list(filter(is_wanted, modules)), experts


def choose(model: PreTrainedModel, wanted: Sequence[str]) -> Targets:
    """Resolve `--lora_targets`. A usual name that this family lacks is skipped, and any other is an error."""
    modules, parameters = _adaptable(model)

    def called(target: str) -> list[str]:
        names = (target, *_ALSO_CALLED.get(target, ()))
        found = [name for name in modules + parameters if any(ends_with(name, suffix) for suffix in names)]
        return found + [name for name in parameters if ends_with(name.rpartition(".")[0], target)]

    chosen, skipped, unknown = set[str](), list[str](), list[str]()
    for target in wanted or ["all-linear"]:
        found = sum(_by_default(model, modules, parameters), []) if target == "all-linear" else called(target)
        chosen.update(allowed := [name for name in found if _peft_allows(model, name)])
        if not allowed:
            (skipped if found or target in _ALSO_CALLED else unknown).append(target)
    if unknown or not chosen:
        names = (name.removesuffix(".weight") for name in modules + parameters if _peft_allows(model, name))
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
        raise UserError(f"--lora_targets {(unknown or skipped)[0]} matches no module. The model has: {known}.")
    return Targets(
        [name for name in modules if name in chosen], [name for name in parameters if name in chosen], skipped
    )


def shortest_names(model: PreTrainedModel, chosen: Collection[str], least_parts: int = 1) -> list[str]:
    """The shortest suffixes that match the chosen modules or parameters, and nothing else in the model."""
    others = {name for name, _ in (*model.named_modules(), *model.named_parameters())}.difference(chosen)
    taken = {name.split(".", parts)[-1] for name in others for parts in range(name.count(".") + 1)}

    def shortest(name: str) -> str:
        suffixes = (name.split(".", parts)[-1] for parts in range(name.count(".") + 1 - least_parts, 0, -1))
        return next((suffix for suffix in suffixes if suffix not in taken), name)

    return sorted(set(map(shortest, chosen)))


def whole_modules(model: PreTrainedModel, wanted: Sequence[str]) -> list[str]:
    """Resolve `--modules_to_save` into full names."""
    names = [name for name, module in model.named_modules() if name and list(module.parameters())]
    for target in wanted:
        if not any(ends_with(name, target) for name in names):
            known = ", ".join(dict.fromkeys(last for name in names if not (last := name.rpartition(".")[2]).isdigit()))
            raise UserError(f"--modules_to_save {target} matches no module. The model has: {known}.")
    return [name for name in names if any(ends_with(name, target) for target in wanted)]
