"""From what the user asked for to a `Job`. Each option that was left open is decided here, once and in order."""

import datetime
import functools
import math
from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from zerotune import objectives
from zerotune.checkpoint import folder, results
from zerotune.checkpoint.kept_corpus import kept_corpus, verified_tokens
from zerotune.checkpoint.past import Past
from zerotune.checkpoint.stored import Checkpoint
from zerotune.checkpoint.token_rows import rows_in
from zerotune.data.chat.date import prints_date
from zerotune.data.corpus import Corpus
from zerotune.data.fit import NO_LIMIT
from zerotune.data.order import DataOrder
from zerotune.data.tokenizer import load_tokenizer
from zerotune.distributed import device as devices
from zerotune.distributed.ranks import ALONE, Ranks
from zerotune.distributed.zero_engine import check_config
from zerotune.engine.build import ModelSetup
from zerotune.engine.config import check_expert_parallel
from zerotune.engine.optimizer import make_optimizer
from zerotune.errors import UserError
from zerotune.formats import Json
from zerotune.hardware import Device
from zerotune.inference import other_models
from zerotune.migration.records import unsplit_tokens
from zerotune.migration.tokens import unrecorded_date
from zerotune.model.heads.kinds import HeadOptions
from zerotune.model.loading.classifier import stored_classes
from zerotune.model.loading.load import check_positions, load_config, positions
from zerotune.model.sizes import ModelSizes
from zerotune.model.source.weights import BNB_4BIT, stored_format
from zerotune.model.structure.vocabulary import rows_needed
from zerotune.objectives.base import Objective
from zerotune.options.resolved import Execution, LoadingRules, UsedTokens
from zerotune.options.sections import Precision, Speed
from zerotune.planning import long_context
from zerotune.planning.choices import choose_execution, layers_to_checkpoint
from zerotune.planning.data_sizes import DataSizes
from zerotune.planning.dry_run import dry_run
from zerotune.planning.job import Job
from zerotune.planning.memory import sampling_room
from zerotune.planning.scenario import Scenario
from zerotune.planning.tower_costs import with_tower_costs
from zerotune.settings import Requested, Settings, conflicts
from zerotune.training import images, named_models
from zerotune.training.classes import with_classes
from zerotune.training.data_defaults import data_defaults, new_corpus, objective_defaults


def resolve(
    requested: Requested,
    device: Device,
    node_size: int,
    ranks: Ranks = ALONE,
    past: Past | None = None,
    data_of: Past | None = None,
) -> Job:
    """Read the model's config and the data, and plan the run for this device. All `ranks` call this.

    `node_size` is the number of ranks that a node can hold. `past` is the run that is continued or evaluated.
    `data_of` is a run that brings only its data, on which another model is evaluated.
    """
    derived: Json = {}
    commits: dict[str, str] = {}
    loading = past.settings.loading if past else LoadingRules(lets_peft_choose=_has_trls_targets(requested))
    if data_of:
        loading = loading._replace(reads_images=data_of.settings.loading.reads_images)
    context_length = None

    def so_far() -> Settings:
        return replace(requested.settings(derived), commits=commits, loading=loading, context_length=context_length)

    # Which models are meant. One rank asks the hub, so that all read the same commits.
    with ranks.together():
        derived["precision"] = _precision(requested.checked().speed, device)
        derived |= results.named_results(so_far(), past.record["options"] if past else {})
    commits = ranks.on_first(lambda: named_models.hub_commits(so_far(), past))
    with ranks.together():
        derived |= named_models.base_and_adapter(so_far())
        if past:
            derived["special_tokens"] = unsplit_tokens(past.record, so_far().model.special_tokens)
        config = load_config(so_far().model_spec)
        tokenizer = load_tokenizer(so_far().model_spec)
        derived |= _of_the_weights(so_far(), config)
        context_length = positions(config)
        derived |= data_defaults(requested, so_far(), context_length)

    # The data. One rank reads the clock, since the nodes may be on either side of midnight.
    derived["chat_template_date"] = ranks.on_first(lambda: _date(requested, so_far(), tokenizer, past))
    data_of = past or data_of
    tokens = ranks.on_first(lambda: verified_tokens(data_of) if data_of else None)
    with ranks.together():
        if data_of:
            corpus = kept_corpus(data_of, tokens, so_far().data_spec, tokenizer, so_far().saving.allow_changed_data)
        else:
            corpus = new_corpus(so_far(), tokenizer)
            tokenizer = corpus.pipeline.tokenizer
            loading = loading._replace(reads_images=corpus.pipeline.encoder.images is not None)

        # The data chooses the objective, which brings defaults of its own.
        derived["objective"] = so_far().objective_name or objectives.default_for(corpus.kind).name
        if so_far().general.follow_trainer:
            derived |= _trainer_defaults(requested, so_far(), corpus)
        if so_far().general.early_stopping_patience and _implies_keep_best(requested, past):
            derived["keep_best"] = True
        conflicts.check(so_far())
        if corpus.kind == "classification":  # The head gets an output for each class.
            corpus = with_classes(corpus, so_far().model_spec, stored_classes(so_far().model_spec))
            derived["classes"] = corpus.classes
            config = load_config(so_far().model_spec)
        derived |= images.checked_options(so_far(), config, corpus)
        derived["learning_rate"] = so_far().optimizer_spec.learning_rate

        # The number of steps turns a recipe's fractions of the run into intervals.
        settings = so_far()
        shuffles = not settings.data.no_shuffle
        sampling = settings.data_spec.needs.sampling
        order = DataOrder(corpus.train, settings.general, shuffles, settings.benchmarking, sampling)
        for name, share in requested.recipe.step_shares.items():
            derived[name] = math.ceil(order.total * share)

        # Last, the memory plan decides how the model runs.
        objective = so_far().make_objective()
        scenario = _planned(so_far(), objective, config, corpus, order, device, node_size)
        derived["micro_batch_tokens"] = scenario.execution.token_budget
        derived["gradient_checkpointing"] = scenario.execution.checkpointed_layers
        derived["mlp_tile_tokens"] = scenario.execution.mlp_tile_tokens
        derived["activation_offloading"] = scenario.execution.offloaded_above is not None
        derived["sequence_parallel"] = scenario.execution.ranks_per_row

        setup = _model_setup(scenario, objective, config, tokenizer, corpus)
        if past and past.checkpoint:
            setup = _as_in_checkpoint(setup, past.checkpoint)
    return Job(so_far(), objective, setup, corpus, order, scenario)


