"""Everything about a run that can be known, and found to be wrong, before any weight loads."""

import datetime
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from zerotune import console, objectives
from zerotune.data.chat.date import prints_date
from zerotune.data.corpus import Corpus, load_corpus
from zerotune.data.order import DataOrder, Keys
from zerotune.data.tokenizer import load_tokenizer
from zerotune.distributed import device as devices
from zerotune.distributed.ranks import Ranks
from zerotune.distributed.zero_engine import check_config
from zerotune.engine.build import ModelSetup
from zerotune.engine.config import check_expert_parallel
from zerotune.engine.optimizer import make_optimizer
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.hardware import Device
from zerotune.inference import other_models
from zerotune.model.heads.kinds import HeadOptions
from zerotune.model.loading.load import check_positions, load_config, positions
from zerotune.model.lora import stored_adapter
from zerotune.model.sizes import ModelSizes
from zerotune.model.source.weights import BNB_4BIT, stored_format
from zerotune.model.structure.vocabulary import rows_needed
from zerotune.objectives.base import Needs, Objective
from zerotune.options.resolved import Execution, ModelSpec, UsedTokens
from zerotune.options.sections import Speed
from zerotune.plan.choices import choose_execution, layers_to_checkpoint
from zerotune.plan.data_sizes import DataSizes
from zerotune.plan.dry_run import dry_run
from zerotune.plan.memory import sampling_room
from zerotune.plan.recipe_defaults import with_intervals, with_trainer_defaults
from zerotune.plan.scenario import Scenario
from zerotune.settings import Settings
from zerotune.settings.resolution import checked


@dataclass(frozen=True)
class Job:
    """A run that has been checked and planned."""

    objective: Objective
    setup: ModelSetup
    corpus: Corpus
    order: DataOrder
    scenario: Scenario

    @property
    def device(self) -> Device:
        return self.scenario.device

    @property
    def settings(self) -> Settings:
        """The user's settings, with the objective filled in. `setup` has the other resolved defaults."""
        return self.scenario.settings

    @cached_property
    def recorded_options(self) -> Json:
        """Every option as run.json and checkpoints store it, with the values that this run resolved."""
        execution = self.setup.execution
        return {
            **self.settings.as_json(),
            **self.objective.options.model_dump(mode="json"),
            "learning_rate": self.settings.optimizer_spec.learning_rate,
            "precision": execution.precision,
            "micro_batch_tokens": execution.token_budget,
            "gradient_checkpointing": execution.checkpointed_layers,
        }


def _check_lora_flags(settings: Settings, stored: ModelSpec) -> None:
    """Beside an adapter, LoRA's flags may only repeat what it has, as in one file of options for SFT and then DPO."""
    flags = settings.adapters
    if not flags.lora_r:
        return
    config = stored_adapter.read_config(stored)
    own = {
        "lora_r": config.r,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout,
        "use_rslora": config.use_rslora,
    }
    differing = [
        f"--{name}" for name, value in own.items() if name in settings.given and settings.values[name] != value
    ]
    if not differing and (flags.lora_targets or flags.modules_to_save):
        model_config = load_config(stored)
        asked = replace(stored, stored_lora=None, new_lora=settings.model_spec.new_lora)
        if ModelSizes.of(model_config, asked).adapted != ModelSizes.of(model_config, stored).adapted:
            differing = [f"--{name}" for name in ("lora_targets", "modules_to_save") if settings.values[name]]
    if differing:
        raise UserError(
            f"--model_name {stored.stored_lora} is an adapter, which has its own {' and '.join(differing)}. Leave out "
            "LoRA's flags to go on training it. To train a new adapter on top of it, merge it first: "
            f"zerotune export {stored.stored_lora} FOLDER --merge."
        )


def _with_base_model(settings: Settings) -> Settings:
    """An adapter's folder as --model_name stands for its base model together with --load_lora_from."""
    if (spec := stored_adapter.with_base_model(settings.model_spec)) == settings.model_spec:
        return settings
    console.say(f"Model: {spec.stored_lora} is an adapter for {spec.name}")
    _check_lora_flags(settings, spec)
    no_new_lora = {
        "lora_r": 0,
        "lora_alpha": None,
        "lora_dropout": 0.0,
        "lora_targets": (),
        "use_rslora": False,
        "modules_to_save": (),
    }
    return settings.with_options(
        model_name=spec.name, model_revision=spec.revision, load_lora_from=spec.stored_lora, **no_new_lora
    )


def _others(needs: Needs, spec: ModelSpec, own: ModelSizes) -> tuple[ModelSizes, ...]:
    named = {
        "--teacher_model": needs.teacher_model,
        "--reward_model": needs.reward_model,
        "--ref_model": needs.reference_model,
    }
    has_a_copy = needs.samples and needs.reference and not needs.reference_model and not spec.uses_lora
    return (*(other_models.sizes_of(name, flag, spec) for flag, name in named.items() if name), *[own] * has_a_copy)


