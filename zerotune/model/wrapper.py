"""The module that DeepSpeed wraps. It takes a micro-batch, and returns the outputs that the objective declared."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zerotune.distributed import patches
from zerotune.distributed.parameters import shape_of, size_of
from zerotune.model import layer_pass, routing
from zerotune.model.heads.kinds import HEADS, HeadModules, HeadOptions, LayerOutputs, TeacherLogits
from zerotune.model.heads.lm import ChunkedLMHead
from zerotune.model.heads.scalar import ScalarHead
from zerotune.model.outputs import OF_A_SCORE_HEAD, Output
from zerotune.model.path import ForwardPath
from zerotune.model.rope import dynamic
from zerotune.model.structure.skeleton import body
from zerotune.model.vision.reader import ImageReader
from zerotune.packing.batch import Batch


class ModelWithHead(nn.Module):
    """A transformers model whose head runs only at the positions that the loss needs."""

    def __init__(
        self,
        model: PreTrainedModel,
        path: ForwardPath,
        outputs: tuple[Output, ...],
        router_weight: float = 0.0,
        options: HeadOptions | None = None,
        images: ImageReader | None = None,
    ) -> None:
        super().__init__()
        # Checkpoints store tensors under these attributes' names. The model comes first, so that the parameters that
        # the head shares with it go by the model's names.
        self.model = model
        self.path = path
        self.images = images
        self.outputs = outputs
        self.router_weight = router_weight
        self.options = options or HeadOptions()

        self.head: ScalarHead | ChunkedLMHead | None = None
        if path.chunked_head and OF_A_SCORE_HEAD.intersection(outputs):
            self.head = ScalarHead(model.score.weight, model.score.bias)
        elif path.chunked_head:
            transform = path.logit_transform.tempered(self.options.temperature)
            self.head = ChunkedLMHead(model.get_output_embeddings(), transform)
        self.value_head: ScalarHead | None = None
        if "values" in outputs:
            embeddings = model.get_input_embeddings().weight  # [vocabulary, width]
            text = model.config.get_text_config()
            width = shape_of(embeddings)[1] if path.chunked_head else text.hidden_size
            weight = nn.Parameter(embeddings.new_zeros(1, width))
            bias = nn.Parameter(embeddings.new_zeros(1))
            self.value_head = ScalarHead(weight, bias)

        modules = HeadModules(self.head, self.value_head, self.options)
        self.heads = [HEADS[output](modules) for output in outputs]
        self.lora_dropouts = [module for name, module in model.named_modules() if name.endswith("lora_dropout")]
        self.dynamic_rotaries = dynamic.rotary_modules(model) if path.runs_examples_alone else []
        self.mode: tuple[bool, bool] | None = None
        model.set_attn_implementation(path.attention)

    @property
    def pad_id(self) -> int | None:
        """It matters only to where a score head reads."""
        if OF_A_SCORE_HEAD.isdisjoint(self.outputs):
            return None
        return getattr(self.model.config.get_text_config(), "pad_token_id", None)

    @property
    def trainable(self) -> int:
        return sum(size_of(parameter) for parameter in self.parameters() if parameter.requires_grad)

    @contextlib.contextmanager
    def own_attention(self) -> Iterator[PreTrainedModel]:
        """The model as transformers runs it, for generation. The fused kernels are made for long rows, and stay off."""
        self.model.set_attn_implementation(self.path.own_attention)
        patches.activate_flash_attention(None)
        try:
            with layer_pass.unfused():
                yield self.model
        finally:
            self.model.set_attn_implementation(self.path.attention)

    def set_mode(self, training: bool, dropout: bool) -> None:
        """`dropout` turns on the model's own dropout. LoRA's dropout is on whenever the model trains."""
        # Visiting every module takes milliseconds, during which a GPU would have nothing to do.
        if self.mode == (training, dropout):
            return
        self.mode = (training, dropout)
        self.train(training and dropout)
        for module in self.lora_dropouts:
            module.train(training)

    def _scaled_for(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        if batch.schedule and batch.whole_row_shard:
            return dynamic.scaled_for(self.dynamic_rotaries, batch.schedule.longest)
        return contextlib.nullcontext()

    def forward(
        self, *, batch: Batch, per_target: bool = False, teacher: TeacherLogits | None = None
    ) -> dict[Output, Tensor]:
        """See `LayerOutputs` for the arguments."""
        has_router_loss = self.router_weight > 0 and torch.is_grad_enabled()
        inputs = self.path.inputs(self.model, batch, has_router_loss)
        if self.images:
            inputs |= self.images.inputs(batch)
        hidden: Tensor | None = None
        if self.path.chunked_head:
            with self._scaled_for(batch):
                states = body(self.model)(**inputs)
            hidden = batch.for_head(states.last_hidden_state.flatten(0, 1))
            logits = None
        else:
            states = self.model(**inputs, output_hidden_states=self.value_head is not None)
            if states.hidden_states:
                hidden = states.hidden_states[-1].flatten(0, 1)
            logits = states.logits

        result: dict[Output, Tensor] = {}
        for head in self.heads:
            result |= head(LayerOutputs(batch, hidden, logits, per_target, teacher))
        if has_router_loss and states.router_logits:
            result["router_loss"] = routing.balancing_loss(states.router_logits, batch, self.model.config)
        return result
