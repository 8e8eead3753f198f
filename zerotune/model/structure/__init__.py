"""What a model consists of: its layers, its towers, its tables of tokens and its 4-bit weights."""
