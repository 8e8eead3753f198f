"""Read and tokenize the data, cache it, and decide which examples each step takes. It needs no model."""
