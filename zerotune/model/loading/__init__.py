"""From a name to a model whose every tensor is accounted for."""
