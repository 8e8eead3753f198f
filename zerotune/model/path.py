"""How a model runs a micro-batch, as the self-check has decided."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from zerotune.attention import interface
from zerotune.model.heads.lm import LogitTransform
from zerotune.packing.batch import Batch
from zerotune.packing.split import Division
from zerotune.packing.tree import Layout, layout_of


@dataclass(frozen=True)
class ForwardPath:
    """The verdict of the self-check, and what was chosen after it."""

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
    division: Division = Division()
    unshared_kinds: tuple[str, ...] = ()
    """The classes of the recurrent modules that must run on each sequence of a packed row separately."""
    has_unshared_modules: bool = False
    """Whether those modules, or sparse attention, may run on each sequence separately."""
    attention_uses: tuple[interface.AttentionUse, ...] = ()
    """The different things that the layers ask of attention."""
    dense_backend: str | None = None
    """The back end for long spans without a mask, if they have one of their own."""
    checkpointed_layers: int = 0
    two_way_layers: frozenset[int] = frozenset()
    """The indices of the layers in which an image's tokens see each other in both directions."""

    @property
    def layout(self) -> Layout:
        return layout_of(bool(self.backends), self.shares_prefixes)

    @property
    def attention(self) -> str:
        """The name of the attention implementation, as transformers knows it."""
        return interface.NAME if self.backends else self.own_attention

    def inputs(self, model: PreTrainedModel, batch: Batch, with_router_logits: bool = False) -> dict[str, object]:
        """The keyword arguments with which the model runs this batch."""
        inputs: dict[str, object] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.schedule is not None and batch.position_ids is not None:
            inputs["position_ids"] = batch.position_ids
            inputs["packing"] = interface.Packing(
                batch.schedule, batch.position_ids, self.backends, self.dense_backend, self.two_way_layers
            )
        else:
            inputs["attention_mask"] = batch.attention_mask
        # A config that asks for router logits is overridden, so that they are collected only when the loss needs them.
        if with_router_logits or getattr(model.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = with_router_logits
        return inputs

    def __str__(self) -> str:
        head = "chunked head" if self.chunked_head else "full logits"
        if self.backends:
            return f"packed, {self.backends[0]} attention, {head}"
        return f"padded, {self.own_attention} attention, {head}"
