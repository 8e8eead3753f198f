"""Everything about a run that can be known, and found wrong, before any weight loads."""

import itertools
from dataclasses import dataclass

import torch

from zerotune.data.corpus import Corpus, load_corpus
from zerotune.data.order import Schedule
from zerotune.data.tokenizer import load_tokenizer
from zerotune.engine import config as configs
from zerotune.engine import device as devices
from zerotune.engine.build import Blueprint
from zerotune.engine.optimizer import make_optimizer
from zerotune.engine.ranks import Ranks
from zerotune.errors import UserError
from zerotune.hardware import Device
from zerotune.model import adapters
from zerotune.model.load import check_positions, load_config
from zerotune.model.shape import Shape
from zerotune.options import Settings
from zerotune.run import memory

_STEPS_TO_SIZE_BY = 2000


@dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    corpus: Corpus
    schedule: Schedule
    load: memory.Load
    device: Device
    asked: Settings
    """The settings before the device resolved their "auto" values."""

    @property
    def settings(self) -> Settings:
        return self.blueprint.settings

    @property
    def stop_token(self) -> str | None:
        """The template's end-of-turn token, where the data is conversations."""
        pool = self.corpus.pool
        return pool.encoder.template.stop_token if any(piece.counts.chat for piece in pool.pieces) else None

    def footprint(self) -> memory.Footprint:
        return memory.footprint(self.blueprint.shape, self.settings, self.load, self.device.is_gpu)

    def fits(self, settings: Settings, shape: Shape | None = None) -> bool:
        """Whether it would, with other settings that have no "auto" left."""
        return memory.footprint(shape or self.blueprint.shape, settings, self.load, self.device.is_gpu).fits(
            self.device
        )


def _load(corpus: Corpus, schedule: Schedule) -> memory.Load:
    lengths, learned = corpus.pool.column("length"), corpus.pool.column("targets")
    steps = [lengths[step.keys] for step in itertools.islice(schedule.steps(), _STEPS_TO_SIZE_BY)]
    longest = max(each.max() for each in steps) if len(steps) == schedule.total else lengths[corpus.train].max()
    return memory.Load(
        int(longest),
        frozenset(int(each.sum()) for each in steps),
        learned[corpus.train].sum() / lengths[corpus.train].sum(),
    )


def prepare(settings: Settings, device: Device) -> Job:
    options = adapters.unfold(settings.options)
    settings = settings.with_options(
        **{name: value for name, value in options if value != getattr(settings.options, name)}
    )
    config = load_config(options)
    tokenizer = load_tokenizer(options)
    corpus = load_corpus(options, tokenizer)
    asked = settings.for_objective(corpus.objective)
    configs.check_expert_parallel(asked, config)
    check_positions(config, corpus.longest, str(options.model_name))
    shape, schedule = Shape.of(config, asked.options), Schedule(corpus.train, options)
    load = _load(corpus, schedule)
    blueprint = Blueprint(memory.settle(asked, shape, load, device), config, shape, tokenizer, corpus.longest)
    return Job(blueprint, corpus, schedule, load, device, asked)


def prepare_on_ranks(settings: Settings, ranks: Ranks) -> Job:
    """Also lets DeepSpeed and the optimizer find fault with their settings, while that costs nothing."""
    # Devices may differ in memory, and all ranks must pack a step alike: plan for the smallest.
    device = min(ranks.gather(devices.describe(ranks.device)), key=lambda each: (each.has_bf16, each.memory))
    with ranks.together():
        job = prepare(settings, device)
        devices.check_precision(job.settings.options.precision, ranks.device)
        configs.check(
            configs.deepspeed_config(job.settings, job.blueprint.shape, device.is_gpu), settings.deepspeed.file
        )
        make_optimizer([torch.zeros(1, requires_grad=True)], job.settings)
    if len(set(ranks.gather(job.corpus.digest(job.corpus.train)))) > 1:
        raise UserError("the ranks read different training data. Give every node the same files.")
    return job
