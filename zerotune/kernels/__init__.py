"""Fused operations on tensors, and the choice among kernels. Nothing here knows a model."""
