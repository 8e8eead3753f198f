"""LoRA adapters, new and stored."""
