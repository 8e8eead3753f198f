"""Data that is read and tokenized while training, one shuffle buffer at a time."""
