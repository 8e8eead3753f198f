"""The model: loading, attention, the output head and adapters."""
