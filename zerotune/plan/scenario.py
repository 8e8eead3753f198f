"""A model, its data and its hardware: all that the estimates of memory and time are functions of."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from zerotune.engine.config import deepspeed_config
from zerotune.hardware import Device
from zerotune.model.shape import Shape
from zerotune.options import Options, Settings, deepspeed_json
from zerotune.options.deepspeed_json import Json
from zerotune.plan.dry_run import DryRun
from zerotune.plan.load import Load

_NF4_BYTES = 0.5
_NF4_SCALE_BYTES = 1 / 64 + 4 / (64 * 256)  # A byte for each 64 weights, and an fp32 scale for each 256 of those.


@dataclass(frozen=True)
class Scenario:
    settings: Settings
    shape: Shape
    dry_run: DryRun
    data: Load
    device: Device
    node_size: int
    """How many ranks a node can hold."""

    def with_options(self, **values: Any) -> "Scenario":
        return replace(self, settings=self.settings.with_options(**values))

    def with_config(self, name: str) -> "Scenario":
        """Under another DeepSpeed config: a shipped one's name, or a file."""
        return replace(self, settings=replace(self.settings, deepspeed=deepspeed_json.read(name, self.ranks)))

    @property
    def options(self) -> Options:
        return self.settings.options

    @property
    def ranks(self) -> int:
        return self.settings.ranks

    @property
    def ranks_per_node(self) -> int:
        return min(self.ranks, self.node_size)

    @property
    def is_padded(self) -> bool:
        return self.options.layout == "padded" or self.dry_run.why_padded is not None

    @property
    def load(self) -> Load:
        """The data as this model's path runs it."""
        return self.data.padded if self.is_padded else self.data

    @property
    def budget(self) -> int:
        assert self.options.micro_batch_tokens is not None
        return self.options.micro_batch_tokens

    @property
    def cap(self) -> int | None:
        """The most examples in a micro-batch."""
        return self.settings.deepspeed.example_cap(self.options.batch_size, self.ranks)

    @property
    def micro_batch(self) -> float:
        """Tokens in the largest one."""
        return self.load.micro_batch(self.budget, self.ranks, self.cap)

    @functools.cached_property
    def zero(self) -> Json:
        """The `zero_optimization` section that DeepSpeed would be given."""
        return deepspeed_config(self.settings, self.shape, self.device.is_gpu)["zero_optimization"]

    @property
    def gathers(self) -> bool:
        return self.zero["stage"] == 3 and self.ranks > 1

    @property
    def element_bytes(self) -> int:
        return 4 if self.options.precision == "fp32" else 2

    @property
    def quantized(self) -> int:
        """The number of 4-bit weights."""
        return self.shape.linear_parameters if self.options.load_in_4bit else 0

    @property
    def weight_bytes(self) -> float:
        """Of the whole model's parameters, which ZeRO-3 can shard."""
        plain = self.shape.parameters + self.shape.adapter - self.quantized
        return plain * self.element_bytes + self.quantized * _NF4_BYTES

    @property
    def scale_bytes(self) -> float:
        """Of the 4-bit weights' scales, which every rank holds whole."""
        return self.quantized * _NF4_SCALE_BYTES

    @property
    def kept_gathered(self) -> float:
        """Bytes of weights that stay whole between the forward and the backward pass, within the reuse distance."""
        return float(min(self.weight_bytes, self.zero.get("stage3_max_reuse_distance", 10**9) / 2 * self.element_bytes))