def resolve_on_ranks(requested: Requested, ranks: Ranks, past: Past | None = None, data_of: Past | None = None) -> Job:
    """`resolve` for the devices of these ranks. DeepSpeed and the optimizer also get to validate their settings."""
    # Devices may differ in memory, and all ranks must pack a step alike, so the plan is made for the smallest.
    described = ranks.gather(devices.describe(ranks.device))
    device = min(described, key=lambda device: (device.has_bf16, device.memory, device.host_memory or 0))
    node_size = max(ranks.gather(devices.local_ranks()))
    job = resolve(requested, device, node_size, ranks, past, data_of)
    with ranks.together():
        devices.use_precision(job.setup.execution.precision, ranks.device)
        check_config(job.setup.deepspeed_config(), requested.deepspeed.file)
        make_optimizer([torch.zeros(1, requires_grad=True)], job.settings.optimizer_spec)
    if len(set(ranks.gather(job.corpus.identity))) > 1:
        raise UserError("the ranks read different training data. Give every node the same files.")
    return job


def _precision(speed: Speed, device: Device) -> Precision:
    if device.is_gpu and speed.precision == "bf16" and not device.has_bf16:
        raise UserError(f"the {device.name} has no bf16. Pass --precision auto, which uses fp16 with loss scaling.")
    if device.is_gpu and speed.fp8 and not device.has_fp8:
        raise UserError(
            f"the {device.name} has no fp8 matmul, which GPUs have from Ada and Hopper on, such as the L4, 4090 and "
            "H100. Leave --fp8 out."
        )
    if device.is_gpu and speed.fp8 and speed.precision not in ("auto", "bf16"):
        raise UserError(f"--fp8 works with bf16, and not with --precision {speed.precision}.")
    return device.precision if speed.precision == "auto" else speed.precision


def _of_the_weights(settings: Settings, config: PreTrainedConfig) -> Json:
    """A new adapter's alpha, and whether its base stays in the 4 bits that it is stored in."""
    derived: Json = {}
    if lora := settings.model_spec.new_lora:
        derived["lora_alpha"] = lora.alpha
    if stored_format(config) == BNB_4BIT and settings.adapters.uses_lora and not settings.model.random_init:
        derived["load_in_4bit"] = True
    return derived


def _date(
    requested: Requested, settings: Settings, tokenizer: PreTrainedTokenizerBase, past: Past | None
) -> datetime.date | None:
    """The date that the chat template prints, if it prints one."""
    date = settings.data.chat_template_date
    if date or not prints_date(tokenizer.chat_template):
        return date
    if past and "chat_template_date" in requested.inherited:
        seconds = sum(line.get("seconds", 0) for line in folder.read_metrics(past.file.parent))
        date = unrecorded_date(past.record, settings.data_spec, tokenizer, past.file.stat().st_mtime - seconds)
    return date or datetime.date.today()


def _has_trls_targets(requested: Requested) -> bool:
    """Whether LoRA's targets come from a recipe's keys or its defaults, and so mean what they mean to peft."""
    has_own_targets = "lora_targets" in requested.given and "lora_targets" not in requested.origins
    return requested.settings().general.follow_trainer and not has_own_targets


