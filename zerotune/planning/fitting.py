"""What to change when a run does not fit. Each change is checked against the plan before it is advised."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from zerotune.errors import UserError
from zerotune.model.sizes import ModelSizes
from zerotune.planning import long_context, memory
from zerotune.planning.choices import choose_execution
from zerotune.planning.dry_run import dry_run
from zerotune.planning.job import Job
from zerotune.planning.scenario import Scenario
from zerotune.planning.tower_costs import with_tower_costs

_MOST_RANKS = 1024
_SHORTEST_LIMIT = 512
"""No lower --max_length is advised."""
_MOST_PIXELS = 2048 * 2048
_FEWEST_PIXELS = 256 * 256
"""The --max_pixels that is advised lies between these two."""
_WORTH_ADVISING = 0.97
"""After running out of memory, a change is advised only if the plan's peak falls below this share."""


class Change(NamedTuple):
    """A change to advise, in the words that the user would type."""

    words: str
    scenario: Scenario
    """The run after the change."""


def _with_other_weights(job: Job, scenario: Scenario, **values: object) -> Scenario:
    """For options that change which weights train, and so what the layers save."""
    scenario = scenario.with_options(**values)
    config = job.setup.config
    measured = dry_run(config, scenario.spec, job.corpus.longest, job.device.is_gpu, scenario.execution.kernels)
    scenario = replace(scenario, sizes=ModelSizes.of(config, scenario.spec), dry_run=measured)
    return with_tower_costs(scenario, config, job.corpus)


def _more_ranks(job: Job, scenario: Scenario) -> Iterator[Change]:
    if not job.device.is_gpu:
        return
    ranks = 1 << scenario.ranks.bit_length()  # This is the next power of two.
    while ranks <= _MOST_RANKS:
        words = f"on {ranks} ranks"
        more = replace(scenario, settings=replace(scenario.settings, ranks=ranks))
        # The further ranks would have no example, unless they divide a long one.
        if ranks > scenario.settings.general.batch_size and not long_context.may_divide(more):
            words += f" with --batch_size {ranks}"
            more = more.with_options(batch_size=ranks)
        if ranks % long_context.as_asked(scenario).execution.ranks_per_row == 0:
            yield Change(words, more)
        ranks *= 2


def _left_to_the_plan(_: Job, scenario: Scenario) -> Iterator[Change]:
    """The measures for long examples that the user has set, and may so have turned off."""
    defaults = dict.fromkeys(("mlp_tile_tokens", "activation_offloading", "sequence_parallel"), "auto")
    flags = [f"--{name}" for name, default in defaults.items() if scenario.settings.values[name] != default]
    if flags:
        yield Change(f"without {' and '.join(flags)}", scenario.with_options(**defaults))


def _with_a_server(job: Job, scenario: Scenario) -> Iterator[Change]:
    takes_a_server = "sampler_url" in type(job.objective.options).model_fields
    if takes_a_server and not scenario.has_server:
        # The plan only asks whether there is an address.
        yield Change("--sampler_url URL", scenario.with_options(sampler_url="http://server.invalid"))


def _sharding(_: Job, scenario: Scenario) -> Iterator[Change]:
    if scenario.can_keep_weights_whole and scenario.settings.speed.shard_frozen_weights != "true":
        sharded = scenario.with_execution(shards_frozen_weights=True, shards_other_models=True)
        if scenario.ranks > 1 and sharded.execution != scenario.execution:
            yield Change("--shard_frozen_weights true", sharded.with_options(shard_frozen_weights="true"))


def _other_configs(job: Job, scenario: Scenario) -> Iterator[Change]:
    may_offload = job.device.is_gpu and scenario.settings.optimizer.optimizer != "adamw_8bit"
    names = []
    if scenario.settings.deepspeed.stage < 3:
        names.append("zero3")
    if may_offload:
        names.append("zero3_offload")
    if may_offload and not scenario.spec.load_in_4bit:
        names.append("zero3_offload_params")
    for name in names:
        yield Change(f"--deepspeed_config {name}", scenario.with_config(name))


def _smaller_optimizer(_: Job, scenario: Scenario) -> Iterator[Change]:
    if scenario.settings.optimizer.optimizer == "adamw" and not scenario.settings.deepspeed.offloads("optimizer"):
        yield Change("--optimizer adamw_8bit", scenario.with_options(optimizer="adamw_8bit"))


def _smaller_weights(job: Job, scenario: Scenario) -> Iterator[Change]:
    spec = scenario.spec
    changes: dict[str, dict[str, object]] = {}
    with_lora: dict[str, object] = {"lora_r": 16, "trainable": None}
    if not spec.uses_lora:
        changes["--lora_r 16"] = with_lora
    if spec.load_in_4bit:  # Weights that it cannot quantize load whole, which may cost more than it saves.
        changes["--load_in_4bit false"] = {"load_in_4bit": False}
    elif not scenario.settings.deepspeed.offloads("param"):
        if spec.uses_lora:
            changes["--load_in_4bit"] = {"load_in_4bit": True}
        else:  # 4-bit weights cannot train, so they need an adapter.
            changes["--lora_r 16 --load_in_4bit"] = with_lora | {"load_in_4bit": True}
    for words, values in changes.items():
        with contextlib.suppress(UserError):  # peft cannot adapt every model.
            yield Change(words, _with_other_weights(job, scenario, **values))


