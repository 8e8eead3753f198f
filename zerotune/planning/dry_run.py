"""Run a model's layers on meta tensors, to learn whether it can be packed and what it saves for the backward pass.

Families differ severalfold in what they save, by their norms, routers and recurrent layers, so no formula fits all.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune.attention import interface
from zerotune.data.example import Example
from zerotune.distributed import patches
from zerotune.kernels.choice import AssumingChooser
from zerotune.model import selfcheck
from zerotune.model.loading.blueprint import skeleton
from zerotune.model.lora import adapters
from zerotune.model.path import ForwardPath
from zerotune.model.structure.skeleton import body, decoder_layers, recurrent_modules
from zerotune.model.transforms import fusion, tiling
from zerotune.model.transforms.order import Placement, transform
from zerotune.options.resolved import Execution, ModelSpec
from zerotune.packing.batch import Batch, collate

_LENGTHS = (256, 512, 768)  # Recurrent layers work in chunks of up to 256 tokens.
_BACKENDS = ("torch-flash", "sdpa")
_META = torch.device("meta")


class Saved(NamedTuple):
    """The bytes that one layer keeps for the backward pass, in half precision."""

    constant: float
    per_token: float
    per_pair: float
    """The bytes per pair of a query and a key, in a layer that keeps its attention weights."""
    per_token_in_mlps: float = 0.0
    """The part of `per_token` that tiles would not keep."""


@dataclass(frozen=True)
class DryRun:
    """What a run on the meta device has shown."""

    why_padded: str | None = None
    """The reason for which the self-check is expected to refuse packing."""
    layers: tuple[Saved, ...] = ()
    """Empty where they were not measured, or the model cannot run without values."""


def _batch(length: int) -> Batch:
    ids = np.zeros(length, np.int32)
    return collate([Example.of(ids[:1], ids[1:])], "tree").to(_META)


class _FirstOfEachKind:
    """Runs only the first layer of each kind. The others repeat its output."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.outputs: dict[object, object] = {}
        layers = decoder_layers(model)
        layer_types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
        self.kinds: list[object] = []
        for layer_type, layer in zip(layer_types, layers, strict=True):
            # Layers of one type may still differ, as dense and sparse ones or frozen and trained ones do.
            weights = [(parameter.shape, parameter.requires_grad) for parameter in layer.parameters()]
            kind = (layer_type, *weights)
            self.kinds.append(kind)
            patches.wrap_forward(layer, self._run_layer, kind)
        # Each forward pass begins with the embeddings, and must not repeat the outputs of the pass before.
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: self.outputs.clear())

    def _run_layer(self, kind: object, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        if kind not in self.outputs:
            self.outputs[kind] = forward(*args, **kwargs)
        return self.outputs[kind]


class _SavedTensorCounter:
    """Counts what autograd saves in the first layer of each kind."""

    def __init__(self, model: PreTrainedModel, kinds: Sequence[object], linear_saves_input: bool) -> None:
        self.kinds = kinds
        self.weights = {parameter.untyped_storage() for parameter in model.parameters()}
        self.storages: set[torch.UntypedStorage] = set()
        self.outside_mlps: set[torch.UntypedStorage] = set()
        self.is_in_mlp = False
        self.saved: dict[object, tuple[int, int]] = {}
        for kind, layer in zip(kinds, decoder_layers(model), strict=True):
            patches.wrap_forward(layer, self._run_layer, kind)
            for module in tiling.mlps(layer):
                patches.wrap_forward(module, self._run_mlp)
            for module in layer.modules():
                if type(module) is nn.Linear and linear_saves_input:
                    module.register_forward_pre_hook(lambda _, args: self._note(args[0]))

    def _note(self, tensor: Tensor) -> None:
        self.storages.add(tensor.untyped_storage())
        if not self.is_in_mlp:
            self.outside_mlps.add(tensor.untyped_storage())

    def _keep(self, tensor: Tensor) -> Tensor:
        self._note(tensor)
        return tensor.detach()

    def _run_mlp(self, forward: Callable[..., object], hidden: Tensor, *args: object, **kwargs: object) -> object:
        self.outside_mlps.add(hidden.untyped_storage())  # Tiles save their input.
        self.is_in_mlp = True
        output = forward(hidden, *args, **kwargs)
        self.is_in_mlp = False
        return output

    def _bytes(self, storages: set[torch.UntypedStorage]) -> int:
        # Storages are counted, and not tensors, because views of one tensor share their memory.
        return sum(storage.nbytes() for storage in storages - self.weights)

    def _run_layer(self, kind: object, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        self.storages = set()
        self.outside_mlps = set()
        with torch.autograd.graph.saved_tensors_hooks(self._keep, lambda tensor: tensor):
            output = forward(*args, **kwargs)
        total = self._bytes(self.storages)
        self.saved.setdefault(kind, (total, total - self._bytes(self.outside_mlps)))
        return output

    def bytes_by_layer(self, run: Callable[[], object]) -> list[tuple[int, int]]:
        """What each layer saves, and how much less it would with its MLPs in tiles."""
        self.saved.clear()
        run()
        return [self.saved[kind] for kind in self.kinds]


def _why_padded(model: PreTrainedModel, longest: int) -> str | None:
    """The part of the self-check that needs no values."""
    try:
        selfcheck.try_packed(model, _batch(16), _BACKENDS, longest)
    except interface.Unsupported as refusal:
        return str(refusal)
    except TypeError as error:
        return selfcheck.raised_when_packed(error)
    return None


def _saved_by_layers(model: PreTrainedModel, path: ForwardPath, counter: _SavedTensorCounter) -> tuple[Saved, ...]:
    def run(length: int) -> object:
        batch = _batch(length)
        if path.backends:
            return body(model)(**path.inputs(model, batch))
        return body(model)(input_ids=batch.input_ids, use_cache=False)

    # Below every layer but the first, something trains.
    model.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: embeddings.requires_grad_())
    model.train()
    with torch.enable_grad():
        counts = np.array([counter.bytes_by_layer(functools.partial(run, length)) for length in _LENGTHS])
    # Three lengths determine a quadratic in the length, whose coefficients are the fields of `Saved`.
    powers = np.vander(_LENGTHS, increasing=True)  # [lengths, 3]
    totals = np.linalg.solve(powers, counts[..., 0])  # [3, layers]
    _, in_mlps, _ = np.linalg.solve(powers, counts[..., 1])
    coefficients = np.vstack([totals, in_mlps]).T.round(3).clip(min=0)
    return tuple(Saved(*terms) for terms in coefficients.tolist())


def dry_run(
    config: PreTrainedConfig, spec: ModelSpec, longest: int, measures: bool, kernels: Collection[str] = ()
) -> DryRun:
    """Find out whether the model can be packed and, if it `measures`, what each layer saves on a GPU.

    The model goes through the same transforms as a loaded one. If it cannot run on the meta device, both stay unknown.
    """
    why_padded = None

    def self_check(model: PreTrainedModel) -> ForwardPath:
        nonlocal why_padded
        own_attention = model.config.get_text_config()._attn_implementation
        why_padded = _why_padded(model, longest) or why_padded
        # transformers reads a padded batch's mask, which has no values here, so such a model's kernels are left out.
        backends = () if why_padded else _BACKENDS
        return ForwardPath(own_attention, backends, chunked_head=True, leaf_layers=not why_padded)

    with contextlib.suppress(Exception):
        model = skeleton(config, spec)
        adapters.mark_trainable(model, spec)
        model.to(torch.bfloat16)
        if getattr(model, "_is_stateful", False) and not recurrent_modules(model):
            why_padded = selfcheck.STATE_OUTSIDE_ATTENTION
        if why_padded and not measures:
            return DryRun(why_padded)
        kinds = _FirstOfEachKind(model).kinds
        chooser = AssumingChooser(kernels if measures else ())
        execution = Execution("bf16", token_budget=_LENGTHS[0], checkpointed_layers=0)
        path = transform(model, execution, Placement(_META, longest), chooser, self_check)
        if measures:
            # Under ZeRO-3, PyTorch's linear function saves its input even if its weight is frozen.
            is_fused = chooser.allows(fusion.LINEAR) and path.leaf_layers
            linear_saves_input = not (spec.load_in_4bit or is_fused)
            counter = _SavedTensorCounter(model, kinds, linear_saves_input)
            return DryRun(why_padded, _saved_by_layers(model, path, counter))
    return DryRun(why_padded)
