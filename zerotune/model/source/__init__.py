"""The checkpoint that a model is loaded from: its files, and the names, dtypes and values of its tensors."""