def _shorter_examples(job: Job, scenario: Scenario) -> Iterator[Change]:
    """Only limits that truncate answers are advised. One that a prompt does not fit in would drop its row."""
    corpus = job.corpus
    if job.objective.needs.samples or corpus.spec.options.drop_long_rows:
        return
    longest_prompt = int(corpus.pool.column("prompt_length")[corpus.train].max())
    # The first limit is the largest power of two that truncates any sequence.
    longest = int(scenario.data.widths.max())
    limit = (1 << (longest - 1).bit_length()) // 2
    while limit >= _SHORTEST_LIMIT and limit > longest_prompt:
        yield Change(f"--max_length {limit}", replace(scenario, data=scenario.data.truncated(limit)))
        limit //= 2


def _frozen_tower(job: Job, scenario: Scenario) -> Iterator[Change]:
    spec = scenario.spec
    # A stored adapter decides by itself whether the tower trains, and a random tower must.
    needs_training = spec.stored_lora or (spec.random_init and not scenario.settings.benchmarking.is_on)
    if spec.trains_vision and not needs_training:
        with contextlib.suppress(UserError):  # The LoRA targets or --trainable may name only the tower.
            yield Change("without --train_vision", _with_other_weights(job, scenario, train_vision=False))


def _smaller_images(job: Job, scenario: Scenario) -> Iterator[Change]:
    """Each limit is half of the one before. Those that the processor would ignore are left out."""
    images = scenario.data.images
    processor = job.corpus.pipeline.encoder.images
    if not images or not processor:
        return
    largest = images.representatives[-1]
    placeholders = images.largest
    tried = [{}, processor.settings]
    # Some processors enlarge images, so a limit above an image's own size may still shrink it.
    limit = _MOST_PIXELS
    while limit >= _FEWEST_PIXELS:
        settings = processor.settings_for(limit)
        if settings not in tried and limit < (scenario.spec.max_pixels or math.inf):
            tried.append(settings)
            processed = processor.process(Image.new("RGB", (largest.width, largest.height)), settings)
            if processor.placeholders_in(processed) < placeholders:
                placeholders = processor.placeholders_in(processed)
                yield Change(f"--max_pixels {limit}", with_tower_costs(scenario, job.setup.config, job.corpus, limit))
        limit //= 2


_KINDS = (
    _more_ranks,
    _left_to_the_plan,
    _sharding,
    _other_configs,
    _with_a_server,
    _smaller_optimizer,
    _smaller_weights,
    _frozen_tower,
    _smaller_images,
    _shorter_examples,
)
"""Each gives its changes from mild to drastic. The first four keep the result, unless they change the batch size."""


def _first_that_fits(job: Job, changes: Iterable[Change]) -> Change | None:
    """The user's own budget and checkpointing are overridden only where the change does not fit with them."""
    values = job.scenario.settings.values
    as_asked = {name: values[name] for name in ("micro_batch_tokens", "gradient_checkpointing")}
    for words, changed in changes:
        if words:  # Without words, it would be the run as it stands, which does not fit.
            settled = choose_execution(changed.with_options(**as_asked))
            if memory.fits(settled):
                return Change(words, settled)
        settled = choose_execution(changed)
        if memory.fits(settled):
            overrides = f"--gradient_checkpointing all --micro_batch_tokens {settled.budget}"
            return Change(f"{overrides} {words}".strip(), settled)
    return None


def _on_more_ranks(job: Job, changes: Iterable[Change]) -> Iterator[Change]:
    for change in changes:
        for more in _more_ranks(job, change.scenario):
            yield Change(f"{change.words} {more.words}", more.scenario)


def what_would_fit(job: Job) -> list[Change]:
    """The mildest change of each kind that is enough on its own. If none is, those that are enough on more ranks.

    A run that fits needs none.
    """
    if memory.fits(job.scenario):
        return []
    frugal = job.scenario.with_options(micro_batch_tokens=None, gradient_checkpointing="all")
    change = _first_that_fits(job, [Change("", frugal)])
    if change:
        return [change]

    fitting = []
    for kind in _KINDS:
        change = _first_that_fits(job, kind(job, frugal))
        if change:
            fitting.append(change)
    if fitting:
        return fitting

    for kind in _KINDS[1:]:  # The first kind is more ranks itself.
        change = _first_that_fits(job, _on_more_ranks(job, kind(job, frugal)))
        if change:
            fitting.append(change)
    return fitting


def what_would_lower(job: Job) -> Iterator[str]:
    """For a run that the plan wrongly expected to fit: only the changes that lower what it holds."""
    scenario = job.scenario
    if scenario.execution.checkpointed_layers < scenario.sizes.layers:
        yield "--gradient_checkpointing all"
    if scenario.micro_batch > scenario.computed.smallest_budget:
        halved = max(1, round(min(scenario.budget, scenario.micro_batch) / 2))
        yield f"--micro_batch_tokens {halved}"
    limit = _WORTH_ADVISING * memory.footprint(scenario).peak
    for saving in long_context.savings(scenario):
        execution = saving.execution
        if execution != scenario.execution and memory.footprint(saving).peak < limit:
            offloads = execution.offloaded_above != scenario.execution.offloaded_above
            yield "--activation_offloading" if offloads else f"--mlp_tile_tokens {execution.mlp_tile_tokens}"
    for kind in _KINDS:
        for words, changed in kind(job, scenario):
            if memory.footprint(changed).peak < limit:
                yield words
                break
