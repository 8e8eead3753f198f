"""A model, its data and its hardware: all that the estimates of memory and time are functions of."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from zerotune.data.needs import Sampling
from zerotune.engine.config import ZeroSettings
from zerotune.formats import Json
from zerotune.hardware import Device
from zerotune.model.sizes import ModelSizes
from zerotune.options import deepspeed_json
from zerotune.options.deepspeed_json import lookup
from zerotune.options.resolved import Execution, ModelSpec
from zerotune.packing.split import Division
from zerotune.packing.tree import Layout, layout_of
from zerotune.planning.data_sizes import DataSizes, RankLoad
from zerotune.planning.dry_run import DryRun
from zerotune.settings import Settings

_NF4_BYTES = 0.5
_NF4_SCALE_BYTES = 1 / 64 + 4 / (64 * 256)  # A byte for each 64 weights, and an fp32 scale for each 256 of those.
_GROUPED_MATMUL_CAPABILITIES = (9, 10)  # These are Hopper's and Blackwell's major compute capabilities.
_DEFAULT_MAX_REUSE_DISTANCE = 10**9  # This is DeepSpeed's default.


@dataclass(frozen=True)
class Scenario:
    """A run as the estimates see it. It is cheap to copy with a change, and so to compare alternatives."""

    settings: Settings
    """The run's, except that the token budget and gradient checkpointing are still as the user asked for them."""
    execution: Execution
    """How it would run. `choose_execution` derives this from the settings."""
    sizes: ModelSizes
    dry_run: DryRun
    data: DataSizes
    device: Device
    node_size: int
    """How many ranks a node can hold."""
    others: tuple[ModelSizes, ...] = ()
    """A reference model, a reward model and a teacher."""

    def with_execution(self, **changes: Any) -> "Scenario":
        """A copy with other fields of `execution`."""
        return replace(self, execution=replace(self.execution, **changes))

    def with_options(self, **values: object) -> "Scenario":
        """A copy with other options. Its `execution` stays as it is."""
        return replace(self, settings=self.settings.what_if(**values))

    def with_config(self, name: str) -> "Scenario":
        """A copy with another DeepSpeed config, given by a shipped config's name or a file's path."""
        return replace(self, settings=replace(self.settings, deepspeed=deepspeed_json.read(name, self.ranks)))

    @property
    def spec(self) -> ModelSpec:
        return self.settings.model_spec

    @property
    def sampling(self) -> Sampling | None:
        return self.settings.data_spec.needs.sampling

    @property
    def keeps_others(self) -> bool:
        """Whether the other models stay loaded. Otherwise each makes its pass over the data, and is freed."""
        return bool(self.sampling) or self.settings.data.streaming

    @property
    def has_server(self) -> bool:
        """Whether an inference server samples, and not the ranks."""
        return bool(self.settings.values["sampler_url"])

    @property
    def ranks(self) -> int:
        return self.settings.ranks

    @property
    def ranks_per_node(self) -> int:
        return min(self.ranks, self.node_size)

    @property
    def is_padded(self) -> bool:
        return "packed" not in self.execution.layouts or self.dry_run.why_padded is not None

    @property
    def layout(self) -> Layout:
        return layout_of(not self.is_padded, self.execution.shares_prefixes)

    @property
    def computed(self) -> DataSizes:
        """The sizes of the data, as this run's layout counts tokens."""
        if self.layout == "tree":
            return self.data
        if self.is_padded:
            return self.data.padded
        return self.data.flat

    @property
    def budget(self) -> int:
        return self.execution.token_budget

    @property
    def cap(self) -> int | None:
        """The most examples in a micro-batch."""
        return self.settings.examples_per_micro_batch

    @property
    def micro_batch(self) -> float:
        """The tokens that a rank computes in its largest micro-batch."""
        data = self.computed
        size = self.execution.ranks_per_row
        in_a_group = data.micro_batch(self.budget * size, self.ranks // size, self.cap) / size
        if size == 1 or self.execution.divides_every_row or data.shortest > self.budget:
            return in_a_group
        return max(in_a_group, min(self.budget, data.micro_batch(self.budget, self.ranks, self.cap)))

    @property
    def largest_pass(self) -> float:
        """The same, if the longest eval example counts too."""
        return max(self.micro_batch, self.computed.longest_in_evaluation / self.execution.ranks_per_row)

    @property
    def longest(self) -> int:
        """The tokens in the largest example, for training or evaluation."""
        return max(self.computed.longest, self.computed.longest_in_evaluation)

    @property
    def division(self) -> Division:
        execution = self.execution
        return Division(execution.divides_common_prefix, execution.ranks_per_row, execution.divides_every_row)

    @property
    def load(self) -> RankLoad:
        return self.computed.share(self.budget, self.ranks, self.cap, self.division)

    @property
    def can_tile(self) -> bool:
        """Under ZeRO-3 tiles need each layer to be one unit, which expert parallelism rules out."""
        return self.sizes.tiled_parameters > 0 and not lookup(self.settings.deepspeed.rest, "expert_parallel.enabled")

    @property
    def has_frozen_weights(self) -> bool:
        """Whether the model that trains does so only in part."""
        return self.spec.uses_lora or bool(self.spec.trainable)

    @property
    def can_keep_weights_whole(self) -> bool:
        """Whether `--shard_frozen_weights` has a say. Other stages never shard weights, and offloading always does."""
        json = self.settings.deepspeed
        return json.stage == 3 and not json.offloads("param")

    @property
    def other_models_shards(self) -> int:
        """The number of ranks among which each of the other models is divided."""
        is_whole = self.can_keep_weights_whole and not self.execution.shards_other_models
        if self.settings.deepspeed.stage == 3 and not is_whole:
            return self.ranks
        return 1

    @property
    def loops_over_experts(self) -> bool:
        """PyTorch has a grouped matmul only for bf16 on Hopper and Blackwell. Elsewhere each expert is a launch."""
        has_kernel = self.device.capability[0] in _GROUPED_MATMUL_CAPABILITIES and self.execution.precision == "bf16"
        return self.device.is_gpu and self.sizes.experts > 0 and not has_kernel

    @property
    def zero_settings(self) -> ZeroSettings:
        return ZeroSettings(
            json=self.settings.deepspeed,
            ranks=self.ranks,
            on_gpu=self.device.is_gpu,
            precision=self.execution.precision,
            max_grad_norm=self.settings.optimizer.max_grad_norm,
            keeps_weights_whole=self.has_frozen_weights and not self.execution.shards_frozen_weights,
        )

    @functools.cached_property
    def zero(self) -> Json:
        """The `zero_optimization` section that DeepSpeed would be given."""
        return self.zero_settings.config_for(self.sizes, self.spec.load_in_4bit)["zero_optimization"]

    @property
    def gathers(self) -> bool:
        """Whether a layer's weights are fetched for each pass, from the other ranks or from the host."""
        return self.zero["stage"] == 3 and (self.ranks > 1 or self.settings.deepspeed.offloads("param"))

    @property
    def element_bytes(self) -> int:
        return 4 if self.execution.precision == "fp32" else 2

    @property
    def quantized(self) -> int:
        """The number of 4-bit weights."""
        return self.sizes.quantizable if self.spec.load_in_4bit else 0

    @property
    def weight_bytes(self) -> float:
        """The bytes of all the model's parameters, which ZeRO-3 can shard."""
        plain = self.sizes.parameters + self.sizes.adapter - self.quantized
        return plain * self.element_bytes + self.quantized * _NF4_BYTES

    @property
    def scale_bytes(self) -> float:
        """The bytes of the 4-bit weights' scales, which every rank holds whole."""
        return self.quantized * _NF4_SCALE_BYTES

    @property
    def kept_gathered(self) -> float:
        """Bytes of weights that stay whole between the forward and the backward pass, within the reuse distance."""
        reuse_distance = self.zero.get("stage3_max_reuse_distance", _DEFAULT_MAX_REUSE_DISTANCE)
        # Between a weight's two uses, every later weight is used twice, so half the distance stays.
        return float(min(self.weight_bytes, reuse_distance / 2 * self.element_bytes))
