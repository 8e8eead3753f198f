"""Split a step's examples into balanced micro-batches, and lay each one out as a prefix tree of tensors."""
