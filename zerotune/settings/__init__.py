"""Read and validate what the user gave: flags, a YAML file, a recipe and the DeepSpeed JSON."""

from zerotune.settings.requested import Requested, request
from zerotune.settings.values import Settings

__all__ = ["Requested", "Settings", "request"]
