"""Files -> examples -> steps -> micro-batches. Imports neither DeepSpeed nor a model."""
