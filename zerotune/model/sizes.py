"""A model's sizes, from its config alone: for FLOP counts, bucket sizes and the memory plan."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zerotune.data.images.record import StoredImage
from zerotune.errors import UserError, first_line
from zerotune.formats import Json
from zerotune.model.loading.blueprint import blueprint
from zerotune.model.loading.load import quantizes_experts
from zerotune.model.lora import adapters, targets
from zerotune.model.recurrence import recurrent
from zerotune.model.structure import towers
from zerotune.model.structure.skeleton import decoder_layers, fused_weights, layer_configs, recurrent_modules
from zerotune.model.tower_sizes import TowerSizes
from zerotune.model.transforms import tiling
from zerotune.options.resolved import ModelSpec
from zerotune.packing.tree import Branch

_ERROR_CHARACTERS_SHOWN = 200


def _first(config: object, *names: str, default: int = 0) -> int:
    """The first of these attributes that is an integer other than 0. Families have different names for one size."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, int) and value:
            return value
    return default


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _causal_pairs(length: int) -> int:
    return length * (length + 1) // 2


class Attention(NamedTuple):
    """One kind of attention layer."""

    width: int
    key_width: int
    window: int | None
    chunk: int | None
    heads: int
    key_heads: int

    def widths_on_a_rank(self, ranks: int) -> tuple[float, float]:
        """The busiest rank's query and key widths if this many exchange heads for tokens, times their number."""
        heads = math.ceil(self.heads / ranks)
        group = self.heads // self.key_heads
        # Where a rank's heads do not line up with the groups, keys are repeated, at worst for each query head.
        key_heads = heads
        if self.heads % ranks == 0 and (heads % group == 0 or group % heads == 0):
            key_heads = math.ceil(heads / group)
        head_size = self.width / self.heads
        return ranks * heads * head_size, ranks * key_heads * head_size

    def pairs(self, length: int) -> int:
        """The query-key pairs in a causal sequence."""
        if self.chunk:
            chunks, rest = divmod(length, self.chunk)
            return chunks * _causal_pairs(self.chunk) + _causal_pairs(rest)
        # The first queries see every key so far. Each later one sees a full window.
        window = min(length, self.window or length)
        return _causal_pairs(window) + (length - window) * window


