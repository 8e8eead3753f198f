"""A training run: its set-up, the loop, one step, and evaluation."""
