"""`--max_pixels` in the terms of a model's image processor, so that an export serves the trained resolution."""

import json
import math
from typing import Any

from zerotune import disk
from zerotune.formats import Json

_SOFT_TOKEN_CHOICES = (70, 140, 280, 560, 1120)
"""Gemma 4 takes no others."""


def limited_settings(image_processor: Any, max_pixels: int) -> Json | None:
    """The settings that keep images within this many pixels, or as close as the model allows. No limit is raised.

    It is None for a processor that has no such setting, such as one that gives every image the same size.
    """
    if soft_tokens := getattr(image_processor, "max_soft_tokens", None):
        pixels_per_token = (image_processor.patch_size * image_processor.pooling_kernel_size) ** 2
        most = min(soft_tokens, max_pixels // pixels_per_token)
        fitting = [choice for choice in _SOFT_TOKEN_CHOICES if choice <= most]
        return {"max_soft_tokens": max(fitting, default=_SOFT_TOKEN_CHOICES[0])}

    size = dict(getattr(image_processor, "size", None) or {})
    if size.keys() == {"shortest_edge", "longest_edge"} and hasattr(image_processor, "merge_size"):
        # Despite their names, Qwen's two edges are areas.
        one_token = (image_processor.patch_size * image_processor.merge_size) ** 2
        most = max(one_token, min(size["longest_edge"], max_pixels))
        return {"size": {"shortest_edge": min(size["shortest_edge"], most), "longest_edge": most}}
    if size.keys() == {"longest_edge"}:
        edge = min(size["longest_edge"], math.isqrt(max_pixels))
        # An image that is split into tiles is enlarged to whole ones.
        tile = dict(getattr(image_processor, "max_image_size", None) or {}).get("longest_edge", 1)
        return {"size": {"longest_edge": max(tile, edge - edge % tile)}}
    return None


def _edited(stored: Json, settings: Json) -> Json:
    edited = stored | settings
    # In Qwen's older files, these keys override the size.
    for key, edge in {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}.items():
        if key in stored and edge in settings.get("size", ()):
            edited[key] = settings["size"][edge]
    return edited


def with_settings(files: dict[str, bytes], settings: Json) -> dict[str, bytes]:
    """A model's files, with these settings in those of its image processor."""
    files = dict(files)
    if "preprocessor_config.json" in files:
        stored = json.loads(files["preprocessor_config.json"])
        files["preprocessor_config.json"] = disk.as_json(_edited(stored, settings))
    nesting = json.loads(files.get("processor_config.json", b"{}"))
    if "image_processor" in nesting:
        nesting["image_processor"] = _edited(nesting["image_processor"], settings)
        files["processor_config.json"] = disk.as_json(nesting)
    return files
