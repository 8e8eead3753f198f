"""A mixture of experts' load-balancing loss (Switch Transformer, eq. 4), taken for each example on its own.

transformers multiplies two means over the micro-batch, which would change with the packing.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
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


def balancing_loss(router_logits: Sequence[Tensor], batch: Batch, config: PreTrainedConfig) -> Tensor:
    """The sum of the examples' losses. For one sequence it equals transformers' `load_balancing_loss_func`.

    A chat's loss is the mean over its sequences. A token that several sequences share counts in each of them.
    """
    experts_per_token = config.get_text_config().num_experts_per_tok
    probabilities = []  # For each layer, [tokens, experts].
    selections = []  # The same shapes, with 1 for the experts that a token is routed to and 0 for the others.
    for logits in router_logits:
        probability = logits.reshape(batch.input_ids.numel(), -1).float().softmax(-1)
        top_experts = probability.topk(experts_per_token).indices  # [tokens, experts_per_token]
        probabilities.append(probability)
        selections.append(torch.zeros_like(probability).scatter_(1, top_experts, 1.0))

    def mean_by_group(layers: list[Tensor]) -> Tensor:  # [groups, experts]
        # `by_slot` is a collective if the ranks have divided the common prefix, since a mean needs all its tokens.
        over_layers = batch.by_slot(torch.stack(layers).mean(0))  # [slots, experts]
        return F.embedding_bag(batch.groups.slots, over_layers, batch.groups.starts, mode="mean")

    mean_probability = mean_by_group(probabilities)
    routed_fraction = mean_by_group(selections)
    per_group = (mean_probability * routed_fraction).sum(1)  # [groups]
    experts = probabilities[0].shape[1]
    return experts * (per_group * batch.groups.weights).sum()
