"""The one function that changes a loaded model's layers, with the reason for each change's place in the order.

A change either replaces a module's forward, which raises if an earlier one has changed it, or wraps the forward that
the module has by then. Weights are quantized and adapters are added while the model loads, in `model/loading/load.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from zerotune import console
from zerotune.attention.choice import choose_attention
from zerotune.distributed import heartbeat, parameters, patches
from zerotune.kernels.choice import Chooser
from zerotune.model import division_check, selfcheck
from zerotune.model.layers import undisturbed
from zerotune.model.loading.load import DTYPES
from zerotune.model.path import ForwardPath
from zerotune.model.recurrence import recurrent, unshared
from zerotune.model.structure.skeleton import body, decoder_layers, recurrent_modules
from zerotune.model.transforms import checkpointing, experts, fusion, linear, offloading, tiling, trials
from zerotune.options.resolved import Execution
from zerotune.packing.batch import collate
from zerotune.packing.split import Division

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
    rank: int = 0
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


def _noting_progress(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    """A long row's backward pass may take an hour in one call. Each recomputed layer shows that it moves."""
    heartbeat.note_progress()
    return forward(*args, **kwargs)


def _division(
    model: PreTrainedModel, path: ForwardPath, execution: Execution, placement: Placement, chooser: Chooser
) -> Division:
    """What the ranks may divide among them. Raises a UserError if they must divide rows, and cannot."""
    needs_whole_sequences = path.runs_examples_alone or path.has_unshared_modules
    division = Division(common_prefix=execution.divides_common_prefix and not needs_whole_sequences)
    ranks = execution.ranks_per_row
    obstacle = None
    if ranks > 1 and chooser.runs_trials:
        obstacle = division_check.obstacle(model, path, ranks, placement.rank, placement.device, placement.any_rank)
    if obstacle is None:
        return division._replace(ranks_per_row=ranks, every_row=execution.divides_every_row)
    if execution.must_divide:
        raise division_check.refusal(type(model).__name__, obstacle, is_asked=execution.divides_every_row)
    console.notice(f"{type(model).__name__} runs without sequence parallelism, because {obstacle}")
    return division


def _checked_tiling(model: PreTrainedModel, path: ForwardPath, placement: Placement, chooser: Chooser) -> tiling.Tiling:
    """The modules that give the same result in tiles. They run whole until the tiles' size is set."""
    tiled = tiling.Tiling()
    tiled.install(model)

    def run_probe() -> None:
        examples = selfcheck.probe(model.config.get_text_config().vocab_size)
        batch = collate(examples, path.layout).to(placement.device)
        runnable = body(model) if path.chunked_head else model
        with undisturbed(model, placement.device):
            runnable(**path.inputs(model, batch))

    if chooser.runs_trials:
        tiled.check(run_probe)
    return tiled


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
    path = replace(path, division=_division(model, path, execution, placement, chooser))

    # 4. Attention kernels are chosen for what the self-check has seen the layers ask for.
    if path.backends:
        backends, dense_backend = choose_attention(
            path.backends, path.attention_uses, tokens, placement.longest, device, dtype, chooser
        )
        path = replace(path, backends=backends, dense_backend=dense_backend)

    # 5. Tiles and fused kernels read weights outside their own modules' calls, which ZeRO-3 allows within a leaf.
    # Expert parallelism shards a layer's experts apart from the rest of it, so such a layer cannot be a leaf.
    has_leaves = placement.is_sharded and path.leaf_layers and not placement.has_expert_parallel
    spans_modules = has_leaves or not placement.is_sharded
    # The tiles are inside the fused kernels, which may defer an MLP's result.
    tiled = tiling.Tiling()
    if execution.mlp_tile_tokens and spans_modules:
        tiled = _checked_tiling(model, path, placement, chooser)
    if execution.mlp_tile_tokens and not tiled.has_mlps(model):
        console.notice(f"{type(model).__name__} has no MLP that can run in tiles, so a long row needs more memory")

    # 6. The fused kernels are checked and timed against all of the above.
    unused = {kernel for kernel in (fusion.LINEAR, fusion.ELEMENTWISE) if chooser.allows(kernel)}
    if path.leaf_layers and unused:
        fuser = trials.Fuser(model, path, device, tokens, placement.longest, chooser, placement.any_rank)
        unused -= fuser.fuse(spans_modules=spans_modules, precision=dtype)

    # 7. The tiles and fp8 are turned on after all checks. fp8's rounding would hide a mistake from them.
    tiled.tokens = execution.mlp_tile_tokens
    if execution.fp8:
        linear.use_fp8(model, tokens, device, dtype, chooser)

    # 8. Gradient checkpointing wraps all that a layer computes, so that its recomputation runs the same kernels.
    # The plan has counted on the fused kernels, which save fewer activations, so without one it is asked again.
    count = execution.checkpointed_layers
    if unused and placement.layers_to_checkpoint:
        count = placement.layers_to_checkpoint(execution.kernels - unused)
    for layer in decoder_layers(model):
        patches.wrap_forward(layer, _noting_progress)
    checkpointing.checkpoint_first(model, count)
    if count:
        checkpointing.checkpoint_tower(model)
    if execution.offloaded_above is not None and count:
        offloading.offload_first(model, count, execution.offloaded_above, device)
    if placement.is_sharded and placement.fetches_weights:
        checkpointing.release_saved_views(model, count)

    # 9. A leaf's hooks are outside its forward, so the weights are gathered for all of the above.
    if has_leaves:
        for layer in decoder_layers(model):
            parameters.make_leaf(layer)
    return replace(path, checkpointed_layers=count)