def _attention_of(config: PreTrainedConfig, layer_type: str) -> Attention:
    heads = _first(config, "num_attention_heads", default=1)
    key_heads = _first(config, "num_key_value_heads", default=heads)
    head_size = _first(config, "head_dim", default=_first(config, "hidden_size") // heads)
    window = None
    chunk = None
    if layer_type == "sliding_attention":
        window = _first(config, "sliding_window") or None
    elif layer_type == "chunked_attention":
        chunk = _first(config, "attention_chunk_size") or None
    return Attention(heads * head_size, key_heads * head_size, window, chunk, heads, min(heads, key_heads))


def _attention_layers(model: PreTrainedModel) -> Counter[Attention]:
    mixers = set(recurrent_modules(model))
    layers = decoder_layers(model)
    # A config that has a window and no layer types applies the window in every layer.
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ["sliding_attention"] * len(layers)
    kinds = Counter[Attention]()
    for layer, config, layer_type in zip(layers, layer_configs(model), layer_types, strict=False):
        modules = set(layer.modules()) - mixers  # A recurrent module may have "Attention" in its name too.
        if any(re.search("Attention|Attn", type(module).__name__) for module in modules):
            kinds[_attention_of(config, layer_type)] += 1
    return kinds


def _state_size(mixer: nn.Module) -> int:
    """The elements in the recurrent state of a gated delta net or a Mamba layer."""
    delta_net = _first(mixer, "value_dim") * _first(mixer, "head_k_dim")
    return delta_net or _first(mixer, "intermediate_size") * _first(mixer, "ssm_state_size")


def _skeletons(config: PreTrainedConfig, spec: ModelSpec) -> tuple[PreTrainedModel, PreTrainedModel]:
    """The model on the meta device, without its towers and with them."""
    try:
        form = blueprint(config, spec)
        model = form.skeleton(config, spec.trust_remote_code)
        if not form.towers:
            return model, model
        return model, form._replace(towers=()).skeleton(config, spec.trust_remote_code)
    except UserError:
        raise
    except Exception as error:
        kind = "a causal language model"
        if spec.has_score_head:
            kind = "a classifier" if spec.classes else "a reward model"
        reason = first_line(error)[:_ERROR_CHARACTERS_SHOWN]
        raise UserError(f"{spec.name} cannot be built as {kind}: {reason}") from None


def _matrices(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The layer's weights that take part in a matmul, with their names."""
    for module_name, module in layer.named_modules():
        if isinstance(module, nn.Embedding):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dim() > 1:
                yield f"{module_name}.{name}", parameter


def _quantizable_sizes(layers: Iterable[nn.Module], includes_experts: bool) -> list[int]:
    """The size of each weight that 4-bit loading quantizes."""
    sizes = []
    for layer in layers:
        for module in layer.modules():
            if isinstance(module, nn.Linear | Conv1D):
                sizes.append(module.weight.numel())
            if includes_experts:
                for name in fused_weights(module):
                    sizes.append(module.get_parameter(name).numel())
    return sizes


class _Routing(NamedTuple):
    """An MoE's number of experts per layer and per token, as its config says."""

    experts: int
    chosen: int

    def active(self, expert_parameters: int) -> int:
        """How many of the experts' parameters one token passes through."""
        return expert_parameters * self.chosen // max(1, self.experts)


def _matrix_sizes(layers: Iterable[nn.Module], text: PreTrainedConfig, routing: _Routing) -> Json:
    """The fields of `ModelSizes` that describe the decoder layers' matrices and experts."""
    matrices: list[tuple[str, Tensor]] = []
    for layer in layers:
        matrices.extend(_matrices(layer))
    sizes = [matrix.numel() for _, matrix in matrices]
    routed = 0
    if routing.experts:
        routed = _count(matrix for name, matrix in matrices if re.search(r"(^|\.)experts\.", name))
    unrouted = sum(sizes) - routed

    mlp_width = _first(text, "intermediate_size", "ffn_dim", "n_inner", default=4 * _first(text, "hidden_size"))
    experts = 0
    chosen_experts = 0
    if routed:  # A config may name experts that none of the layers has.
        experts = routing.experts
        chosen_experts = routing.chosen
        mlp_width = routing.chosen * _first(text, "moe_intermediate_size", default=mlp_width)
    return {
        "smallest_matrix": min(sizes, default=0),
        "layer_matrix_parameters": sum(sizes),
        "active_parameters": unrouted + routing.active(routed),
        "gated": any("gate" in name for name, _ in matrices),
        "mlp_width": mlp_width,
        "experts": experts,
        "chosen_experts": chosen_experts,
    }


def _mlp_parameters(layer: nn.Module) -> list[Tensor]:
    return [parameter for module in tiling.mlps(layer) for parameter in module.parameters()]


def _layer_sizes(model: PreTrainedModel, config: PreTrainedConfig, spec: ModelSpec) -> Json:
    """The other fields of `ModelSizes` that describe the decoder layers."""
    layers = decoder_layers(model)
    attention = _attention_layers(model)
    quantizable = _quantizable_sizes(layers, quantizes_experts(config, replace(spec, load_in_4bit=True)))
    return {
        "layers": len(layers),
        "layer_parameters": max((_count(layer.parameters()) for layer in layers), default=0),
        "tiled_parameters": max((_count(_mlp_parameters(layer)) for layer in layers), default=0),
        "quantizable": sum(quantizable),
        "largest_quantizable": max(quantizable, default=0),
        "attention": tuple(attention.items()),
        "attention_width": max((kind.width for kind in attention), default=0),
        "key_width": max((kind.key_width for kind in attention), default=0),
        "state_size": sum(map(_state_size, recurrent_modules(model))),
        "kernel_packages": tuple(recurrent.kernel_packages(model).items()),
    }


def _in_image_towers(model: PreTrainedModel) -> list[Tensor]:
    return [parameter for module in towers.of_images(model).values() for parameter in module.parameters()]


def _trained_sizes(model: PreTrainedModel, spec: ModelSpec, routing: _Routing) -> Json:
    """The fields of `ModelSizes` that describe what trains, in a model that `mark_trainable` has prepared."""
    trained = tuple(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    adapter = 0
    active_adapter = 0
    if spec.uses_lora:
        adapter = sum(trained)
        on_experts = 0
        for name, parameter in model.named_parameters():
            if re.search(r"\.experts\..*lora_", name):
                on_experts += parameter.numel()
        on_tower = _count(parameter for parameter in _in_image_towers(model) if parameter.requires_grad)
        active_adapter = adapter - on_tower - on_experts + routing.active(on_experts)
    return {
        "trainable": sum(trained),
        "trained_tensors": trained,
        "adapter": adapter,
        "active_adapter": active_adapter,
        "adapted": adapters.adapted(model),
    }


@dataclass(frozen=True)
class ModelSizes:
    """A model's parameter counts and widths, from which its FLOPs and its memory follow."""

    class_name: str
    parameters: int
    """The model's own parameters, without those of an adapter or of the towers that are not part of it."""
    tower_parameters: int
    """Those of a multimodal model's towers that are not part of it. They are exported unchanged."""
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
    tiled_parameters: int
    """The most parameters that any one layer has in MLPs that can run in tiles."""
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
    tower: TowerSizes | None = None
    """The vision tower, if the run reads images."""

    @classmethod
    def of(cls, config: PreTrainedConfig, spec: ModelSpec) -> "ModelSizes":
        """Measure the model on the meta device. A mistake in `--trainable` or in the LoRA targets shows here."""
        model, with_towers = _skeletons(config, spec)
        text = next(iter(layer_configs(model)), config.get_text_config())
        routing = _Routing(
            experts=_first(text, "num_local_experts", "num_experts", "n_routed_experts"),
            chosen=_first(text, "num_experts_per_tok", "top_k_experts", "moe_topk"),
        )
        if spec.classes and not hasattr(model, "score"):
            raise UserError(
                f"{spec.name} cannot be trained as a classifier, because {type(model).__name__} has no linear head on "
                "its last token. Encoders such as BERT, RoBERTa and T5 are not supported. Name a decoder-only "
                "language model, such as Qwen or Llama."
            )
        head = None
        vocabulary = len(spec.classes) or 1
        if not spec.has_score_head:
            head = model.get_output_embeddings()
            vocabulary = _first(text, "vocab_size")

        # The base model is measured first, because `mark_trainable` adds the adapter's parameters to it in place.
        parameters = _count(model.parameters())
        tower_parameters = _count(with_towers.parameters()) - parameters
        largest_parameter = max(parameter.numel() for parameter in model.parameters())
        layer_sizes = _layer_sizes(model, config, spec)
        matrix_sizes = _matrix_sizes(decoder_layers(model), text, routing)
        tied = head is not None and head.weight is model.get_input_embeddings().weight
        tower = None
        if spec.loading.reads_images:
            tower = TowerSizes(_count(_in_image_towers(with_towers)), trains=bool(_in_image_towers(model)))
        skipped_targets: tuple[str, ...] = ()
        if spec.new_lora and not spec.loading.lets_peft_choose:
            skipped_targets = tuple(targets.choose(model, spec.lora_targets).skipped)

        adapters.mark_trainable(model, spec)
        return cls(
            class_name=type(model).__name__,
            parameters=parameters,
            tower_parameters=tower_parameters,
            largest_parameter=largest_parameter,
            skipped_targets=skipped_targets,
            tensors=tuple(parameter.numel() for parameter in model.parameters()),
            stored_bytes=getattr(config.dtype, "itemsize", 0),
            hidden=_first(text, "hidden_size"),
            vocabulary=vocabulary,
            tied=tied,
            head_trains=head is not None and head.weight.requires_grad,
            caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
            tower=tower,
            **layer_sizes,
            **matrix_sizes,
            **_trained_sizes(model, spec, routing),
        )

    def _attended(self, length: int) -> int:
        """The query-key pairs of a causal sequence in all layers, each times its layer's width."""
        return sum(count * kind.width * kind.pairs(length) for kind, count in self.attention)

    def widths_on_a_rank(self, ranks: int) -> tuple[float, float]:
        """The greatest of the layers' `Attention.widths_on_a_rank`. Without attention, the hidden size counts."""
        by_kind = [kind.widths_on_a_rank(ranks) for kind, _ in self.attention]
        return max(by_kind, default=(self.hidden, self.hidden))

    def attention_flops_per_token(self, length: float) -> float:
        """The part of `flops_per_token` that is attention's own."""
        return self._flops(0, 0, self._attended(round(length)) / round(length))

    def layer_flops(self, start: int, end: int) -> float:
        """The layers' FLOPs for a sequence's tokens from `start` up to `end`: both passes, without recomputation."""
        return self._flops(end - start, 0, self._attended(end) - self._attended(start))

    def head_flops(self, predictions: int) -> float:
        """The head's FLOPs in both passes."""
        return self._flops(0, predictions, 0)

    def image_flops(self, image: StoredImage) -> int:
        """The vision tower's FLOPs for an image: the forward pass and, if it trains, the backward pass."""
        return self.tower.flops(image.placeholders) if self.tower else 0

    def without_image_flops(self) -> "ModelSizes":
        """The sizes for a pass in which the tower does not run."""
        return replace(self, tower=None)

    def flops(self, branches: Iterable[Branch], predictions: int) -> float:
        """The FLOPs that training on these branches takes. Padding does not count, and a shared prefix counts once."""
        in_layers = sum(self.layer_flops(depth, len(path)) for path, depth in branches)
        return in_layers + self.head_flops(predictions)

    def flops_per_token(self, length: float, target_share: float) -> float:
        """The mean FLOPs per token, in sequences of this length."""
        pairs_per_token = self._attended(round(length)) / round(length)
        return self._flops(1, target_share, pairs_per_token)

    def _flops(self, tokens: float, targets: float, pairs: float) -> float:
        # A weight costs 2 forward, 2 for its input's gradient, and 2 more for its own if it trains.
        per_weight = 4.0
        if not self.adapter:
            per_weight += 2 * self.trainable / self.parameters
        weights = self.active_parameters * tokens + self.hidden * self.vocabulary * targets
        # A token reads a recurrent state and writes to it, as it would with two matrices of that size that train.
        per_token = 6 * self.active_adapter + 12 * self.state_size
        # Attention has two matmuls, for the scores and for the values. Each costs 2 forward and 4 backward.
        attention = 12 * pairs
        return per_weight * weights + per_token * tokens + attention
