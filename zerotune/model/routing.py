"""A mixture of experts' load-balancing loss (Switch Transformer, eq. 4), taken for each example on its own.

transformers multiplies two means over the micro-batch, which would change with the packing.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from zerotune.packing.batch import Batch


def loss_weight(config: PreTrainedConfig, override: float | None) -> float:
    """The weight of the load-balancing loss: the override, or else the config's. It is 0 for a dense model."""
    text = config.get_text_config()
    if not (getattr(text, "num_experts_per_tok", None) and hasattr(text, "output_router_logits")):
        return 0.0
    if override is not None:
        return override
    return float(getattr(text, "router_aux_loss_coef", None) or 0.0)


def _softmax(logits: Tensor) -> Tensor:
    return logits.float().softmax(-1)


def balancing_loss(router_logits: Sequence[Tensor], batch: Batch, config: PreTrainedConfig) -> Tensor:
    """The sum of the examples' losses. For one sequence it equals transformers' `load_balancing_loss_func`.

    A chat's loss is the mean over its sequences. A token that several sequences share counts in each of them.
    """
    experts_per_token = config.get_text_config().num_experts_per_tok
    groups = batch.groups
    assert groups is not None
    tokens = batch.input_ids.numel()
    # Both are [tokens, experts], and summed over the layers.
    probabilities = torch.zeros((), device=batch.input_ids.device)
    selections = probabilities
    for logits in router_logits:
        # Only the logits are saved for the backward pass, and not an fp32 softmax for every layer.
        probability = checkpoint(_softmax, logits.reshape(tokens, -1), use_reentrant=False, preserve_rng_state=False)
        top_experts = probability.detach().topk(experts_per_token).indices  # [tokens, experts_per_token]
        probabilities = probabilities + probability
        selections = selections + torch.zeros_like(probability).scatter_(1, top_experts, 1.0)

    def mean_by_group(total: Tensor) -> Tensor:  # [groups, experts]
        # `by_slot` is a collective if the ranks have divided any of the row, since a mean needs all its tokens.
        over_layers = batch.by_slot(total / len(router_logits))  # [slots, experts]
        return F.embedding_bag(groups.slots, over_layers, groups.starts, mode="mean")

    mean_probability = mean_by_group(probabilities)
    routed_fraction = mean_by_group(selections)
    per_group = (mean_probability * routed_fraction).sum(1)  # [groups]
    experts = probabilities.shape[1]
    return experts * (per_group * groups.weights).sum()