def _check_precision(speed: Speed, device: Device) -> None:
    if not device.is_gpu:
        return
    if speed.precision == "bf16" and not device.has_bf16:
        raise UserError(f"the {device.name} has no bf16. Pass --precision auto, which uses fp16 with loss scaling.")
    if speed.fp8 and not device.has_fp8:
        raise UserError(
            f"the {device.name} has no fp8 matmul, which GPUs have from Ada and Hopper on, such as the L4, 4090 and "
            "H100. Leave --fp8 out."
        )
    if speed.fp8 and speed.precision not in ("auto", "bf16"):
        raise UserError(f"--fp8 works with bf16, and not with --precision {speed.precision}.")


def prepare(
    settings: Settings, device: Device, node_size: int, pinned: Keys | None = None, today: datetime.date | None = None
) -> Job:
    """Read the config and the data, and plan the run for this device.

    `node_size` is the number of ranks that a node can hold. For `pinned`, see `load_corpus`.
    """
    _check_precision(settings.speed, device)
    settings = _with_base_model(settings)
    config, tokenizer = load_config(settings.model_spec), load_tokenizer(settings.model_spec)
    if stored_format(config) == BNB_4BIT and settings.adapters.uses_lora and not settings.model.random_init:
        settings = settings.with_options(load_in_4bit=True)
    if prints_date(tokenizer.chat_template) and not settings.data.chat_template_date:
        settings = settings.with_options(chat_template_date=today or datetime.date.today())
    corpus = load_corpus(settings.data_spec, tokenizer, pinned)
    settings = settings.with_options(objective=settings.objective_name or objectives.default_for(corpus.kind).name)
    settings = checked(with_trainer_defaults(settings, config))

    objective, spec = settings.make_objective(), settings.model_spec
    check_expert_parallel(settings.deepspeed, settings.ranks, spec, config)
    check_positions(config, corpus.longest, spec.name, corpus.longest_completion)
    sizes = ModelSizes.of(config, spec)
    order = DataOrder(corpus.train, settings.general, not settings.data.no_shuffle, settings.benchmarking)
    settings = with_intervals(settings, order.total)
    smallest = Execution.of(settings.speed, device.precision, device.is_gpu, spec.uses_lora, sizes.layers)
    tried = dry_run(config, spec, corpus.longest, device.is_gpu, smallest.kernels)
    data = DataSizes.of(corpus, order, objective.needs.sums_over_sequences)
    scenario = choose_execution(
        Scenario(settings, smallest, sizes, tried, data, device, node_size, _others(objective.needs, spec, sizes))
    )
    scenario = scenario.with_execution(sampling_room=sampling_room(scenario))

    def with_kernels(kernels: frozenset[str]) -> int:
        saved = dry_run(config, spec, corpus.longest, device.is_gpu, kernels)
        return layers_to_checkpoint(replace(scenario, dry_run=saved))

    limits = (objective.longest_sequence(corpus), settings.data.max_length, positions(config))
    longest = max(corpus.longest, min(filter(None, limits)))
    used_tokens = corpus.used_tokens if spec.uses_lora and not spec.random_init else UsedTokens()
    setup = ModelSetup(
        replace(spec, vocabulary=rows_needed(spec, config, tokenizer, corpus), used_tokens=used_tokens),
        config,
        sizes,
        tokenizer,
        longest,
        scenario.execution,
        scenario.zero_settings,
        settings.examples_per_micro_batch,
        HeadOptions(objective.needs.temperature),
        layers_to_checkpoint=with_kernels if device.is_gpu else None,
    )
    # Making these set-ups checks the other models, so the plan refuses what the run would.
    teacher = other_models.Setups.of(objective.needs, setup, corpus).teacher
    if teacher and not settings.data.stop_tokens:
        setup = replace(setup, teacher_stops=other_models.stop_ids_of(teacher))
    return Job(objective, setup, corpus, order, scenario)


def prepare_on_ranks(settings: Settings, ranks: Ranks, pinned: Keys | None = None) -> Job:
    """`prepare` for the devices of these ranks. DeepSpeed and the optimizer also get to validate their settings."""
    # Devices may differ in memory, and all ranks must pack a step alike, so the plan is made for the smallest.
    device = min(ranks.gather(devices.describe(ranks.device)), key=lambda device: (device.has_bf16, device.memory))
    node_size = max(ranks.gather(devices.local_ranks()))
    today = ranks.gather(datetime.date.today())[0]
    with ranks.together():
        job = prepare(settings, device, node_size, pinned, today)
        devices.use_precision(job.setup.execution.precision, ranks.device)
        check_config(job.setup.deepspeed_config(), settings.deepspeed.file)
        make_optimizer([torch.zeros(1, requires_grad=True)], job.settings.optimizer_spec)
    if len(set(ranks.gather(job.corpus.digest(job.corpus.train)))) > 1:
        raise UserError("the ranks read different training data. Give every node the same files.")
    return job
