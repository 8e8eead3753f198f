"""The model: loading, attention, the output head, adapters and generation."""
