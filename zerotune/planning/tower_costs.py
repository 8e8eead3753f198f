"""Give a model's sizes the costs of the data's images."""

from dataclasses import replace

from transformers import PreTrainedConfig

from zerotune.data.corpus import Corpus
from zerotune.errors import is_out_of_memory
from zerotune.model.loading.load import DTYPES
from zerotune.model.vision.feature_cache import MOST_BYTES
from zerotune.planning import tower_run
from zerotune.planning.scenario import Scenario


def with_tower_costs(
    scenario: Scenario, config: PreTrainedConfig, corpus: Corpus, max_pixels: int | None = None
) -> Scenario:
    """The scenario with its tower measured, if it has one that can run without values.

    With `max_pixels`, its images and examples shrink as they would under that option. The packing depends on the
    result, so nothing in it may depend on the rank, or on the state of its disk.
    """
    sizes = scenario.sizes.tower
    images = scenario.data.images
    processor = corpus.pipeline.encoder.images
    if not sizes or not images or not processor:
        return scenario
    shapes = [(image.width, image.height) for image in images.representatives]
    settings = processor.settings_for(max_pixels) if max_pixels else None
    try:
        tower = tower_run.hollow_tower(config, scenario.spec, DTYPES[scenario.execution.precision])
        sizes = tower_run.with_costs(sizes, tower, processor, shapes, settings)
    except Exception as error:  # A tower may read a value that depends on its weights. `advice` gives notice of that.
        if is_out_of_memory(error):
            raise
        return scenario

    data = scenario.data
    if max_pixels:
        data = data.with_smaller_images(sizes.probes[-1].placeholders)
    assert data.images is not None
    placeholders, cost = sizes.probes[-1]
    # The cache drops its oldest files first, so it is of no use to an epoch that overflows it. Each node has its own.
    has_room = data.images.epoch_tokens * cost.features // placeholders <= MOST_BYTES
    is_one_node = scenario.ranks <= scenario.node_size
    sizes = replace(sizes, cache_suffices=not sizes.trains and is_one_node and (has_room or bool(scenario.sampling)))
    return replace(scenario, sizes=replace(scenario.sizes, tower=sizes), data=data)
