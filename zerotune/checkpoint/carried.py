"""What a checkpoint keeps of its source, so that it can be exported whole and exactly even after the source is gone.

These are the tensors that the model does not load, such as a vision tower, and frozen ones that it has rounded.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedModel

from zerotune import disk
from zerotune.checkpoint import rounding
from zerotune.checkpoint.stored import ALIASES, SOURCE_DTYPES, SOURCE_KEYS, STARTING_VALUES
from zerotune.distributed.optimizer_state import OptimizerState
from zerotune.distributed.parameters import shape_of
from zerotune.distributed.ranks import Ranks
from zerotune.engine.build import LoadedModel, ModelSetup
from zerotune.formats import TensorEntry
from zerotune.model.loading.audit import ties, untied
from zerotune.model.loading.blueprint import has_same_type, skeleton
from zerotune.model.loading.load import DTYPES
from zerotune.model.source.layout import SourceLayout
from zerotune.model.source.weights import WeightSource

PREFIX = "source."
"""What their names start with in a checkpoint."""
_SAMPLED_VALUES = 4096


def not_loaded(layout: SourceLayout, has_score_head: bool) -> list[str]:
    """The source's tensors that an export keeps unchanged. A score head leaves no use for the LM head."""
    if not has_score_head:
        return list(layout.not_loaded)
    return [key for key in layout.not_loaded if "lm_head" not in key.split(".")]


def sampled_values(tensor: Tensor) -> Tensor:
    """A few thousand of the tensor's values, spread over all of it."""
    stride = (tensor.numel() // _SAMPLED_VALUES) | 1  # An odd stride visits every column.
    return tensor.flatten()[::stride].contiguous()


@dataclass(frozen=True)
class Carried:
    """What goes into every checkpoint of a run."""

    local_tensors: dict[str, Tensor] = field(default_factory=dict)
    """This rank's share of the tensors, in host memory."""
    entries: dict[str, TensorEntry] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, share: dict[str, Tensor], ranks: Ranks, files: dict[str, bytes]) -> "Carried":
        """All ranks call this, each with its share."""
        local_tensors = {}
        local_entries: dict[str, TensorEntry] = {}
        for key, tensor in share.items():
            local_tensors[PREFIX + key] = tensor.clone(memory_format=torch.contiguous_format)
            local_entries[PREFIX + key] = {"shape": list(tensor.shape), "dtype": rounding.name_of(tensor.dtype)}
        # The first rank writes state.json, which must list the tensors of all ranks.
        entries: dict[str, TensorEntry] = {}
        for rank_entries in ranks.gather(local_entries):
            entries |= rank_entries
        return cls(local_tensors, dict(sorted(entries.items())), files)


class _Origin:
    """The source of a model that trains without an adapter."""

    def __init__(self, setup: ModelSetup, loaded: PreTrainedModel) -> None:
        spec = setup.spec
        self.dtype = DTYPES[setup.execution.precision]
        self.source = WeightSource(spec.name, spec.revision, setup.config, self.dtype)
        config = setup.config
        if ties(config) and not ties(loaded.config):
            config = untied(config)
        model = skeleton(config, spec)
        self.layout = SourceLayout(model, self.source)
        # The loaded model may have grown. Expert parallelism has renamed some of its tensors, all of which train.
        live = loaded.state_dict(keep_vars=True)
        tensors = model.state_dict() | live
        self.shapes = {name: shape_of(tensor) for name, tensor in tensors.items()}
        self.frozen = {name for name, tensor in live.items() if not tensor.requires_grad}

    def is_rounded(self, key: str) -> bool:
        """Whether the run's precision cannot hold every value of this tensor's dtype."""
        stored = self.source.header(key).dtype
        return stored.is_floating_point and torch.promote_types(stored, self.dtype) != self.dtype

    def _same_shape(self, trains: bool) -> Iterator[tuple[str, str]]:
        """The name in the model and the key in the source of each trained, or each frozen, tensor of the same shape."""
        for name, keys in self.layout.renamed.items():
            is_trained = name not in self.frozen
            if is_trained != trains:
                continue
            for key in keys:
                if self.source.header(key).shape == self.shapes[name]:
                    yield name, key

    def rounded_frozen_keys(self) -> list[str]:
        keys = [key for _, key in self._same_shape(trains=False)]
        for key, conversion in self.layout.converted.items():
            if self.frozen.issuperset(conversion.targets):
                keys.append(key)
        return list(filter(self.is_rounded, keys))

    def files(self) -> dict[str, bytes]:
        """Of a source in half precision, a sample of the starting values is recorded too."""
        usual = rounding.commonest(map(self.source.header, self.source))
        dtypes = {key: rounding.name_of(dtype) for key, dtype in self.source.dtypes().items()}
        files = {
            SOURCE_KEYS: disk.as_json(list(self.source)),
            SOURCE_DTYPES: disk.as_json({"usual": rounding.name_of(usual), "tensors": dtypes}),
        }
        if usual.itemsize < torch.float32.itemsize:
            matrices = [(name, key) for name, key in self._same_shape(trains=True) if len(self.shapes[name]) > 1]
            values = {name: sampled_values(self.source[key]).clone() for name, key in rounding.sample_of(matrices)}
            files[STARTING_VALUES] = safetensors.torch.save(values)
        return files


def _start_from_exact_values(origin: _Origin, loaded: LoadedModel) -> None:
    """ZeRO copies its fp32 master weights from the model's, which have been rounded to the run's precision."""
    for weights, fragments in OptimizerState(loaded.runner.training_engine).masters:
        for name, start, length, offset in fragments:
            keys = origin.layout.renamed.get(name.removeprefix("model."))
            if keys and origin.is_rounded(keys[0]):
                exact = origin.source[keys[0]].flatten()[start : start + length]  # Added tokens' rows come after these.
                weights.data[offset : offset + len(exact)] = exact


def take_from_source(setup: ModelSetup, loaded: LoadedModel, ranks: Ranks) -> Carried:
    """Give a model that has just loaded its exact starting weights, and return what its checkpoints must carry.

    All ranks call this. An adapter's checkpoint needs nothing of the base model, since merging reads that anyway.
    """
    spec = setup.spec
    model = loaded.runner.model.model
    if loaded.adapter and loaded.adapter.stored:
        stored = loaded.adapter.stored
        frozen = list(stored.frozen.items())
        files = {}
        if stored.aliases:
            files[ALIASES] = disk.as_json(stored.aliases)
        return Carried.of(dict(frozen[ranks.index :: ranks.count]), ranks, files)
    if spec.uses_lora or spec.random_init or not has_same_type(model, setup.config):
        return Carried()
    # A rank that cannot read the source must not leave the others waiting in the gather that follows.
    with ranks.together():
        origin = _Origin(setup, model)
        _start_from_exact_values(origin, loaded)
        keys = [*not_loaded(origin.layout, spec.has_score_head), *origin.rounded_frozen_keys()]
        share = {key: origin.source[key] for key in keys[ranks.index :: ranks.count]}
        files = origin.files() if ranks.is_first else {}
    return Carried.of(share, ranks, files)


def source_dtypes(checkpoint: Path, chosen: torch.dtype | None) -> rounding.ExportDtypes | None:
    """The dtypes that the checkpoint has recorded of its source, if it has."""
    if not (checkpoint / SOURCE_DTYPES).exists():
        return None
    recorded = json.loads((checkpoint / SOURCE_DTYPES).read_bytes())
    of_source = {key: getattr(torch, name) for key, name in recorded["tensors"].items()}
    return rounding.ExportDtypes(of_source, getattr(torch, recorded["usual"]), chosen)
