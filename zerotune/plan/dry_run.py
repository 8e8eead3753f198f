"""Run a model's layers on meta tensors, to learn whether it can be packed and what it saves for the backward pass.

Families differ severalfold in what they save, by their norms, routers and recurrent layers, so no formula fits all.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zerotune.data.example import Continuation, Example
from zerotune.model import attention, kernels, selfcheck
from zerotune.model.adapters import add_to_skeleton
from zerotune.model.batch import Batch, collate
from zerotune.model.shape import decoder_layers, freeze_unmatched, has_recurrent_state, skeleton
from zerotune.options import Options

_LENGTHS = (256, 512, 768)  # Recurrent layers work in chunks of up to 256 tokens.
_META = torch.device("meta")


class Saved(NamedTuple):
    """The bytes that one layer keeps for the backward pass, in half precision."""

    constant: float
    per_token: float
    per_pair: float
    """For each query and key of a sequence, where attention's weights are kept."""


@dataclass(frozen=True)
class DryRun:
    why_padded: str | None = None
    """The reason for which the self-check is expected to refuse packing."""
    layers: tuple[Saved, ...] = ()
    """Empty where they were not measured, or the model cannot run without values."""


def _batch(length: int) -> Batch:
    ids = np.zeros(length - 1, np.int32)
    return collate([Example(ids[:1], (Continuation(ids, np.ones(length - 1, bool)),))], packed=True).to(_META)


class _Tally:
    """Counts what autograd saves. Only the first layer of each kind runs, and the others repeat its output."""

    def __init__(self, model: Any, options: Options) -> None:
        self.weights = {parameter.untyped_storage() for parameter in model.parameters()}
        self.storages: set[torch.UntypedStorage] = set()
        self.saved: dict[object, int] = {}
        self.outputs: dict[object, Any] = {}
        layers = decoder_layers(model)
        types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
        self.kinds = [
            (name, *((parameter.shape, parameter.requires_grad) for parameter in layer.parameters()))
            for name, layer in zip(types, layers, strict=True)
        ]
        for kind, layer in zip(self.kinds, layers, strict=True):
            layer.forward = functools.partial(self._run_layer, kind, layer.forward)
            for module in layer.modules():
                if type(module) is nn.Linear and not options.load_in_4bit:  # ZeRO-3's saves its input even if frozen.
                    module.register_forward_pre_hook(lambda _, args: self.storages.add(args[0].untyped_storage()))
                elif options.kernels != "off":
                    _save_as_if_fused(module)

    def _keep(self, tensor: Tensor) -> Tensor:
        self.storages.add(tensor.untyped_storage())
        return tensor.detach()

    def _run_layer(self, kind: object, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
        module.forward = functools.partial(inputs_only, module.forward)
    elif kernels.is_gated_mlp(module):
        module.forward = lambda hidden: module.down_proj(
            inputs_only(kernels.gate.__wrapped__, module.gate_proj(hidden), module.up_proj(hidden))  # type: ignore[attr-defined]
        )


@contextlib.contextmanager
def _trainable_skeleton(config: Any, options: Options) -> Iterator[Any]:
    model = skeleton(config, options.objective == "reward", options.trust_remote_code)
    if options.adapted:
        add_to_skeleton(model, options)
    elif options.trainable:
        freeze_unmatched(model, options.trainable)
    # Below every layer but the first, something trains.
    model.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: embeddings.requires_grad_())
    with torch.enable_grad():
        yield model.to(torch.bfloat16).train()


def dry_run(config: Any, options: Options, longest: int, measures: bool) -> DryRun:
    """With `measures`, this also counts what each layer saves on a GPU. A model that raises is left unknown."""
    why_padded = None
    with contextlib.suppress(Exception), _trainable_skeleton(config, options) as model:
        why_padded = selfcheck.STATE_OUTSIDE_ATTENTION if has_recurrent_state(model) else None
        if why_padded and not measures:
            return DryRun(why_padded)
        tally, own_attention = _Tally(model, options), model.config._attn_implementation

        def run(batch: Batch) -> object:
            if model.config._attn_implementation == attention.NAME:
                return selfcheck.run_packed(model, batch, "torch-flash")
            return model.base_model(input_ids=batch.input_ids, use_cache=False)

        try:
            selfcheck.try_packed(model, _batch(16), "torch-flash", longest)
        except attention.Unsupported as refusal:
            why_padded = str(refusal)
            model.set_attn_implementation(own_attention)
        except TypeError as error:
            why_padded = selfcheck.raised_when_packed(error)
            model.set_attn_implementation(own_attention)
        if measures:
            counts = [tally.bytes_by_layer(run, length) for length in _LENGTHS]
            fitted = np.linalg.solve(np.vander(_LENGTHS, increasing=True), counts).T.round(3).clip(min=0)
            return DryRun(why_padded, tuple(Saved(*terms) for terms in fitted.tolist()))
    return DryRun(why_padded)
