"""Which modules and parameters a new adapter goes on, and their names as peft's config needs them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zerotune.errors import UserError
from zerotune.model.structure import towers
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


def _ends_with_any(name: str, suffixes: Sequence[str]) -> bool:
    return any(ends_with(name, suffix) for suffix in suffixes)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _peft_allows(model: PreTrainedModel, name: str) -> bool:
    """peft could not load an adapter on the parts of a Mamba mixer that its fused kernel reads directly."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, _last_part(name))
    except ValueError:
        return False
    return True


def _matrix_names(module: nn.Module) -> list[str]:
    """The module's fused experts or, without those, its `weight` if that is a matrix, as a router's is."""
    if experts := fused_weights(module):
        return experts
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is not None and len(weight_shape(weight)) == 2:
        return ["weight"]
    return []


def _adaptable(model: PreTrainedModel) -> tuple[list[str], list[str]]:
    """The full names of the modules, and of the bare parameters, that an adapter could go on."""
    modules = []
    parameters = []
    for name, module in model.named_modules():
        if isinstance(module, _MODULES):
            modules.append(name)
        elif name:
            for key in _matrix_names(module):
                parameters.append(f"{name}.{key}")
    return modules, parameters


def _makes_discrete_choices(model: PreTrainedModel, name: str) -> bool:
    """Whether the module is a router or a sparse-attention indexer, or is part of one."""
    if _last_part(name) == "gate" and hasattr(model.get_submodule(_parent(name)), "experts"):
        return True
    parts = name.split(".")
    return "router" in parts or "indexer" in parts


def _by_default(model: PreTrainedModel, modules: list[str], parameters: list[str]) -> list[str]:
    """Every linear layer and every expert. Routers and indexers make discrete choices, and are left alone."""
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    found = []
    for name in modules:
        module = model.get_submodule(name)
        if isinstance(module, nn.Linear | Conv1D) and module not in heads and not _makes_discrete_choices(model, name):
            found.append(name)
    for name in parameters:
        if fused_weights(model.get_submodule(_parent(name))):
            found.append(name)
    return found


def _by_name(target: str, modules: list[str], parameters: list[str]) -> list[str]:
    """What goes by this name or by another family's name for it, and the bare parameters of a module of this name."""
    suffixes = (target, *_ALSO_CALLED.get(target, ()))
    found = [name for name in modules + parameters if _ends_with_any(name, suffixes)]
    found += [name for name in parameters if ends_with(_parent(name), target)]
    return found


def _valid_targets(model: PreTrainedModel, names: list[str]) -> str:
    """The short names that `--lora_targets` accepts for this model, for an error message."""
    short_names = []
    for name in names:
        if _peft_allows(model, name):
            short_names.append(_last_part(name.removesuffix(".weight")))
    return ", ".join(dict.fromkeys(short_names))


def choose(model: PreTrainedModel, wanted: Sequence[str]) -> Targets:
    """Resolve `--lora_targets`. A usual name that this family lacks is skipped, and any other is an error."""
    modules, parameters = _adaptable(model)
    chosen = set[str]()
    skipped = []
    unknown = []
    for target in wanted or ["all-linear"]:
        if target == "all-linear":
            found = _by_default(model, modules, parameters)
        else:
            found = _by_name(target, modules, parameters)
        allowed = [name for name in found if _peft_allows(model, name)]
        if allowed:
            chosen.update(allowed)
        elif found or target in _ALSO_CALLED:
            skipped.append(target)
        else:
            unknown.append(target)
    if unknown or not chosen:
        unmatched = unknown or skipped
        known = _valid_targets(model, modules + parameters)
        raise UserError(f"--lora_targets {unmatched[0]} matches no module. The model has: {known}.")
    return Targets(
        modules=[name for name in modules if name in chosen],
        parameters=[name for name in parameters if name in chosen],
        skipped=skipped,
    )


def with_tower(model: PreTrainedModel, chosen: Targets, unused: Collection[str]) -> Targets:
    """The targets for a vision tower that trains. If none of them is in the tower, all its linear layers are added."""
    prefixes = tuple(f"{name}." for name in towers.of_images(model))
    modules = set(chosen.modules)
    if not any(f"{name}.".startswith(prefixes) for name in modules):
        modules.update(name for name in choose(model, ()).modules if f"{name}.".startswith(prefixes))
    in_order = [name for name, _ in model.named_modules() if name in modules and name not in unused]
    return chosen._replace(modules=in_order)


def _suffixes(name: str) -> list[str]:
    """The suffixes of a dotted name, shortest first. Those of "a.b.c" are "c", "b.c" and "a.b.c"."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def shortest_names(model: PreTrainedModel, chosen: Collection[str], least_parts: int = 1) -> list[str]:
    """The shortest suffixes that match the chosen modules or parameters, and nothing else in the model."""
    all_names = dict(model.named_modules()).keys() | dict(model.named_parameters()).keys()
    taken: set[str] = set()
    for name in all_names.difference(chosen):
        taken.update(_suffixes(name))

    def shortest(name: str) -> str:
        for suffix in _suffixes(name)[least_parts - 1 :]:
            if suffix not in taken:
                return suffix
        return name

    return sorted(set(map(shortest, chosen)))


def whole_modules(model: PreTrainedModel, wanted: Sequence[str]) -> list[str]:
    """Resolve `--modules_to_save` into full names."""
    names = [name for name, module in model.named_modules() if name and list(module.parameters())]
    for target in wanted:
        if not any(ends_with(name, target) for name in names):
            short_names = dict.fromkeys(map(_last_part, names))
            known = ", ".join(name for name in short_names if not name.isdigit())
            raise UserError(f"--modules_to_save {target} matches no module. The model has: {known}.")
    return [name for name in names if _ends_with_any(name, wanted)]
