"""Attention over a packed row of prefix trees, on any of several back ends."""