def _implies_keep_best(requested: Requested, past: Past | None) -> bool:
    """A stored run keeps its own choice, unless this command is the first to ask for early stopping."""
    had_early_stopping = past and past.record["options"]["early_stopping_patience"]
    return "keep_best" not in requested.given and not had_early_stopping


def _trainer_defaults(requested: Requested, settings: Settings, corpus: Corpus) -> Json:
    """The defaults of a TRL recipe that depend on the tokenizer, the data or the objective."""
    assert settings.needs is not None
    derived = objective_defaults(requested, settings)
    if settings.needs.samples:
        if "parse_completions" not in requested.values:
            has_response_template = getattr(corpus.pipeline.tokenizer, "response_template", None) is not None
            derived["parse_completions"] = has_response_template or corpus.has_tools or bool(settings.needs.data.agent)
    elif not settings.needs.dropout:  # These trainers have disable_dropout on, which also covers LoRA's.
        derived["lora_dropout"] = 0.0
    return derived


def _planned(
    settings: Settings,
    objective: Objective,
    config: PreTrainedConfig,
    corpus: Corpus,
    order: DataOrder,
    device: Device,
    node_size: int,
) -> Scenario:
    """The fastest way to run that fits the device."""
    spec = settings.model_spec
    check_expert_parallel(settings.deepspeed, settings.ranks, spec, config)
    check_positions(config, corpus.longest, spec.name, corpus.longest_completion)
    sizes = ModelSizes.of(config, spec)
    smallest = Execution.of(settings.speed, device.precision, device.is_gpu, spec.uses_lora, sizes.layers)
    tried = dry_run(config, spec, corpus.longest, device.is_gpu, smallest.kernels)
    data = DataSizes.of(corpus, order, objective.needs.sums_over_sequences)
    others = other_models.sizes_beside(objective.needs, spec, sizes, corpus.is_sample)
    asked = Scenario(settings, smallest, sizes, tried, data, device, node_size, others)
    asked = with_tower_costs(asked, config, corpus)
    long_context.check(asked)
    scenario = choose_execution(asked)
    return scenario.with_execution(sampling_room=sampling_room(scenario))


def _layers_with_kernels(scenario: Scenario, config: PreTrainedConfig, longest: int, kernels: frozenset[str]) -> int:
    """The layers that need gradient checkpointing, if only these kernels pass their trials."""
    saved = dry_run(config, scenario.spec, longest, scenario.device.is_gpu, kernels)
    return layers_to_checkpoint(replace(scenario, dry_run=saved))


def _model_setup(
    scenario: Scenario,
    objective: Objective,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    corpus: Corpus,
) -> ModelSetup:
    settings = scenario.settings
    spec = scenario.spec
    used_tokens = corpus.used_tokens if spec.uses_lora and not spec.random_init else UsedTokens()
    if processor := corpus.pipeline.encoder.images:  # The tower's features replace this token's embedding.
        read = tuple(token for token in used_tokens.anywhere if token != processor.placeholder)
        used_tokens = used_tokens._replace(anywhere=read)
    # If the objective samples, --max_length limits only the prompt.
    by_the_options = settings.data.max_length and settings.data.max_length + corpus.longest_completion
    by_the_data = NO_LIMIT if corpus.is_sample else objective.longest_sequence(corpus)
    limits = (by_the_data, by_the_options, positions(config))
    setup = ModelSetup(
        spec=replace(spec, vocabulary=rows_needed(spec, config, tokenizer, corpus), used_tokens=used_tokens),
        config=config,
        sizes=scenario.sizes,
        tokenizer=tokenizer,
        longest=max(corpus.longest, min(filter(None, limits))),
        execution=scenario.execution,
        zero=scenario.zero_settings,
        examples_per_micro_batch=settings.examples_per_micro_batch,
        head=HeadOptions(objective.needs.temperature),
    )
    if scenario.device.is_gpu:
        with_kernels = functools.partial(_layers_with_kernels, scenario, config, corpus.longest)
        setup = replace(setup, layers_to_checkpoint=with_kernels)
    # Making these set-ups checks the other models, so the plan refuses what the run would.
    teacher = other_models.Setups.of(objective.needs, setup, corpus).teacher
    if teacher and not settings.data.stop_tokens:
        setup = replace(setup, teacher_stops=other_models.stop_ids_of(teacher))
    return setup


def _as_in_checkpoint(setup: ModelSetup, checkpoint: Checkpoint) -> ModelSetup:
    """With the checkpoint's kernels, its vocabulary, and the trainable embedding rows that its adapter has."""
    spec = replace(setup.spec, vocabulary=max(setup.spec.vocabulary, checkpoint.vocabulary_size()))
    if checkpoint.holds_adapter:
        spec = replace(spec, recorded_rows=tuple(sorted(rows_in(checkpoint))))
    return replace(setup, spec=spec, recorded_kernels=checkpoint.state()["kernel_choices"])
