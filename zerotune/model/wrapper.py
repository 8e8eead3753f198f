"""The module that DeepSpeed wraps. It takes a micro-batch, and returns the outputs that the objective declared."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zerotune.attention import interface
from zerotune.distributed.parameters import shape_of, size_of
from zerotune.model import goals, routing
from zerotune.model.head import ChunkedLMHead, LogitTransform
from zerotune.model.outputs import DISTILLED, Output
from zerotune.model.skeleton import body
from zerotune.packing.batch import Batch
from zerotune.packing.tree import Layout, layout_of


@dataclass(frozen=True)
class ForwardPath:
    """How the model runs, as the self-check decided."""

    own_attention: str
    """The attention implementation of transformers that is used for padded batches and for generation."""
    backends: tuple[str, ...] = ()
    """The attention back ends for packed rows, best first. With none, batches are padded."""
    chunked_head: bool = False
    """Whether the head can run apart from the model's own forward, and so only where there is a target."""
    leaf_layers: bool = False
    """Whether ZeRO-3 can treat each decoder layer as one unit."""
    runs_examples_alone: bool = False
    """Whether an example's length affects the others in its micro-batch, so that each needs its own."""
    logit_transform: LogitTransform = LogitTransform()
    shares_prefixes: bool = True
    divides_trunk: bool = False
    """Whether the ranks may each compute a piece of the prefix that a whole step shares."""
    has_unshared_modules: bool = False
    """Whether some module may run on each sequence of a packed row separately."""

    @property
    def layout(self) -> Layout:
        return layout_of(bool(self.backends), self.shares_prefixes)

    @property
    def attention(self) -> str:
        """The name of the attention implementation, as transformers knows it."""
        return interface.NAME if self.backends else self.own_attention

    def __str__(self) -> str:
        layout = f"packed, {self.backends[0]}" if self.backends else f"padded, {self.own_attention}"
        return f"{layout} attention, {'chunked head' if self.chunked_head else 'full logits'}"


class HeadOptions(NamedTuple):
    """What the objective asks of the LM head."""

    temperature: float = 1.0
    top_k: int = 0
    student_vocabulary: int = 0
    """This and `top_k` are for a teacher."""


class _ScalarHead(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias).float().squeeze(-1)


