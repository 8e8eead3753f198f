"""Give a loaded model its processor and its vision tower."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from zerotune.data.images.processor import ImageProcessor
from zerotune.model.loading.load import load_tower
from zerotune.model.structure import towers
from zerotune.model.vision.reader import ImageReader
from zerotune.model.vision.tower import Tower, check_takes_features
from zerotune.options.resolved import ModelSpec


def image_reader(
    model: PreTrainedModel,
    config: PreTrainedConfig,
    spec: ModelSpec,
    processor: ImageProcessor,
    device: torch.device,
    dtype: torch.dtype,
) -> ImageReader:
    """If the model was loaded without its tower, that is loaded now."""
    check_takes_features(model)
    if towers.has_vision_tower(model):
        return ImageReader(model, processor, Tower(model, device, dtype))
    tower = Tower(load_tower(config, spec, device, dtype), device, dtype)
    return ImageReader(model, processor, tower)
