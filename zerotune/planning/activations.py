"""The memory that a micro-batch's activations take on a rank, at each of the moments at which they may peak."""

import math
from collections.abc import Sequence

from zerotune.attention.tree import GROUP_ELEMENTS
from zerotune.engine.runner import BLOCK_PER_RANK, INFERENCE_BUDGET
from zerotune.model.heads.lm import chunk_tokens
from zerotune.model.transforms import fusion
from zerotune.model.transforms.offloading import BLOCK_BYTES
from zerotune.planning.dry_run import Saved
from zerotune.planning.scenario import Scenario

_FP32_BYTES = 4
_HALF_BYTES = 2
# These two count tensors of the size of the queries, in attention's backward pass.
_ATTENTION_BUFFERS = 6.5  # The gradients, their fp32 sums over several calls, and the kernel's workspace.
_GROUP_COPIES = 3.5  # A group of heads is copied out of the operands, the output and its gradient.


def _is_tiled(scenario: Scenario, tokens: float) -> bool:
    return scenario.can_tile and 0 < scenario.execution.mlp_tile_tokens < tokens


def _is_offloaded(scenario: Scenario, tokens: float) -> bool:
    above = scenario.execution.offloaded_above
    return above is not None and above < tokens


def _layers(scenario: Scenario) -> Sequence[Saved]:
    """What each layer saves: as the dry run has measured it, or else by a formula."""
    sizes = scenario.sizes
    if scenario.dry_run.layers:
        return scenario.dry_run.layers
    # It saves the input and output of the MLP's activation, in a gated MLP also the value and the product, and each
    # chosen expert's input and output.
    mlp_tensors = 4 if sizes.gated else 2
    mlp = mlp_tensors * sizes.mlp_width + 2 * sizes.chosen_experts * sizes.hidden
    # It saves each norm's input, normalized value and output, the query, the key, the value and, twice, attention's
    # output.
    others = 6 * sizes.hidden + 3 * sizes.attention_width + 2 * sizes.key_width
    return [Saved(0, _HALF_BYTES * (mlp + others), 0, _HALF_BYTES * mlp)] * sizes.layers


def _attention_copies(scenario: Scenario) -> float:
    """The elements per token that a layer saves beyond those of a whole packed row."""
    sizes = scenario.sizes
    if scenario.is_padded and scenario.dry_run.layers:
        # The padded path's SDPA copies the keys and values for each query head, and its output is copied once more.
        return 3 * sizes.attention_width - 2 * sizes.key_width
    ranks = scenario.execution.ranks_per_row
    if ranks == 1:
        return 0
    # Attention's output is saved in both layouts, and heads that do not divide evenly take more than their share.
    query_width, key_width = sizes.widths_on_a_rank(ranks)
    return 2 * query_width - sizes.attention_width + 2 * (key_width - sizes.key_width)


def _saved_by_layer(scenario: Scenario, tokens: float) -> list[float]:
    """What each layer keeps for the backward pass of a micro-batch, if it has no gradient checkpointing."""
    copies = _HALF_BYTES * _attention_copies(scenario)
    longest_sequence = min(tokens, float(scenario.computed.widths.max()))
    query_key_pairs = max(longest_sequence**2, tokens * scenario.computed.sequence_length)
    is_tiled = _is_tiled(scenario, tokens)
    saved = []
    for layer in _layers(scenario):
        per_token = layer.per_token + copies
        if is_tiled:
            per_token -= layer.per_token_in_mlps
        in_half_precision = layer.constant + per_token * tokens + layer.per_pair * query_key_pairs
        saved.append(in_half_precision * scenario.element_bytes / _HALF_BYTES)
    return saved


def _saved_by_tile(scenario: Scenario) -> float:
    """What one tile of an MLP keeps while it is recomputed."""
    per_token = max(layer.per_token_in_mlps for layer in _layers(scenario))
    return scenario.execution.mlp_tile_tokens * per_token * scenario.element_bytes / _HALF_BYTES


def _tile_gradients(scenario: Scenario) -> float:
    """The fp32 sums of the gradients of one layer's MLPs."""
    sizes = scenario.sizes
    return _FP32_BYTES * sizes.tiled_parameters * sizes.trainable / (sizes.parameters + sizes.adapter)


def logits(scenario: Scenario, tokens: float) -> float:
    """One chunk in fp32, and in half precision the copy that the matmuls write and read.

    The fused kernel needs a third less, but it may fail its check.
    """
    device_type = "cuda" if scenario.device.is_gpu else "cpu"
    targets = tokens * scenario.computed.targets_per_computed_token
    vocabulary = scenario.sizes.vocabulary
    elements = min(targets, chunk_tokens(vocabulary, device_type)) * vocabulary
    bytes_per_logit = _FP32_BYTES
    if scenario.element_bytes != _FP32_BYTES:
        bytes_per_logit += scenario.element_bytes
    if scenario.sizes.caps_logits:
        bytes_per_logit += _FP32_BYTES
    return elements * bytes_per_logit


def _inputs(scenario: Scenario, tokens: float) -> float:
    """The inputs that checkpointed layers keep. With offloading, only the one in use and the next are on the device."""
    count = scenario.execution.checkpointed_layers
    if scenario.device.is_gpu and _is_offloaded(scenario, tokens):
        count = min(count, 2)
    return count * tokens * scenario.sizes.hidden * scenario.element_bytes


