"""Observers of a run. To add one, subclass `base.Hook`."""
