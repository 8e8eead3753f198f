"""From a model's description to a `Runner`: load it, run the self-check, and shard it."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from zerotune.attention.check import choose_backends
from zerotune.distributed import parameters
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.zero_engine import ZeroEngine
from zerotune.engine.config import ZeroSettings
from zerotune.engine.optimizer import make_optimizer
from zerotune.engine.runner import Runner
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.model import base_weights, kernels, layers, routing, selfcheck
from zerotune.model.download import download_weights, weight_files
from zerotune.model.fingerprint import starting_fingerprint
from zerotune.model.load import DTYPES, load_model
from zerotune.model.outputs import DISTILLED, Output
from zerotune.model.sizes import ModelSizes
from zerotune.model.skeleton import decoder_layers
from zerotune.model.wrapper import HeadOptions, ModelWithHead
from zerotune.options.deepspeed_json import lookup
from zerotune.options.resolved import Execution, ModelSpec, OptimizerSpec

if TYPE_CHECKING:
    from peft import LoraConfig


@dataclass(frozen=True)
class ModelSetup:
    """All that is known about a model, and about how it will run, before its weights load."""

    spec: ModelSpec
    config: PreTrainedConfig
    sizes: ModelSizes
    tokenizer: PreTrainedTokenizerBase
    longest: int
    """The most tokens in any sequence that it will be given."""
    execution: Execution
    zero: ZeroSettings
    examples_per_micro_batch: int | None
    head: HeadOptions = HeadOptions()

    def deepspeed_config(self) -> Json:
        """A new copy of the config that DeepSpeed is given for this model."""
        return self.zero.config_for(self.sizes, self.spec.load_in_4bit)


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to run, and what identifies it."""

    runner: Runner
    adapter: "LoraConfig | None"
    fingerprint: str
    """A digest of the starting weights and the config."""
    base_digest: str | None
    """A digest of the stored weights of an adapter's base model."""


def _verified_base(spec: ModelSpec, ranks: Ranks) -> str | None:
    if not spec.uses_lora or spec.random_init:
        return None
    with ranks.together():
        mine = base_weights.hash_share(weight_files(spec.name, spec.revision), ranks.index, ranks.count)
    digest = base_weights.digest(ranks.gather(mine))
    if adapter := spec.stored_lora:
        ranks.on_first(lambda: base_weights.check_adapter(adapter, spec.name, digest))
    return digest


def _prepare_for_training(model: PreTrainedModel, execution: Execution, device: torch.device, gathers: bool) -> None:
    if execution.fuses_kernels:
        kernels.fuse(model, device, DTYPES[execution.precision])
    layers.checkpoint_first(model, execution.checkpointed_layers)
    if gathers:
        layers.release_saved_views(model, execution.checkpointed_layers)


def build(
    setup: ModelSetup,
    ranks: Ranks,
    outputs: tuple[Output, ...],
    optimizer: OptimizerSpec | None = None,
    verifies_base: bool = True,
) -> LoadedModel:
    """Load a model that computes these outputs. It trains if it has an optimizer, and is frozen otherwise.

    Verifying the base model of an adapter reads all of its weights once more, which a benchmark has no use for.
    """
    spec, execution, device, config = setup.spec, setup.execution, ranks.device, setup.deepspeed_config()
    zero, dtype = config["zero_optimization"], DTYPES[execution.precision]
    if not optimizer and ranks.count == 1:
        zero["stage"] = 1  # There is nothing to shard, so no engine is made.
    with ranks.together():
        if ranks.is_first_on_node:
            download_weights(spec)
    base_digest = _verified_base(spec, ranks) if verifies_base else None
    backends = choose_backends(execution.attention, device, dtype)
    model, adapter = load_model(setup.config, spec, setup.tokenizer, device, dtype, config)

    path = selfcheck.choose_path(
        model, execution.layouts, backends, device, setup.longest, ranks.first_of, spec.has_score_head
    )
    if not path.chunked_head and not DISTILLED.isdisjoint(outputs):
        raise UserError(
            f"{spec.flag} {spec.name} cannot take part in distillation: its LM head is not one linear layer."
        )
    divides_trunk = execution.divides_trunk and not (path.runs_examples_alone or path.has_unshared_modules)
    path = replace(path, shares_prefixes=execution.shares_prefixes, divides_trunk=divides_trunk)
    router_weight = routing.loss_weight(model.config, spec.router_loss_weight) if optimizer else 0.0
    wrapped = ModelWithHead(model, path, outputs, router_weight, setup.head)
    if optimizer:
        _prepare_for_training(model, execution, device, gathers=zero["stage"] == 3 and ranks.count > 1)
    else:
        wrapped.requires_grad_(False)
        zero.pop("offload_optimizer", None)
        config.pop("expert_parallel", None)
    fingerprint = starting_fingerprint(model, setup.config, adapter, ranks)
    # A leaf is sharded as a whole, and expert parallelism shards a layer's experts differently from the rest of it.
    if zero["stage"] == 3 and path.leaf_layers and not lookup(config, "expert_parallel.enabled"):
        for layer in decoder_layers(model):
            parameters.make_leaf(layer)

    engine = None
    if optimizer or zero["stage"] == 3:
        engine = ZeroEngine(wrapped, make_optimizer(wrapped.parameters(), optimizer) if optimizer else None, config)
    runner = Runner(wrapped, engine, setup.sizes, ranks, execution.token_budget, setup.examples_per_micro_batch)
    return LoadedModel(runner, adapter, fingerprint, base_digest)


def release(loaded: LoadedModel) -> None:
    """Free the model's memory. It cannot be used afterwards."""
    runner = loaded.runner
    if runner.engine:
        runner.engine.destroy()
    for parameter in runner.model.parameters():
        parameters.free(parameter)
    runner.engine = None
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def frozen(setup: ModelSetup, ranks: Ranks, outputs: tuple[Output, ...]) -> Iterator[LoadedModel]:
    """A model that does not train, and is freed when the block ends."""
    loaded = build(setup, ranks, outputs)
    yield loaded
    release(loaded)
