"""A model that is ready to run: its DeepSpeed config, its optimizer, and micro-batches over all ranks."""
