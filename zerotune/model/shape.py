"""A model's sizes, from its config alone: for FLOP counts, bucket sizes and the memory plan."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zerotune.data.example import Example
from zerotune.errors import UserError, first_line
from zerotune.options import Options


def model_class(scalar: bool) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    return AutoModelForSequenceClassification if scalar else AutoModelForCausalLM


def skeleton(config: Any, scalar: bool, trust_remote_code: bool) -> Any:
    """The model on the meta device: every name and shape, and no memory."""
    with torch.device("meta"):
        return model_class(scalar).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks: the list of modules that holds the most weights."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(map(size_of, stack.parameters())), default=[]))


def has_recurrent_state(model: nn.Module) -> bool:
    """A judgement from the modules alone, for when there are no weights. The layers known to have state convolve."""
    convolves = any(isinstance(module, nn.Conv1d) for layer in decoder_layers(model) for module in layer.modules())
    return convolves or getattr(model, "_is_stateful", False)


def shape_of(parameter: torch.Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)  # under ZeRO-3 the tensor itself is empty


def size_of(parameter: torch.Tensor) -> int:
    return shape_of(parameter).numel()


def freeze_unmatched(model: nn.Module, pattern: str) -> None:
    named = list(model.named_parameters(remove_duplicate=False))
    wanted = {id(parameter) for name, parameter in named if re.search(pattern, name)}
    if not wanted:
        kinds = ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name, _ in named))
        raise UserError(f"--trainable {pattern} matches no parameter. The names are: {kinds}.")
    for _, parameter in named:
        parameter.requires_grad_(id(parameter) in wanted)


def _first(config: Any, *names: str, default: int = 0) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), default)


@dataclass(frozen=True)
class Shape:
    class_name: str
    parameters: int
    """Of the model itself, without adapters."""
    trainable: int
    adapter: int
    layers: int
    layer_parameters: int
    """Of the largest layer."""
    largest_parameter: int
    smallest_matrix: int
    """In the layers."""
    trained_tensors: tuple[int, ...]
    """The size of each tensor that trains, in the model's order."""
    layer_matrix_parameters: int
    """In all the layers' matrices, stacks of experts included."""
    linear_parameters: int
    """In the layers' linear modules: what 4-bit loading quantizes."""
    active_parameters: int
    """Matrix weights that a token passes through in the layers; of an MoE's experts, only the chosen."""
    hidden: int
    attention_width: int
    key_width: int
    mlp_width: int
    gated: bool
    chosen_experts: int
    """For each token; 0 in a dense model."""
    vocabulary: int
    """The width of the output head: 1 for a reward model."""
    tied: bool
    head_trains: bool
    """Whether the LM head's own weight does, and so presumably the embedding's."""
    caps_logits: bool
    window: int | None
    """Where every layer has a sliding window."""

    @classmethod
    def of(cls, config: Any, options: Options) -> "Shape":
        """Whatever is wrong with the model, `--trainable` or the LoRA targets shows here, before any weight loads."""
        from zerotune.model.adapters import add_to_skeleton

        scalar = options.objective == "reward"
        try:
            model = skeleton(config, scalar, options.trust_remote_code)
        except Exception as error:
            kind = "a reward model" if scalar else "a causal language model"
            raise UserError(f"{options.model_name} cannot be built as {kind}: {first_line(error)[:200]}") from None
        text, layers = config.get_text_config(), decoder_layers(model)
        hidden, heads = _first(text, "hidden_size"), _first(text, "num_attention_heads", default=1)
        head_size = _first(text, "head_dim", default=hidden // heads)
        experts = _first(text, "num_local_experts", "num_experts", "n_routed_experts")
        chosen = _first(text, "num_experts_per_tok")
        matrices = [(name, each) for layer in layers for name, each in layer.named_parameters() if each.dim() > 1]
        routed = sum(each.numel() for name, each in matrices if experts and re.search(r"(^|\.)experts\.", name))
        unrouted = sum(each.numel() for _, each in matrices) - routed
        mlp = _first(text, "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
        sliding = set(getattr(text, "layer_types", None) or ["sliding_attention"]) == {"sliding_attention"}
        parameters = sum(each.numel() for each in model.parameters())
        head = None if scalar else model.get_output_embeddings()
        sizes: dict[str, Any] = {
            "layer_parameters": max((sum(each.numel() for each in layer.parameters()) for layer in layers), default=0),
            "largest_parameter": max(each.numel() for each in model.parameters()),
            "smallest_matrix": min((each.numel() for _, each in matrices), default=0),
            "layer_matrix_parameters": routed + unrouted,
            "linear_parameters": sum(each.numel() for _, each in matrices if each.dim() == 2),
            "active_parameters": unrouted + routed * chosen // max(1, experts),
            "gated": any("gate" in name for name, _ in matrices),
            "tied": head is not None and head.weight is model.get_input_embeddings().weight,
        }
        if options.adapted:
            add_to_skeleton(model, options)
        elif options.trainable:
            freeze_unmatched(model, options.trainable)
        trained = tuple(each.numel() for each in model.parameters() if each.requires_grad)
        return cls(
            class_name=type(model).__name__,
            parameters=parameters,
            trainable=sum(trained),
            adapter=sum(trained) if options.adapted else 0,
            trained_tensors=trained,
            head_trains=head is not None and head.weight.requires_grad,
            layers=len(layers),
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

    def flops(self, example: Example) -> float:
        """The necessary work of a forward and backward pass: no recomputation, padding or unsupervised head rows."""
        context = len(example.context)
        pairs = self._attended(context)
        pairs += sum(
            self._attended(context + len(each.ids)) - self._attended(context) for each in example.continuations
        )
        return self._flops(example.tokens, example.learned, pairs)

    def flops_per_token(self, length: float, learned_share: float) -> float:
        """The same for a mean token, in sequences of this length."""
        return self._flops(1, learned_share, self._attended(round(length)) / round(length))

    def _flops(self, tokens: float, learned: float, pairs: float) -> float:
        # A weight costs 2 forward, 2 for its input's gradient, and 2 more for its own if it trains.
        per_weight = 4.0 if self.adapter else 4 + 2 * self.trainable / self.parameters
        weights = self.active_parameters * tokens + self.hidden * self.vocabulary * learned
        attention = 12 * self.layers * self.attention_width * pairs
        return per_weight * weights + 6 * self.adapter * tokens + attention
