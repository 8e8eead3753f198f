"""Images in rows: reading them, the model's processor, and what a run keeps of them."""
