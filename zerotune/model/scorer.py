"""The module that DeepSpeed wraps: a micro-batch in, what the objective asked for out."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zerotune.model import attention, routing
from zerotune.model.backends import BACKENDS
from zerotune.model.batch import Batch
from zerotune.model.head import ChunkedHead, Transform
from zerotune.model.shape import shape_of, size_of

Output = Literal["total", "logps", "logps+values", "rewards"]
"""The sum of the targets' log-probs; each one's; each one's with a value; or a scalar for each sequence."""


@dataclass(frozen=True)
class Path:
    """How the model runs, as the self-check decided."""

    own_attention: str
    """What the model uses for padded batches and for generating."""
    backend: str | None = None
    """The attention back end for packed rows. None: padded."""
    split_head: bool = False
    """Whether the head can run apart from the model's own forward, at the supervised positions only."""
    leaf_layers: bool = False
    """Whether ZeRO-3 can treat each layer as one unit."""
    alone: bool = False
    """Whether an example's length affects the others in its micro-batch, so that each needs its own."""

    @property
    def attention(self) -> str:
        """As transformers knows it."""
        return attention.NAME if self.backend else self.own_attention

    def __str__(self) -> str:
        layout = f"packed, {self.backend} attention" if self.backend else f"padded, {self.own_attention} attention"
        return f"{layout}, {'chunked head' if self.split_head else 'full logits'}"


class ScalarHead(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias).float().squeeze(-1)


class Scorer(nn.Module):
    def __init__(self, model: Any, path: Path, output: Output, router_weight: float = 0.0) -> None:
        super().__init__()
        self.model = model  # first, so that shared parameters go by the model's names for them
        self.path, self.output, self.router_weight = path, output, router_weight
        self.head: nn.Module | None = None
        if path.split_head and output == "rewards":
            self.head = ScalarHead(model.score.weight, model.score.bias)
        elif path.split_head:
            self.head = ChunkedHead(model.get_output_embeddings(), Transform.of(model.config))
        if output == "logps+values":
            like = model.get_input_embeddings().weight
            width = shape_of(like)[1] if path.split_head else model.config.get_text_config().hidden_size
            self.value_head = ScalarHead(nn.Parameter(like.new_zeros(1, width)), nn.Parameter(like.new_zeros(1)))
        model.set_attn_implementation(path.attention)

    @property
    def main_output(self) -> str:
        return self.output.partition("+")[0]

    @property
    def pad_id(self) -> int | None:
        """It matters only to where a reward is read."""
        return getattr(self.model.config.get_text_config(), "pad_token_id", None) if self.output == "rewards" else None

    @property
    def trainable(self) -> int:
        return sum(size_of(each) for each in self.parameters() if each.requires_grad)

    @contextlib.contextmanager
    def own_attention(self) -> Iterator[Any]:
        """The model as transformers runs it, for generating."""
        self.model.set_attn_implementation(self.path.own_attention)
        try:
            yield self.model
        finally:
            self.model.set_attn_implementation(self.path.attention)

    def set_mode(self, training: bool, dropout: bool) -> None:
        """`dropout` is the model's own. LoRA's is on whenever the model trains."""
        self.train(training and dropout)
        for name, module in self.named_modules():
            if name.endswith("lora_dropout"):
                module.train(training)

    def forward(self, *, batch: Batch) -> dict[str, Tensor]:
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.spans is not None and self.path.backend:
            inputs |= {
                "position_ids": batch.position_ids,
                "packing": attention.Packing(batch.spans, BACKENDS[self.path.backend]),
            }
        else:
            inputs["attention_mask"] = batch.attention_mask
        balances = self.router_weight > 0 and torch.is_grad_enabled()
        if balances or getattr(self.model.config, "output_router_logits", False):
            inputs["output_router_logits"] = balances

        if self.head is None:
            outputs = self.model(**inputs, output_hidden_states=self.output == "logps+values")
            scores = self._from_logits(outputs.logits, batch)
            hidden = outputs.hidden_states and outputs.hidden_states[-1]
        else:
            outputs = self.model.base_model(**inputs)
            hidden = outputs.last_hidden_state
            if self.output == "rewards":
                scores = self.head(hidden.flatten(0, 1)[batch.last])
            else:
                scores = self.head(
                    hidden.flatten(0, 1).index_select(0, batch.predictors), batch.targets, self.output == "total"
                )
        result = {self.main_output: scores}
        if self.output == "logps+values":
            result["values"] = self.value_head(hidden.flatten(0, 1).index_select(0, batch.predictors))
        if balances and outputs.router_logits:
            result["router_loss"] = routing.balancing_loss(outputs.router_logits, batch, self.model.config)
        return result

    def _from_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.output == "rewards":
            return logits.float().squeeze(-1)
        logps = -nn.functional.cross_entropy(
            logits.flatten(0, 1)[batch.predictors].float(), batch.targets, reduction="none"
        )
        return logps.sum() if self.output == "total" else logps
