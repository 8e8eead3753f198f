"""From a model's description to a `Runner`: load it, transform its layers, and give it an engine."""

import contextlib
import gc
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from zerotune.attention.check import choose_backends
from zerotune.data.images.processor import ImageProcessor
from zerotune.distributed import device as devices
from zerotune.distributed import parameters
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.zero_engine import ZeroEngine
from zerotune.engine.config import ZeroSettings
from zerotune.engine.optimizer import make_optimizer
from zerotune.engine.runner import Runner
from zerotune.errors import UserError
from zerotune.formats import Json, KernelChoice
from zerotune.kernels.choice import Chooser, MeasuringChooser
from zerotune.model import routing, selfcheck
from zerotune.model.heads.kinds import HEADS, HeadOptions
from zerotune.model.heads.lm import ChunkedLMHead
from zerotune.model.loading.fingerprint import config_digest, starting_fingerprint, tower_digest
from zerotune.model.loading.images import image_reader
from zerotune.model.loading.load import DTYPES, load_model
from zerotune.model.lora.adapters import Adapter
from zerotune.model.outputs import Output
from zerotune.model.path import ForwardPath
from zerotune.model.sizes import ModelSizes
from zerotune.model.source import base_weights
from zerotune.model.source.download import download_weights, weight_files
from zerotune.model.transforms.order import Placement, transform
from zerotune.model.vision.feature_cache import FeatureCache
from zerotune.model.vision.reader import ImageReader
from zerotune.model.wrapper import ModelWithHead
from zerotune.options.deepspeed_json import lookup
from zerotune.options.resolved import Execution, ModelSpec, OptimizerSpec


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
    recorded_kernels: Mapping[str, KernelChoice] = field(default_factory=dict)
    """The choices of the run that is being resumed."""
    layers_to_checkpoint: Callable[[frozenset[str]], int] | None = None
    """See `Placement`."""
    teacher_stops: tuple[int, ...] = ()
    """The stop tokens of a teacher, which its student learns to end with."""

    def for_another_model(self) -> "ModelSetup":
        """The starting point for the set-up of a reference model, a reward model or a teacher."""
        zero = replace(self.zero, keeps_weights_whole=not self.execution.shards_other_models)
        return replace(self, spec=replace(self.spec, trains_vision=False), zero=zero)

    def deepspeed_config(self) -> Json:
        """A new copy of the config that DeepSpeed is given for this model."""
        return self.zero.config_for(self.sizes, self.spec.load_in_4bit)


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to run, and what identifies it."""

    runner: Runner
    adapter: Adapter | None
    fingerprint: str
    """A digest of the starting weights and the config."""
    base_digest: str | None
    """A digest of the stored weights of an adapter's base model."""
    kernel_choices: Mapping[str, KernelChoice]

    @property
    def kernels(self) -> dict[str, str]:
        """The kernel that each part of the model runs."""
        backends = self.runner.model.path.backends
        kernels = {}
        if backends:
            kernels["attention"] = backends[0]
        for choice in self.kernel_choices.values():
            kernels[choice["part"]] = choice["kernel"]
        return kernels


def _verified_base(spec: ModelSpec, ranks: Ranks) -> str | None:
    if not spec.uses_lora or spec.random_init:
        return None
    # Each rank hashes a share of the weights, and the gathered shares make the digest of the whole.
    with ranks.together():
        share = base_weights.hash_share(weight_files(spec.name, spec.revision), ranks.index, ranks.count)
    digest = base_weights.digest(ranks.gather(share))
    adapter = spec.stored_lora
    if adapter:
        ranks.on_first(lambda: base_weights.check_adapter(adapter, spec.name, digest))
    return digest


def _transform(
    model: PreTrainedModel,
    setup: ModelSetup,
    placement: Placement,
    chooser: Chooser,
    backends: tuple[str, ...],
    images: ImageReader | None,
) -> ForwardPath:
    execution = setup.execution

    def self_check(model: PreTrainedModel) -> ForwardPath:
        path = selfcheck.choose_path(
            model,
            execution.layouts,
            backends,
            placement.device,
            setup.longest,
            placement.any_rank,
            setup.spec.has_score_head,
            images,
        )
        return replace(path, shares_prefixes=execution.shares_prefixes)

    return transform(model, execution, placement, chooser, self_check)


def _chooser(setup: ModelSetup, ranks: Ranks) -> MeasuringChooser:
    execution = setup.execution
    precision = DTYPES[execution.precision]
    return MeasuringChooser(ranks, precision, execution.kernels, execution.times_kernels, setup.recorded_kernels)


