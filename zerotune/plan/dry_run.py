"""Run a model's layers on meta tensors, to learn whether it can be packed and what it saves for the backward pass.

Families differ severalfold in what they save, by their norms, routers and recurrent layers, so no formula fits all.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune.attention import interface
from zerotune.data.example import Example
from zerotune.distributed import patches
from zerotune.model import adapters, experts, kernels, selfcheck
from zerotune.model.blueprint import skeleton
from zerotune.model.skeleton import body, decoder_layers, recurrent_modules
from zerotune.options.resolved import ModelSpec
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


class _SavedTensorCounter:
    """Counts what autograd saves. Only the first layer of each kind runs, and the others repeat its output."""

    def __init__(self, model: PreTrainedModel, is_4bit: bool, fuses_kernels: bool) -> None:
        self.weights = {parameter.untyped_storage() for parameter in model.parameters()}
        self.storages: set[torch.UntypedStorage] = set()
        self.saved: dict[object, int] = {}
        self.outputs: dict[object, object] = {}
        layers = decoder_layers(model)
        types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
        self.kinds = [
            (name, *((parameter.shape, parameter.requires_grad) for parameter in layer.parameters()))
            for name, layer in zip(types, layers, strict=True)
        ]
        for kind, layer in zip(self.kinds, layers, strict=True):
            patches.replace_forward(layer, self._run_layer, kind, layer.forward)
            for module in layer.modules():
                if type(module) is nn.Linear and not is_4bit:  # Under ZeRO-3 even a frozen one saves its input.
                    module.register_forward_pre_hook(lambda _, args: self.storages.add(args[0].untyped_storage()))
                elif fuses_kernels:
                    _save_as_if_fused(module)

    def _keep(self, tensor: Tensor) -> Tensor:
        self.storages.add(tensor.untyped_storage())
        return tensor.detach()

    def _run_layer(self, kind: object, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        if kind not in self.outputs:
            self.storages = set()
            with torch.autograd.graph.saved_tensors_hooks(self._keep, lambda tensor: tensor):
                self.outputs[kind] = forward(*args, **kwargs)
            self.saved[kind] = sum(storage.nbytes() for storage in self.storages - self.weights)
        return self.outputs[kind]

    def bytes_by_layer(self, run: Callable[[Batch], object], length: int) -> list[int]:
        self.outputs.clear()
        run(_batch(length))
        return [self.saved[kind] for kind in self.kinds]


def _save_as_if_fused(module: Any) -> None:
    """A fused kernel saves only its inputs, as a checkpointed function does."""
    inputs_only = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    if kernels.is_norm(module):
        patches.replace_forward(module, inputs_only, module.forward)
    elif kernels.is_gated_mlp(module):
        gate = functools.partial(inputs_only, inspect.unwrap(kernels.gate))
        patches.replace_forward(
            module, lambda hidden: module.down_proj(gate(module.gate_proj(hidden), module.up_proj(hidden)))
        )


@contextlib.contextmanager
def _trainable_skeleton(config: PreTrainedConfig, spec: ModelSpec) -> Iterator[PreTrainedModel]:
    model = skeleton(config, spec)
    adapters.mark_trainable(model, spec)
    experts.use_own_forward(model)
    selfcheck.prepare_for_trees(model)
    # Below every layer but the first, something trains.
    model.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: embeddings.requires_grad_())
    with torch.enable_grad():
        yield model.to(torch.bfloat16).train()


def dry_run(
    config: PreTrainedConfig, spec: ModelSpec, longest: int, measures: bool, fuses_kernels: bool = False
) -> DryRun:
    """Find out whether the model can be packed and, if it `measures`, what each layer saves on a GPU.

    If the model cannot run on the meta device, both stay unknown.
    """
    why_padded = None
    with contextlib.suppress(Exception), _trainable_skeleton(config, spec) as model:
        has_unknown_state = getattr(model, "_is_stateful", False) and not recurrent_modules(model)
        why_padded = selfcheck.STATE_OUTSIDE_ATTENTION if has_unknown_state else None
        if why_padded and not measures:
            return DryRun(why_padded)
        counter, own_attention = (
            _SavedTensorCounter(model, spec.load_in_4bit, fuses_kernels),
            model.config.get_text_config()._attn_implementation,
        )

        def run(batch: Batch) -> object:
            if model.config.get_text_config()._attn_implementation == interface.NAME:
                return selfcheck.run_packed(model, batch, _BACKENDS)
            return body(model)(input_ids=batch.input_ids, use_cache=False)

        try:
            selfcheck.try_packed(model, _batch(16), _BACKENDS, longest)
        except interface.Unsupported as refusal:
            why_padded = str(refusal)
            model.set_attn_implementation(own_attention)
        except TypeError as error:
            why_padded = selfcheck.raised_when_packed(error)
            model.set_attn_implementation(own_attention)
        if measures:
            counts = [counter.bytes_by_layer(run, length) for length in _LENGTHS]
            fitted = np.linalg.solve(np.vander(_LENGTHS, increasing=True), counts).T.round(3).clip(min=0)
            return DryRun(why_padded, tuple(Saved(*terms) for terms in fitted.tolist()))
    return DryRun(why_padded)
