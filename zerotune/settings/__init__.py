"""Flags, the YAML file and the DeepSpeed JSON become one frozen, validated `Settings`."""

from zerotune.settings.resolution import resolve
from zerotune.settings.values import Settings

__all__ = ["Settings", "resolve"]
