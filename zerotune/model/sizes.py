"""A model's sizes, from its config alone: for FLOP counts, bucket sizes and the memory plan."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from transformers import PreTrainedConfig

from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.model import adapters
from zerotune.model.skeleton import decoder_layers, has_recurrent_state, skeleton
from zerotune.options.resolved import ModelSpec
from zerotune.packing.tree import Branch


def _first(config: PreTrainedConfig, *names: str, default: int = 0) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), default)


@dataclass(frozen=True)
class ModelSizes:
    """A model's parameter counts and widths, from which its FLOPs and its memory follow."""

    class_name: str
    parameters: int
    """The model's own parameters, without those of an adapter."""
    trainable: int
    adapter: int
    layers: int
    is_recurrent: bool
    """Whether any layer carries state from token to token outside attention."""
    layer_parameters: int
    """The parameters of the largest decoder layer."""
    largest_parameter: int
    smallest_matrix: int
    """The size of the smallest matrix in the decoder layers."""
    trained_tensors: tuple[int, ...]
    """The size of each tensor that trains, in the model's order."""
    layer_matrix_parameters: int
    """The parameters in all matrices of the decoder layers, including fused experts."""
    linear_parameters: int
    """The parameters in the layers' linear modules, which are the ones that 4-bit loading quantizes."""
    active_parameters: int
    """Matrix weights that a token passes through in the layers; of an MoE's experts, only the chosen."""
    hidden: int
    attention_width: int
    key_width: int
    mlp_width: int
    gated: bool
    chosen_experts: int
    """The number of experts per token, or 0 in a dense model."""
    vocabulary: int
    """The width of the output head: 1 for a reward model."""
    tied: bool
    head_trains: bool
    """Whether the LM head's weight trains. The memory plan assumes the same of the embeddings."""
    caps_logits: bool
    window: int | None
    """The size of the sliding window, if every layer has one."""

    @classmethod
    def of(cls, config: PreTrainedConfig, spec: ModelSpec) -> "ModelSizes":
        """Measure the model on the meta device. A mistake in `--trainable` or in the LoRA targets shows here."""
        scalar = spec.has_score_head
        try:
            model = skeleton(config, scalar, spec.trust_remote_code)
        except Exception as error:
            kind = "a reward model" if scalar else "a causal language model"
            raise UserError(f"{spec.name} cannot be built as {kind}: {first_line(error)[:200]}") from None
        text, layers = config.get_text_config(), decoder_layers(model)
        hidden, heads = _first(text, "hidden_size"), _first(text, "num_attention_heads", default=1)
        head_size = _first(text, "head_dim", default=hidden // heads)
        experts = _first(text, "num_local_experts", "num_experts", "n_routed_experts")
        chosen = _first(text, "num_experts_per_tok")
        matrices = [(name, tensor) for layer in layers for name, tensor in layer.named_parameters() if tensor.dim() > 1]
        routed = sum(tensor.numel() for name, tensor in matrices if experts and re.search(r"(^|\.)experts\.", name))
        unrouted = sum(tensor.numel() for _, tensor in matrices) - routed
        mlp = _first(text, "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
        sliding = set(getattr(text, "layer_types", None) or ["sliding_attention"]) == {"sliding_attention"}
        parameters = sum(tensor.numel() for tensor in model.parameters())
        head = None if scalar else model.get_output_embeddings()
        sizes: Json = {
            "layer_parameters": max(
                (sum(tensor.numel() for tensor in layer.parameters()) for layer in layers), default=0
            ),
            "largest_parameter": max(tensor.numel() for tensor in model.parameters()),
            "smallest_matrix": min((tensor.numel() for _, tensor in matrices), default=0),
            "layer_matrix_parameters": routed + unrouted,
            "linear_parameters": sum(tensor.numel() for _, tensor in matrices if tensor.dim() == 2),
            "active_parameters": unrouted + routed * chosen // max(1, experts),
            "gated": any("gate" in name for name, _ in matrices),
            "tied": head is not None and head.weight is model.get_input_embeddings().weight,
        }
        adapters.mark_trainable(model, spec)
        trained = tuple(tensor.numel() for tensor in model.parameters() if tensor.requires_grad)
        return cls(
            class_name=type(model).__name__,
            parameters=parameters,
            trainable=sum(trained),
            adapter=sum(trained) if spec.uses_lora else 0,
            trained_tensors=trained,
            head_trains=head is not None and head.weight.requires_grad,
            layers=len(layers),
            is_recurrent=has_recurrent_state(model),
            hidden=hidden,
            attention_width=heads * head_size,
            key_width=_first(text, "num_key_value_heads", default=heads) * head_size,
            mlp_width=chosen * _first(text, "moe_intermediate_size", default=mlp) if routed else mlp,
            chosen_experts=chosen if routed else 0,
            caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
            vocabulary=1 if scalar else _first(text, "vocab_size"),
            window=(_first(text, "sliding_window") or None) if sliding else None,
            **sizes,
        )

    def _attended(self, length: int) -> int:
        """Query-key pairs in a causal sequence."""
        ramp = min(length, self.window or length)
        return ramp * (ramp + 1) // 2 + (length - ramp) * ramp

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
        attention = 12 * self.layers * self.attention_width * pairs
        return per_weight * weights + 6 * self.adapter * tokens + attention