class ModelWithHead(nn.Module):
    """A transformers model whose head runs only at the positions that the loss needs."""

    def __init__(
        self,
        model: PreTrainedModel,
        path: ForwardPath,
        outputs: tuple[Output, ...],
        router_weight: float = 0.0,
        options: HeadOptions | None = None,
    ) -> None:
        super().__init__()
        # Checkpoints store tensors under these attributes' names. The model comes first, so that the parameters that
        # the head shares with it go by the model's names.
        self.model = model
        self.path, self.outputs, self.router_weight = path, outputs, router_weight
        self.options = options or HeadOptions()
        self.head: nn.Module | None = None
        if path.chunked_head and "rewards" in outputs:
            self.head = _ScalarHead(model.score.weight, model.score.bias)
        elif path.chunked_head:
            self.head = ChunkedLMHead(
                model.get_output_embeddings(), path.logit_transform.tempered(self.options.temperature)
            )
        if "values" in outputs:
            like = model.get_input_embeddings().weight
            width = shape_of(like)[1] if path.chunked_head else model.config.get_text_config().hidden_size
            self.value_head = _ScalarHead(nn.Parameter(like.new_zeros(1, width)), nn.Parameter(like.new_zeros(1)))
        model.set_attn_implementation(path.attention)

    @property
    def pad_id(self) -> int | None:
        """It matters only to where a score head reads."""
        return getattr(self.model.config.get_text_config(), "pad_token_id", None) if "rewards" in self.outputs else None

    @property
    def trainable(self) -> int:
        return sum(size_of(parameter) for parameter in self.parameters() if parameter.requires_grad)

    @contextlib.contextmanager
    def own_attention(self) -> Iterator[PreTrainedModel]:
        """The model as transformers runs it, for generation."""
        self.model.set_attn_implementation(self.path.own_attention)
        try:
            yield self.model
        finally:
            self.model.set_attn_implementation(self.path.attention)

    def set_mode(self, training: bool, dropout: bool) -> None:
        """`dropout` turns on the model's own dropout. LoRA's dropout is on whenever the model trains."""
        self.train(training and dropout)
        for name, module in self.named_modules():
            if name.endswith("lora_dropout"):
                module.train(training)

    def _inputs(self, batch: Batch, with_router_logits: bool) -> dict[str, object]:
        inputs: dict[str, object] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.schedule is not None and batch.position_ids is not None:
            inputs["position_ids"] = batch.position_ids
            inputs["packing"] = interface.Packing(batch.schedule, batch.position_ids, self.path.backends)
        else:
            inputs["attention_mask"] = batch.attention_mask
        if with_router_logits or getattr(self.model.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = with_router_logits
        return inputs

    def _distilled(
        self, predicting: Tensor, batch: Batch, teacher: Callable[[slice], Tensor] | None
    ) -> dict[Output, Tensor]:
        """The outputs of a teacher or of its student."""
        assert self.head is not None
        targets, first = batch.predicted_ids, batch.target_of_prediction
        if "logits" in self.outputs:
            return {"logits": self.head(predicting, targets, goal=None)}
        if "top_k" in self.outputs:
            top = predicting.new_empty(len(targets), 2 * self.options.top_k + 1, dtype=torch.float32)
            self.head(predicting, targets, goal=goals.TopK(top, self.options.student_vocabulary))
            return {"top_k": top[batch.prediction_of_target]}
        if "teacher" in batch.extras:
            logps = torch.empty_like(batch.multiplicity)
            goal = goals.ForwardKL(batch.extras["teacher"][first], batch.extras["target_weight"][first], logps)
            total = self.head(predicting, targets, batch.multiplicity, goal=goal)
            return {"total_divergence": -total, "total_logp": logps @ batch.multiplicity}
        reverse = goals.ReverseKL(teacher) if teacher else goals.target_logp  # A dummy batch may have no teacher.
        return {"total_divergence": -self.head(predicting, targets, batch.multiplicity, goal=reverse)}

    def forward(
        self, *, batch: Batch, per_target: bool = False, teacher: Callable[[slice], Tensor] | None = None
    ) -> dict[Output, Tensor]:
        """With `per_target`, a model that was built for `total_logp` returns `logps`.

        `teacher` gives a loaded teacher's logits for a range of the batch's predictions.
        """
        has_router_loss = self.router_weight > 0 and torch.is_grad_enabled()
        inputs, only_total = self._inputs(batch, has_router_loss), "total_logp" in self.outputs and not per_target
        if self.head is None:
            states = self.model(**inputs, output_hidden_states="values" in self.outputs)
            hidden = states.hidden_states and states.hidden_states[-1].flatten(0, 1)
        else:
            states = body(self.model)(**inputs)
            hidden = batch.by_slot(states.last_hidden_state.flatten(0, 1))

        result: dict[Output, Tensor] = {}
        is_likeliest = None
        if only_total and not torch.is_grad_enabled():
            is_likeliest = torch.empty_like(batch.predicted_ids, dtype=torch.bool)
        if not DISTILLED.isdisjoint(self.outputs):
            result = self._distilled(hidden.index_select(0, batch.predictors), batch, teacher)
        elif "rewards" in self.outputs and self.head is None:
            result["rewards"] = states.logits.float().squeeze(-1)
        elif "rewards" in self.outputs and self.head is not None:
            result["rewards"] = self.head(hidden[batch.score_slots])
        elif only_total and self.head is not None:
            predicting = hidden.index_select(0, batch.predictors)
            result["total_logp"] = self.head(predicting, batch.predicted_ids, batch.multiplicity, is_likeliest)
        else:
            if self.head is None:
                logits = states.logits.flatten(0, 1)[batch.predictors].float() / self.options.temperature
                logps = -nn.functional.cross_entropy(logits, batch.predicted_ids, reduction="none")
                is_likeliest = None if is_likeliest is None else logits.argmax(-1) == batch.predicted_ids
            else:
                logps = self.head(hidden.index_select(0, batch.predictors), batch.predicted_ids)
            logps = logps.index_select(0, batch.prediction_of_target)
            result |= {"total_logp": logps.sum()} if only_total else {"logps": logps}
        if is_likeliest is not None:
            result["correct_tokens"] = is_likeliest[batch.prediction_of_target].sum()
        if "values" in self.outputs:
            values = self.value_head(hidden.index_select(0, batch.predictors))
            result["values"] = values.index_select(0, batch.prediction_of_target)
        if has_router_loss and states.router_logits:
            result["router_loss"] = routing.balancing_loss(states.router_logits, batch, self.model.config)
        return result