def _kept(scenario: Scenario, tokens: float, saved: list[float]) -> float:
    """The activations at the end of the forward pass."""
    return _inputs(scenario, tokens) + sum(saved[scenario.execution.checkpointed_layers :])


def offloaded(scenario: Scenario) -> float:
    """The host memory for a rank's largest micro-batch. The last checkpointed layer's input stays on the device."""
    tokens = scenario.micro_batch
    if not _is_offloaded(scenario, tokens):
        return 0.0
    blocks = math.ceil(tokens * scenario.sizes.hidden * scenario.element_bytes / BLOCK_BYTES)
    return max(0, scenario.execution.checkpointed_layers - 1) * blocks * BLOCK_BYTES


def _mlp_bytes(scenario: Scenario) -> float:
    """The bytes per token of one of an MLP's wide tensors."""
    sizes = scenario.sizes
    return (sizes.mlp_width + sizes.chosen_experts * sizes.hidden) * scenario.element_bytes


def _attention_buffers(scenario: Scenario, tokens: float) -> float:
    """What attention's backward pass needs. A long row runs in groups of heads, as far as it has several key heads."""
    sizes = scenario.sizes
    ranks = scenario.execution.ranks_per_row
    query_width, key_width = sizes.widths_on_a_rank(ranks)
    key_heads = math.ceil(min((kind.key_heads for kind, _ in sizes.attention), default=1) / ranks)
    queries = tokens * query_width
    group = max(GROUP_ELEMENTS["cuda"], queries / key_heads)
    if queries <= group:
        return _ATTENTION_BUFFERS * queries * scenario.element_bytes
    gradients = queries + 2 * tokens * key_width
    return (gradients + (_ATTENTION_BUFFERS + _GROUP_COPIES) * group) * scenario.element_bytes


def _layer_gradients(scenario: Scenario, tokens: float) -> float:
    """What a layer's backward pass needs beside its saved activations."""
    hidden = tokens * scenario.sizes.hidden * scenario.element_bytes
    if not _is_tiled(scenario, tokens):
        return 2 * hidden + 2 * tokens * _mlp_bytes(scenario)
    tile = scenario.execution.mlp_tile_tokens
    in_mlp = 2 * hidden + _saved_by_tile(scenario) + 2 * tile * _mlp_bytes(scenario) + _tile_gradients(scenario)
    # By the time of attention, two gradients have taken the place of what the MLP and its norm had saved.
    in_attention = _attention_buffers(scenario, tokens)
    if scenario.execution.ranks_per_row > 1:  # The output's copy in the tokens' layout is gone too.
        in_attention -= tokens * scenario.sizes.attention_width * scenario.element_bytes
    # The fused norm saves the layer's input itself, which has been counted among the checkpoints already.
    counted_twice = 0.0
    if fusion.ELEMENTWISE in scenario.execution.kernels and scenario.execution.checkpointed_layers:
        counted_twice = hidden
    return max(in_mlp, in_attention) - counted_twice


def tokens_without_gradients(scenario: Scenario) -> float:
    """The largest micro-batch of a pass without gradients. Its budget is larger, but it packs one block at a time."""
    return max(
        scenario.largest_pass, min(INFERENCE_BUDGET * scenario.budget, BLOCK_PER_RANK * scenario.computed.mean_length)
    )


def without_gradients(scenario: Scenario) -> float:
    """The activations of a pass without gradients."""
    tokens = tokens_without_gradients(scenario)
    hidden = tokens * scenario.sizes.hidden * scenario.element_bytes
    in_mlp = 3 * tokens * _mlp_bytes(scenario)
    if _is_tiled(scenario, tokens):
        in_mlp = 2 * hidden + 3 * scenario.execution.mlp_tile_tokens * _mlp_bytes(scenario)
    return 3 * hidden + max(in_mlp, logits(scenario, tokens))


def in_head(scenario: Scenario, tokens: float) -> float:
    """The activations on a GPU while the LM head runs."""
    hidden = tokens * scenario.sizes.hidden * scenario.element_bytes
    return _kept(scenario, tokens, _saved_by_layer(scenario, tokens)) + 5 * hidden + logits(scenario, tokens)


def in_layer(scenario: Scenario, tokens: float) -> float:
    """The activations on a GPU in the fullest of the layers' backward passes."""
    saved = _saved_by_layer(scenario, tokens)
    # A layer with gradient checkpointing is recomputed after the layers without it have freed their activations.
    recomputing = _inputs(scenario, tokens) + max(saved, default=0)
    return max(_kept(scenario, tokens, saved), recomputing) + _layer_gradients(scenario, tokens)


def on_a_cpu(scenario: Scenario) -> float:
    """A CPU's heap gives little back, so the peaks add up, though they do not coincide."""
    tokens = scenario.micro_batch
    saved = _saved_by_layer(scenario, tokens)
    total = _kept(scenario, tokens, saved) + 2 * max(saved, default=0) + logits(scenario, tokens)
    if _is_tiled(scenario, tokens):
        total += 2 * _saved_by_tile(scenario) + _tile_gradients(scenario)
    return total
