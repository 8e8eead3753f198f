"""A model's sizes, from its config alone: for FLOP counts, bucket sizes and the memory plan."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.model.loading.blueprint import blueprint
from zerotune.model.loading.load import quantizes_experts
from zerotune.model.lora import adapters, targets
from zerotune.model.recurrence import recurrent
from zerotune.model.structure.skeleton import decoder_layers, fused_weights, layer_configs, recurrent_modules
from zerotune.options.resolved import ModelSpec
from zerotune.packing.tree import Branch


def _first(config: object, *names: str, default: int = 0) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), default)


class Attention(NamedTuple):
    """One kind of attention layer."""

    width: int
    key_width: int
    window: int | None
    chunk: int | None

    def pairs(self, length: int) -> int:
        """The query-key pairs in a causal sequence."""
        if self.chunk:
            chunks, rest = divmod(length, self.chunk)
            return (chunks * self.chunk * (self.chunk + 1) + rest * (rest + 1)) // 2
        ramp = min(length, self.window or length)
        return ramp * (ramp + 1) // 2 + (length - ramp) * ramp


def _attention_layers(model: PreTrainedModel) -> Counter[Attention]:
    mixers, layers, kinds = set(recurrent_modules(model)), decoder_layers(model), Counter[Attention]()
    types = getattr(model.config.get_text_config(), "layer_types", None) or ["sliding_attention"] * len(layers)
    for layer, config, kind in zip(layers, layer_configs(model), types, strict=False):
        if any(re.search("Attention|Attn", type(module).__name__) for module in set(layer.modules()) - mixers):
            heads = _first(config, "num_attention_heads", default=1)
            size = _first(config, "head_dim", default=_first(config, "hidden_size") // heads)
            window = _first(config, "sliding_window") if kind == "sliding_attention" else 0
            chunk = _first(config, "attention_chunk_size") if kind == "chunked_attention" else 0
            key_heads = _first(config, "num_key_value_heads", default=heads)
            kinds[Attention(heads * size, key_heads * size, window or None, chunk or None)] += 1
    return kinds


def _state_size(mixer: nn.Module) -> int:
    """The elements in the recurrent state of a gated delta net or a Mamba layer."""
    delta_net = _first(mixer, "value_dim") * _first(mixer, "head_k_dim")
    return delta_net or _first(mixer, "intermediate_size") * _first(mixer, "ssm_state_size")


@dataclass(frozen=True)
class ModelSizes:
    """A model's parameter counts and widths, from which its FLOPs and its memory follow."""

    class_name: str
    parameters: int
    """The model's own parameters, without those of an adapter or of the towers."""
    tower_parameters: int
    """Those of a multimodal model's towers, which are not loaded."""
    adapted: str
    """What an adapter trains, in words."""
    skipped_targets: tuple[str, ...]
    trainable: int
    adapter: int
    active_adapter: int
    """The adapter's parameters that a token passes through."""
    layers: int
    attention: tuple[tuple[Attention, int], ...]
    """Each kind of attention layer, and the number of them."""
    state_size: int
    """The elements in the recurrent states of all layers."""
    kernel_packages: tuple[tuple[str, str], ...]
    """The import and installation names of the packages that speed up its recurrent layers on a GPU."""
    layer_parameters: int
    """The parameters of the largest decoder layer."""
    largest_parameter: int
    smallest_matrix: int
    """The size of the smallest matrix in the decoder layers."""
    tensors: tuple[int, ...]
    """The size of each parameter, including those of an adapter."""
    stored_bytes: int
    """The bytes per value in the source's files, as its config says, or 0 if that does not say."""
    trained_tensors: tuple[int, ...]
    """The size of each tensor that trains, in the model's order."""
    layer_matrix_parameters: int
    """The parameters in all matrices of the decoder layers, including fused experts."""
    quantizable: int
    """The parameters that 4-bit loading quantizes: those of the layers' linear modules and fused experts."""
    largest_quantizable: int
    active_parameters: int
    """Matrix weights that a token passes through in the layers; of an MoE's experts, only the chosen."""
    hidden: int
    attention_width: int
    key_width: int
    mlp_width: int
    gated: bool
    experts: int
    """The number of experts in a layer, or 0 in a dense model."""
    chosen_experts: int
    """The number of experts per token, or 0 in a dense model."""
    vocabulary: int
    """The width of the output head: 1 for a reward model."""
    tied: bool
    head_trains: bool
    """Whether the LM head's weight trains. The memory plan assumes the same of the embeddings."""
    caps_logits: bool

    @classmethod
    def of(cls, config: PreTrainedConfig, spec: ModelSpec) -> "ModelSizes":
        """Measure the model on the meta device. A mistake in `--trainable` or in the LoRA targets shows here."""
        scalar = spec.has_score_head
        try:
            form = blueprint(config, spec)
            model = form.skeleton(config, spec.trust_remote_code)
            whole = form._replace(towers=()).skeleton(config, spec.trust_remote_code) if form.towers else model
        except UserError:
            raise
        except Exception as error:
            kind = "a reward model" if scalar else "a causal language model"
            raise UserError(f"{spec.name} cannot be built as {kind}: {first_line(error)[:200]}") from None
        layers, attention = decoder_layers(model), _attention_layers(model)
        text = next(iter(layer_configs(model)), config.get_text_config())
        hidden = _first(text, "hidden_size")
        experts = _first(text, "num_local_experts", "num_experts", "n_routed_experts")
        chosen = _first(text, "num_experts_per_tok", "top_k_experts", "moe_topk")
        modules = [(name, module) for layer in layers for name, module in layer.named_modules()]
        matrices = [
            (f"{name}.{key}", tensor)
            for name, module in modules
            for key, tensor in module.named_parameters(recurse=False)
            if tensor.dim() > 1 and not isinstance(module, nn.Embedding)
        ]
        quantizable = [module.weight.numel() for _, module in modules if isinstance(module, nn.Linear | Conv1D)]
        if quantizes_experts(config, replace(spec, load_in_4bit=True)):
            quantizable += [module.get_parameter(key).numel() for _, module in modules for key in fused_weights(module)]
        routed = sum(tensor.numel() for name, tensor in matrices if experts and re.search(r"(^|\.)experts\.", name))
        unrouted = sum(tensor.numel() for _, tensor in matrices) - routed
        mlp = _first(text, "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
        parameters = sum(tensor.numel() for tensor in model.parameters())
        head = None if scalar else model.get_output_embeddings()
        sizes: Json = {
            "layer_parameters": max(
                (sum(tensor.numel() for tensor in layer.parameters()) for layer in layers), default=0
            ),
            "largest_parameter": max(tensor.numel() for tensor in model.parameters()),
            "smallest_matrix": min((tensor.numel() for _, tensor in matrices), default=0),
            "layer_matrix_parameters": routed + unrouted,
            "quantizable": sum(quantizable),
            "largest_quantizable": max(quantizable, default=0),
            "tower_parameters": sum(tensor.numel() for tensor in whole.parameters()) - parameters,
            "state_size": sum(map(_state_size, recurrent_modules(model))),
            "kernel_packages": tuple(recurrent.kernel_packages(model).items()),
            "skipped_targets": tuple(targets.choose(model, spec.lora_targets).skipped if spec.new_lora else ()),
            "active_parameters": unrouted + routed * chosen // max(1, experts),
            "gated": any("gate" in name for name, _ in matrices),
            "tied": head is not None and head.weight is model.get_input_embeddings().weight,
        }
        adapters.mark_trainable(model, spec)
        trained = tuple(tensor.numel() for tensor in model.parameters() if tensor.requires_grad)
        named = model.named_parameters()
        on_experts = sum(tensor.numel() for name, tensor in named if re.search(r"\.experts\..*lora_", name))
        return cls(
            active_adapter=sum(trained) - on_experts + on_experts * chosen // max(1, experts) if spec.uses_lora else 0,
            class_name=type(model).__name__,
            parameters=parameters,
            trainable=sum(trained),
            adapter=sum(trained) if spec.uses_lora else 0,
            tensors=tuple(tensor.numel() for tensor in model.parameters()),
            stored_bytes=getattr(config.dtype, "itemsize", 0),
            trained_tensors=trained,
            head_trains=head is not None and head.weight.requires_grad,
            layers=len(layers),
            adapted=adapters.adapted(model),
            attention=tuple(attention.items()),
            hidden=hidden,
            attention_width=max((kind.width for kind in attention), default=0),
            key_width=max((kind.key_width for kind in attention), default=0),
            mlp_width=chosen * _first(text, "moe_intermediate_size", default=mlp) if routed else mlp,
            experts=experts if routed else 0,
            chosen_experts=chosen if routed else 0,
            caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
            vocabulary=1 if scalar else _first(text, "vocab_size"),
            **sizes,
        )

    def _attended(self, length: int) -> int:
        """The query-key pairs of a causal sequence in all layers, each times its layer's width."""
        return sum(count * kind.width * kind.pairs(length) for kind, count in self.attention)

    def layer_flops(self, start: int, end: int) -> float:
        """The layers' FLOPs for a sequence's tokens from `start` up to `end`: both passes, without recomputation."""
        return self._flops(end - start, 0, self._attended(end) - self._attended(start))

    def head_flops(self, predictions: int) -> float:
        """The head's FLOPs in both passes."""
        return self._flops(0, predictions, 0)

    def flops(self, branches: Iterable[Branch], predictions: int) -> float:
        """The FLOPs that training on these branches takes. Padding does not count, and a shared prefix counts once."""
        return sum(self.layer_flops(depth, len(path)) for path, depth in branches) + self.head_flops(predictions)

    def flops_per_token(self, length: float, target_share: float) -> float:
        """The mean FLOPs per token, in sequences of this length."""
        return self._flops(1, target_share, self._attended(round(length)) / round(length))

    def _flops(self, tokens: float, targets: float, pairs: float) -> float:
        # A weight costs 2 forward, 2 for its input's gradient, and 2 more for its own if it trains.
        per_weight = 4.0 if self.adapter else 4 + 2 * self.trainable / self.parameters
        weights = self.active_parameters * tokens + self.hidden * self.vocabulary * targets
        # A token reads a recurrent state and writes to it, as it would with two matrices of that size that train.
        return per_weight * weights + (6 * self.active_adapter + 12 * self.state_size) * tokens + 12 * pairs
