"""Saving, rotating, resuming and exporting. docs/checkpoints.md describes the format."""
