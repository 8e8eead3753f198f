"""The one function that changes a loaded model's layers, with the reason for each change's place in the order.

A change either replaces a module's forward, which raises if an earlier one has changed it, or wraps the forward that
the module has by then. Weights are quantized and adapters are added while the model loads, in `model/loading/load.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from zerotune.attention.choice import choose_attention
from zerotune.distributed import parameters
from zerotune.kernels.choice import Chooser
from zerotune.model.loading.load import DTYPES
from zerotune.model.path import ForwardPath
from zerotune.model.recurrence import recurrent, unshared
from zerotune.model.structure.skeleton import decoder_layers, recurrent_modules
from zerotune.model.transforms import checkpointing, experts, fusion, linear, trials
from zerotune.options.resolved import Execution

_TRIAL_TOKENS = {"cpu": 64, "meta": 64, "cuda": 4096}
"""A GPU is busy from a few thousand tokens on, so more would only take memory. A CPU does not time its kernels."""


@dataclass(frozen=True)
class Placement:
    """Where a model runs, and how its weights are kept there."""

    device: torch.device
    longest: int
    """The most tokens in any sequence that it will be given."""
    is_sharded: bool = False
    has_expert_parallel: bool = False
    fetches_weights: bool = False
    """Whether sharded weights come from other ranks or from the host, and so take memory while they are in use."""
    any_rank: Callable[[object], object] = lambda verdict: verdict
    """It gives every rank the first truthy verdict of any rank."""
    layers_to_checkpoint: Callable[[frozenset[str]], int] | None = None
    """For a model that trains, how many layers need gradient checkpointing to fit with only these kernels."""

    def trial_tokens(self, execution: Execution) -> int:
        """The size of the micro-batch on which kernels are compared."""
        return max(2, min(execution.token_budget, _TRIAL_TOKENS[self.device.type]))


def make_runnable(model: PreTrainedModel, checkpointed_layers: int = 0, fp8: bool = False) -> None:
    """The changes that 4-bit weights and adapted experts need in order to run at all, even for generation."""
    linear.use_own_matmuls(model, checkpointed_layers, fp8)
    experts.use_own_forward(model)


def transform(
    model: PreTrainedModel,
    execution: Execution,
    placement: Placement,
    chooser: Chooser,
    self_check: Callable[[PreTrainedModel], ForwardPath],
) -> ForwardPath:
    """Prepare a model for packed rows, fast kernels, gradient checkpointing and ZeRO-3. Returns how it is to run."""
    device = placement.device
    dtype = DTYPES[execution.precision]
    tokens = placement.trial_tokens(execution)

    # 1. Matmuls and experts come first, because these changes replace a forward, and all later ones wrap it.
    make_runnable(model, execution.checkpointed_layers, execution.fp8)

    # 2. Modules that mix tokens outside attention learn to follow a prefix tree.
    recurrent.follow_trees(model, device, dtype, chooser)
    unshared.bypass_indexers(model)

    # 3. The self-check compares packed rows with the model's own forward. It changes nothing, and the rest follows it.
    path = self_check(model)
    model.set_attn_implementation(path.attention)
    for module in recurrent_modules(model):
        if type(module).__name__ in path.unshared_kinds:
            unshared.run_by_sequence(module)

    # 4. Attention kernels are chosen for what the self-check has seen the layers ask for.
    if path.backends:
        backends, dense_backend = choose_attention(
            path.backends, path.attention_uses, tokens, placement.longest, device, dtype, chooser
        )
        path = replace(path, backends=backends, dense_backend=dense_backend)

    # 5. The fused kernels are checked and timed against all of the above. They read several modules' weights at once,
    # which ZeRO-3 allows within a leaf. Expert parallelism shards a layer's experts apart from the rest of it, so such
    # a layer cannot be a leaf.
    has_leaves = placement.is_sharded and path.leaf_layers and not placement.has_expert_parallel
    unused = {kernel for kernel in (fusion.LINEAR, fusion.ELEMENTWISE) if chooser.allows(kernel)}
    if path.leaf_layers and unused:
        fuser = trials.Fuser(model, path, device, tokens, placement.longest, chooser, placement.any_rank)
        unused -= fuser.fuse(spans_modules=has_leaves or not placement.is_sharded, precision=dtype)

    # 6. fp8 is turned on after all checks, because its rounding would hide a mistake from them.
    if execution.fp8:
        linear.use_fp8(model, tokens, device, dtype, chooser)

    # 7. Gradient checkpointing wraps all that a layer computes, so that its recomputation runs the same kernels.
    # The plan has counted on the fused kernels, which save fewer activations, so without one it is asked again.
    count = execution.checkpointed_layers
    if unused and placement.layers_to_checkpoint:
        count = placement.layers_to_checkpoint(execution.kernels - unused)
    checkpointing.checkpoint_first(model, count)
    if placement.is_sharded and placement.fetches_weights:
        checkpointing.release_saved_views(model, count)

    # 8. A leaf's hooks are outside its forward, so the weights are gathered for all of the above.
    if has_leaves:
        for layer in decoder_layers(model):
            parameters.make_leaf(layer)
    return replace(path, checkpointed_layers=count)
