"""The tables that have a row for each token: resizing them, and the rows that an adapter must train."""

import torch
from torch import nn
from transformers import PreTrainedModel

from zerotune.distributed.parameters import gathered, shape_of


def rows_of(model: PreTrainedModel) -> int:
    """The number of tokens that the model has an embedding for."""
    return shape_of(model.get_input_embeddings().weight)[0]


def token_tables(model: PreTrainedModel) -> list[nn.Module]:
    """The embeddings, the LM head, and any further table of tokens, such as Gemma 4's per-layer embeddings."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    further = [
        module
        for module in model.modules()
        if isinstance(module, nn.Embedding) and module not in ends and shape_of(module.weight)[0] == rows_of(model)
    ]
    return [module for module in (*ends, *further) if module is not None]


def resize(model: PreTrainedModel, size: int, only_ends: bool) -> list[int]:
    """Give the tables this many rows, and return the new token ids. New rows start at the mean of the old ones.

    With `only_ends`, those of any further table stay random.
    """
    old_size = rows_of(model)
    if size == old_size:
        return []
    old_rows = {name: shape_of(tensor)[0] for name, tensor in model.named_parameters() if shape_of(tensor)}
    model.resize_token_embeddings(size, mean_resizing=False)

    ends = [module for module in (model.get_input_embeddings(), model.get_output_embeddings()) if module is not None]
    of_ends = {parameter for module in ends for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        old = old_rows.get(name)
        if old is None or shape_of(parameter)[0] <= old or (only_ends and parameter not in of_ends):
            continue
        with torch.no_grad(), gathered([parameter], writes=True):
            parameter[old:] = parameter[:old].mean(0, dtype=torch.float32)
    return list(range(old_size, size))
