"""Run a module on each sequence of a packed row, for those that mix tokens in a way that cannot follow a tree.

Such a module computes a shared prefix again for every branch. The rest of the model still computes it once.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from zerotune.attention.interface import Packing
from zerotune.distributed import patches
from zerotune.model import layer_pass
from zerotune.model.structure.skeleton import decoder_layers

Forward = Callable[..., Any]


def by_sequence(forward: Forward, *args: Any, packing: Packing | None = None, **kwargs: Any) -> Any:
    """Call `forward` on the path of each branch, and keep the outputs of the branch's own tokens."""
    if packing is None:
        return forward(*args, **kwargs)
    tokens = packing.position_ids.shape[1]

    def along(slots: Tensor, value: Tensor) -> Tensor:
        """An argument of the module, as it would be for the sequence in these slots alone."""
        if value.shape[:2] == (1, tokens + 1):  # A running count of the tokens, which is an indexer's mask.
            return value[:, : len(slots) + 1]
        if value.shape[:2] == (1, tokens):
            return value.index_select(1, slots)
        return value

    def run(slots: Tensor, depth: int) -> object:
        path_args, path_kwargs = tree_map_only(Tensor, functools.partial(along, slots), (args, kwargs))
        # This may be recomputed outside the layer's pass, and must then run the same code.
        with layer_pass.unfused():
            outputs = forward(*path_args, **path_kwargs)
        # A view would keep the outputs of the whole path alive.
        return tree_map_only(Tensor, lambda output: output[:, depth:].clone(), outputs)

    parts = []
    for slots, (_, depth) in zip(packing.schedule.paths, packing.schedule.branches, strict=True):
        if depth and torch.is_grad_enabled():
            # A repeated prefix is not saved for the backward pass, or memory would grow with branches x prefix.
            parts.append(checkpoint(run, slots, depth, use_reentrant=False, determinism_check="none"))
        else:
            parts.append(run(slots, depth))
    return tree_map(_concatenated, *parts)


def _concatenated(*outputs: Any) -> Tensor | None:
    """One of a module's outputs for the whole row, from its [1, tokens, ...] part for each branch."""
    if outputs[0] is None:
        return None
    return torch.cat(outputs, 1)


def run_by_sequence(module: nn.Module) -> None:
    """Make the module run on one sequence at a time whenever the row is packed."""
    patches.wrap_forward(module, by_sequence)


def _sparse_attention(budget: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    is_sparse = "packing" in kwargs and kwargs["packing"].schedule.longest > budget
    if is_sparse:
        return by_sequence(forward, *args, **kwargs, is_one_sequence=True)
    return forward(*args, **kwargs)


def _indices(forward: Forward, *args: Any, **kwargs: Any) -> Tensor | None:
    # The packing gets this far only if the indexer would pick every key.
    if "packing" in kwargs:
        return None
    return forward(*args, **kwargs)


def _mask(original: Forward, *args: Any, **kwargs: Any) -> Tensor | None:
    # A bypassed indexer has given no indices, and attention on the tree takes no mask.
    if "topk_indices" in kwargs and kwargs["topk_indices"] is None:
        return None
    return original(*args, **kwargs)


def _with_indexer(model: nn.Module) -> list[Any]:
    modules = []
    for layer in decoder_layers(model):
        for module in layer.modules():
            indexer = getattr(module, "indexer", None)
            if hasattr(indexer, "token_budget"):
                modules.append(module)
    return modules


def selects_keys(model: nn.Module, longest: int) -> bool:
    """Whether an indexer leaves out some keys in a sequence of this length."""
    return any(longest > module.indexer.token_budget for module in _with_indexer(model))


def bypass_indexers(model: nn.Module) -> None:
    """Sparse attention has an indexer, which picks a number of keys for each query.

    Where no sequence is longer than that number it picks them all, so the layer is ordinary attention on the tree.
    """
    for module in _with_indexer(model):
        patches.wrap_function(sys.modules[type(module).__module__], "build_attention_mask_from_topk", _mask)
        patches.wrap_forward(module.indexer, _indices)
        patches.wrap_forward(module, _sparse_attention, module.indexer.token_budget)
