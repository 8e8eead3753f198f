"""Layers that mix tokens without attention, on a packed row."""
