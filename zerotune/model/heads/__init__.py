"""What is computed from the last hidden states: one head for each kind of output, in `kinds.py`."""
