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
    return float(getattr(text, "router_aux_loss_coef", None) or 0.0) if override is None else override


def balancing_loss(router_logits: Sequence[Tensor], batch: Batch, config: PreTrainedConfig) -> Tensor:
    """The sum of the examples' losses. For one sequence it equals transformers' `load_balancing_loss_func`.

    A chat's loss is the mean over its sequences. A token that several sequences share counts in each of them.
    """
    chosen = config.get_text_config().num_experts_per_tok
    weights, picks = [], []
    for logits in router_logits:
        weights.append(logits.reshape(batch.input_ids.numel(), -1).float().softmax(-1))
        picks.append(torch.zeros_like(weights[-1]).scatter_(1, weights[-1].topk(chosen).indices, 1.0))

    def mean_by_group(layers: list[Tensor]) -> Tensor:  # [groups, experts]
        over_layers = batch.by_slot(torch.stack(layers).mean(0))
        return F.embedding_bag(batch.groups.slots, over_layers, batch.groups.starts, mode="mean")

    return weights[0].shape[1] * ((mean_by_group(weights) * mean_by_group(picks)).sum(1) * batch.groups.weights).sum()