def _check_can_train(adapter: Adapter | None, spec: ModelSpec) -> None:
    if adapter and adapter.stored and adapter.stored.has_tied_factors and spec.loading.checks_tensors:
        raise UserError(
            f"the adapter {spec.stored_lora} shares its factors between the embeddings and the LM head "
            "(ensure_weight_tying), and ZeRO would train them apart. Merge it first: "
            f"zerotune export {spec.stored_lora} FOLDER --merge."
        )


def _placement(setup: ModelSetup, ranks: Ranks, config: Json) -> Placement:
    return Placement(
        device=ranks.device,
        longest=setup.longest,
        is_sharded=config["zero_optimization"]["stage"] == 3,
        has_expert_parallel=bool(lookup(config, "expert_parallel.enabled")),
        rank=ranks.index,
        fetches_weights=ranks.count > 1 or setup.zero.json.offloads("param"),
        any_rank=ranks.first_of,
        layers_to_checkpoint=setup.layers_to_checkpoint,
    )


def _cache_features(images: ImageReader, setup: ModelSetup, ranks: Ranks) -> str:
    """Give a frozen tower the cache that all ranks and all models with this tower share. Returns the tower's digest."""
    digest = tower_digest(images.tower.model, ranks)
    process = ranks.on_first(lambda: (socket.gethostname(), os.getpid()))
    inputs = (process, digest, config_digest(setup.config), images.processor.fingerprint)
    images.cache = FeatureCache(xxhash.xxh3_64_hexdigest(repr(inputs).encode()), devices.local_ranks())
    return digest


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
    spec = setup.spec
    device = ranks.device
    dtype = DTYPES[setup.execution.precision]
    config = setup.deepspeed_config()
    zero = config["zero_optimization"]
    if not optimizer:
        # A frozen model has no backward pass, and so no use for gradient checkpointing.
        # It also needs far less memory for a row, so it may keep its rows whole if it has to.
        execution = replace(setup.execution, checkpointed_layers=0, must_divide=False)
        setup = replace(setup, execution=execution, layers_to_checkpoint=None)
        zero.pop("offload_optimizer", None)
        config.pop("expert_parallel", None)
        if ranks.count == 1 and not setup.zero.json.offloads("param"):
            zero["stage"] = 1  # There is nothing to shard, so no engine is made.

    # The ranks of a node share its disk, so one downloads while the others wait.
    with ranks.together():
        if ranks.is_first_on_node:
            download_weights(spec)
    base_digest = _verified_base(spec, ranks) if verifies_base else None
    backends = choose_backends(setup.execution.attention, device, dtype)
    with ranks.together():
        processor = ImageProcessor(spec, setup.tokenizer) if spec.loading.reads_images else None
    draws_as_zero3 = setup.zero.json.stage == 3
    model, adapter = load_model(setup.config, spec, setup.tokenizer, device, dtype, config, draws_as_zero3, processor)
    images = None
    if processor:
        images = image_reader(model, setup.config, spec, processor, device, dtype)
    if optimizer:
        _check_can_train(adapter, spec)
    else:
        model.requires_grad_(False)

    placement = _placement(setup, ranks, config)
    chooser = _chooser(setup, ranks)
    path = _transform(model, setup, placement, chooser, backends, images)
    if not path.chunked_head and any(HEADS[output].needs_chunked_head for output in outputs):
        raise UserError(
            f"{spec.flag} {spec.name} cannot take part in distillation: its LM head is not one linear layer."
        )
    router_weight = routing.loss_weight(model.config, spec.router_loss_weight) if optimizer else 0.0
    wrapped = ModelWithHead(model, path, outputs, router_weight, setup.head, images)
    if isinstance(wrapped.head, ChunkedLMHead) and any(HEADS[output].has_fused_kernel for output in outputs):
        wrapped.head.choose_kernel(placement.trial_tokens(setup.execution), chooser)
    if not optimizer:
        wrapped.requires_grad_(False)
    fingerprint = starting_fingerprint(model, setup.config, adapter, ranks, spec.loading)
    if images and not images.is_in_model:
        fingerprint += _cache_features(images, setup, ranks)

    engine = None
    if optimizer:
        engine = ZeroEngine(wrapped, make_optimizer(wrapped.parameters(), optimizer), config)
    elif zero["stage"] == 3:  # A frozen model needs an engine only to gather its sharded weights.
        engine = ZeroEngine(wrapped, None, config)
    runner = Runner(wrapped, engine, setup.sizes, ranks, setup.execution.token_budget, setup.examples_per_micro_batch)
    return LoadedModel(runner, adapter, fingerprint, base_digest, chooser.choices)


def release(loaded: LoadedModel) -> None:
    """Free the model's memory. It cannot be used afterwards."""
    runner = loaded.runner
    if runner.model.images:
        runner.model.images.close()
        runner.model.images = None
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
