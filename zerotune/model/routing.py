"""A mixture of experts' load-balancing loss (Switch Transformer, eq. 4), taken for each example on its own.

transformers multiplies two means over the micro-batch, which would change with the packing.
"""

from collections.abc import Sequence

import torch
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
    """The sum of the examples' losses. For one example it equals transformers' `load_balancing_loss_func`."""
    chosen = config.get_text_config().num_experts_per_tok
    weights, picks = [], []
    for logits in router_logits:
        weights.append(logits.reshape(len(batch.example_of_token), -1).float().softmax(-1))
        picks.append(torch.zeros_like(weights[-1]).scatter_(1, weights[-1].topk(chosen).indices, 1.0))

    def mean_by_example(layers: list[Tensor]) -> Tensor:  # [examples, experts]
        per_token = torch.stack(layers).mean(0)
        per_token = torch.cat([per_token, torch.ones_like(per_token[:, :1])], dim=1)
        sums = per_token.new_zeros(batch.examples + 1, per_token.shape[1]).index_add(
            0, batch.example_of_token, per_token
        )
        return sums[:-1, :-1] / sums[:-1, -1:]

    return weights[0].shape[1] * (mean_by_example(weights) * mean_by_example(picks)).sum()
