"""Everything about a run that can be known, and found wrong, before any weight loads."""

import datetime
from dataclasses import dataclass
from typing import Any

import torch

from zerotune import console
from zerotune.data.corpus import Corpus, load_corpus
from zerotune.data.order import Keys, Schedule
from zerotune.data.template_date import prints_date
from zerotune.data.tokenizer import load_tokenizer
from zerotune.engine import config as configs
from zerotune.engine import device as devices
from zerotune.engine.build import Blueprint
from zerotune.engine.optimizer import make_optimizer
from zerotune.engine.ranks import Ranks
from zerotune.errors import UserError
from zerotune.hardware import Device
from zerotune.model import adapters
from zerotune.model.load import check_positions, load_config, positions
from zerotune.model.shape import Shape
from zerotune.options import Options, Settings
from zerotune.plan.choices import settle
from zerotune.plan.dry_run import dry_run
from zerotune.plan.load import Load
from zerotune.plan.scenario import Scenario


@dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    corpus: Corpus
    schedule: Schedule
    scenario: Scenario
    asked: Settings
    """The settings before the device resolved their "auto" values."""

    @property
    def device(self) -> Device:
        return self.scenario.device

    @property
    def settings(self) -> Settings:
        return self.blueprint.settings

    @property
    def stop_token(self) -> str | None:
        """The template's end-of-turn token, where the data is conversations."""
        pool = self.corpus.pool
        return pool.encoder.template.stop_token if any(piece.counts.chat for piece in pool.pieces) else None


def _longest_sequence(corpus: Corpus, config: Any, options: Options) -> int:
    """KTO's baseline joins one row's prompt to another's answer, which may be longer than any row."""
    if options.objective != "kto" or options.kto_zero_baseline:
        return corpus.longest
    joined = int(corpus.pool.column("context").max() + corpus.pool.column("first").max())
    return max(corpus.longest, min(joined, options.max_length, positions(config) or joined))


def prepare(
    settings: Settings, device: Device, node_size: int, pinned: Keys | None = None, today: datetime.date | None = None
) -> Job:
    """`node_size` is the number of ranks that a node can hold. For `pinned`, see `load_corpus`."""
    if settings.options.precision == "bf16" and device.is_gpu and not device.has_bf16:
        raise UserError(f"the {device.name} has no bf16. Pass --precision auto, which uses fp16 with loss scaling.")
    options = adapters.unfold(settings.options)
    if options.model_name != settings.options.model_name:
        console.say(f"Model: {settings.options.model_name} is an adapter for {options.model_name}")
    config = load_config(options)
    tokenizer = load_tokenizer(options)
    if prints_date(tokenizer.chat_template) and not options.chat_template_date:
        options = options.model_copy(update={"chat_template_date": today or datetime.date.today()})
    settings = settings.with_options(
        **{name: value for name, value in options if value != getattr(settings.options, name)}
    )
    corpus = load_corpus(options, tokenizer, pinned)
    asked = settings.for_objective(corpus.objective)
    configs.check_expert_parallel(asked, config)
    check_positions(config, corpus.longest, str(options.model_name))
    shape, schedule = Shape.of(config, asked.options), Schedule(corpus.train, options)
    tried = dry_run(config, asked.options, corpus.longest, measures=device.is_gpu)
    scenario = settle(Scenario(asked, shape, tried, Load.of(corpus, schedule), device, node_size))
    blueprint = Blueprint(scenario.settings, config, shape, tokenizer, _longest_sequence(corpus, config, asked.options))
    return Job(blueprint, corpus, schedule, scenario, asked)


def prepare_on_ranks(settings: Settings, ranks: Ranks, pinned: Keys | None = None) -> Job:
    """Also lets DeepSpeed and the optimizer find fault with their settings, while that costs nothing."""
    # Devices may differ in memory, and all ranks must pack a step alike: plan for the smallest.
    device = min(ranks.gather(devices.describe(ranks.device)), key=lambda each: (each.has_bf16, each.memory))
    node_size = max(ranks.gather(devices.local_ranks()))
    today = ranks.gather(datetime.date.today())[0]
    with ranks.together():
        job = prepare(settings, device, node_size, pinned, today)
        devices.use_precision(job.settings.options.precision, ranks.device)
        configs.check(
            configs.deepspeed_config(job.settings, job.blueprint.shape, device.is_gpu), settings.deepspeed.file
        )
        make_optimizer([torch.zeros(1, requires_grad=True)], job.settings)
    if len(set(ranks.gather(job.corpus.digest(job.corpus.train)))) > 1:
        raise UserError("the ranks read different training data. Give every node the same files.")
    return job
