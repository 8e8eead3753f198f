"""From a model's name to a runner: load, self-check, shard."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from zerotune.engine import config as configs
from zerotune.engine import weights
from zerotune.engine.optimizer import make_optimizer
from zerotune.engine.ranks import Ranks
from zerotune.engine.runner import Runner
from zerotune.model import base_weights, kernels, layers, routing, selfcheck
from zerotune.model.download import download_weights, weight_files
from zerotune.model.load import DTYPES, config_digest, load_model
from zerotune.model.scorer import Output, Scorer
from zerotune.model.shape import Shape
from zerotune.options import Options, Settings
from zerotune.options.deepspeed_json import lookup


@dataclass(frozen=True)
class Blueprint:
    """All that is known of a model before its weights load. The settings have no "auto" left."""

    settings: Settings
    config: Any
    shape: Shape
    tokenizer: Any
    longest: int


@dataclass(frozen=True)
class Built:
    runner: Runner
    adapter: Any
    fingerprint: str
    """Of the starting weights and the config."""
    base_digest: str | None
    """Of the stored weights of an adapter's base model."""


def starting_fingerprint(model: Any, config: Any, adapter: Any, ranks: Ranks) -> str:
    scale = adapter and (adapter.lora_alpha, adapter.use_rslora)
    return weights.fingerprint(model, ranks) + config_digest(config, scale)


def _verified_base(options: Options, ranks: Ranks) -> str | None:
    if not options.adapted or options.random_init or options.measuring:
        return None
    with ranks.together():
        files = weight_files(str(options.model_name), options.model_revision)
        mine = base_weights.hash_share(files, ranks.index, ranks.count)
    digest = base_weights.digest(ranks.gather(mine))
    if adapter := options.load_lora_from:
        ranks.on_first(lambda: base_weights.check_adapter(adapter, str(options.model_name), digest))
    return digest


def build(blueprint: Blueprint, ranks: Ranks, output: Output, trains: bool) -> Built:
    import deepspeed

    settings, options, device = blueprint.settings, blueprint.settings.options, ranks.device
    config = configs.deepspeed_config(settings, blueprint.shape, device.type == "cuda")
    if not trains and ranks.count == 1:
        config["zero_optimization"]["stage"] = 1  # there is nothing to shard, and no engine is made
    stage = config["zero_optimization"]["stage"]
    with ranks.together():
        if ranks.is_first_on_node:
            download_weights(options)
    base_digest = _verified_base(options, ranks)
    backend = selfcheck.choose_backend(options.attention, device, DTYPES[options.precision])
    model, adapter = load_model(blueprint.config, options, blueprint.tokenizer, device, config)

    path = selfcheck.choose_path(model, options, backend, device, blueprint.longest, ranks.first_of)
    balancing = (
        routing.default_weight(model.config) if options.router_loss_weight is None else options.router_loss_weight
    )
    scorer = Scorer(model, path, output, balancing if trains and routing.has_experts(model.config) else 0.0)
    if trains:
        if options.kernels == "compiled" or (options.kernels == "auto" and device.type == "cuda"):
            kernels.fuse(model, device, DTYPES[options.precision])
        layers.recompute_first(model, options.checkpointed_layers)
        if stage == 3 and ranks.count > 1:
            layers.release_saved_views(model, options.checkpointed_layers)
    else:
        scorer.requires_grad_(False)
        config["zero_optimization"].pop("offload_optimizer", None)
        config.pop("expert_parallel", None)
    fingerprint = starting_fingerprint(model, blueprint.config, adapter, ranks)
    if stage == 3 and path.leaf_layers and not lookup(config, "expert_parallel.enabled"):  # a leaf has one sharding
        layers.make_leaves(model)

    engine: Any = scorer
    if trains or stage == 3:
        optimizer = make_optimizer(scorer.parameters(), settings) if trains else None
        engine = deepspeed.initialize(model=scorer, optimizer=optimizer, config=config)[0]
    assert options.micro_batch_tokens is not None
    cap = settings.deepspeed.example_cap(options.batch_size, ranks.count)
    runner = Runner(engine, scorer, blueprint.shape, ranks, options.micro_batch_tokens, cap)
    return Built(runner, adapter, fingerprint, base_digest)


def release(built: Built) -> None:
    """DeepSpeed's hooks and registries hold on to the weights, so dropping the engine would free nothing."""
    runner = built.runner
    if runner.engine is not runner.scorer:
        runner.engine.destroy()
    for parameter in runner.scorer.parameters():
        for tensor in (parameter, getattr(parameter, "ds_tensor", None)):
            if tensor is not None:
                tensor.data = tensor.new_empty(0)
    runner.engine = None
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def frozen(blueprint: Blueprint, ranks: Ranks, output: Output) -> Iterator[Built]:
    """A model that only scores, and is freed afterwards."""
    built = build(blueprint, ranks, output, trains=False)
    yield built
    release(built)
