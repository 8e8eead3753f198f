"""The source's tensors that the model does not load, such as a vision tower or a multi-token-prediction head.

A full model's checkpoint stores them too, so that it can be exported whole even after the source is gone.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from zerotune import disk
from zerotune.checkpoint.stored import SOURCE_KEYS
from zerotune.distributed.ranks import Ranks
from zerotune.formats import TensorEntry
from zerotune.model.blueprint import has_same_type, skeleton
from zerotune.model.layout import SourceLayout
from zerotune.model.source import Source
from zerotune.options.resolved import ModelSpec

PREFIX = "source."
"""What their names start with in a checkpoint."""


def names(layout: SourceLayout, has_score_head: bool) -> list[str]:
    """The source's tensors that an export keeps unchanged. A reward model has no use for the LM head."""
    return [key for key in layout.not_loaded if not (has_score_head and "lm_head" in key.split("."))]


@dataclass(frozen=True)
class Carried:
    """What a checkpoint keeps of the source."""

    mine: dict[str, Tensor] = field(default_factory=dict)
    """This rank's share of the tensors, in host memory."""
    entries: dict[str, TensorEntry] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, config: PreTrainedConfig, spec: ModelSpec, dtype: torch.dtype, ranks: Ranks) -> "Carried":
        """All ranks call this. An adapter's checkpoint keeps nothing, since merging needs the source anyway."""
        if spec.uses_lora or spec.random_init or not has_same_type(model := skeleton(config, spec), config):
            return cls()
        with ranks.together():
            source = Source(spec.name, spec.revision, config, dtype)
            keys = names(SourceLayout(model, source), spec.has_score_head)
            mine = {PREFIX + key: source[key].clone() for key in keys[ranks.index :: ranks.count]}
        entries: dict[str, TensorEntry] = {
            name: {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
            for name, tensor in mine.items()
        }
        everyone = dict(sorted(item for share in ranks.gather(entries) for item in share.items()))
        return cls(mine, everyone, {SOURCE_KEYS: disk.as_json(list(source))})
