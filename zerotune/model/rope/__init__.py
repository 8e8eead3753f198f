"""Rotary position embeddings: what a config says about them, and how `--rope_scaling` changes that."""
