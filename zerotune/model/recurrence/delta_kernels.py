"""The delta rules of gated delta nets and of Kimi's linear attention on a tree, with or without the fla package."""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zerotune.attention.interface import Packing
from zerotune.kernels.choice import Chooser
from zerotune.model.recurrence import scans
from zerotune.model.recurrence.delta_rule import gated_delta_rule
from zerotune.packing.scan import SHORTEST_NODE, Level
from zerotune.packing.schedule import AttentionSchedule
from zerotune.packing.tree import place

Function = Callable[..., Any]
FLA = "fla"
_TRIAL_TOKENS = 1024


def has_fla(device: torch.device) -> bool:
    """Whether transformers' functions run flash-linear-attention on this device."""
    return device.type == "cuda" and importlib.util.find_spec("fla") is not None


def _scanned(
    scan: Callable[[Sequence[Tensor]], Tensor], packing: Packing, args: Sequence[Tensor], kwargs: dict[str, Any]
) -> tuple[Tensor, None]:
    """What transformers' function returns: the [1, tokens, heads, size] output, and no final state."""
    inputs = [tensor[0] for tensor in (*args, kwargs["g"], kwargs["beta"])]
    return packing.schedule.mixed(lambda rows, _: scan(rows), inputs)[None], None


def with_fla(original: Function, *args: Tensor, packing: Packing | None = None, **kwargs: Any) -> object:
    """One call for each level of the tree. fla would compile its kernels again for every batch size, so it is 1."""
    if packing is None:
        return original(*args, **kwargs)

    def run(level: Level, tensors: Sequence[Tensor], state: Tensor | None) -> Any:
        query, key, value, decay, beta = tensors
        changed = {
            "g": decay,
            "beta": beta,
            "initial_state": state,
            "output_final_state": True,
            "cu_seqlens": level.cu_seqlens,
            # With a copy on the host, fla lays out its chunks without waiting for the device.
            "cu_seqlens_cpu": torch.from_numpy(level.starts),
        }
        return original(query, key, value, **kwargs | changed)

    return _scanned(functools.partial(scans.by_level, packing.schedule, run), packing, args, kwargs)


def in_pytorch(original: Function, *args: Tensor, packing: Packing | None = None, **kwargs: Any) -> object:
    """Nodes of similar length run as padded batches."""
    # transformers' function would hand the call to fla, even if that has failed its check.
    plain = inspect.unwrap(original)
    if packing is None:
        return plain(*args, **kwargs)

    def run(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None) -> object:
        changed = {"g": decay, "beta": beta, "initial_state": state, "output_final_state": True}
        return plain(query, key, value, **kwargs | changed)

    has_one_decay_per_head = kwargs["g"].dim() == 3
    fits_our_rule = has_one_decay_per_head and kwargs.get("use_qk_l2norm_in_kernel")
    rule = gated_delta_rule if fits_our_rule else run
    return _scanned(functools.partial(scans.in_batches, packing.schedule, rule), packing, args, kwargs)


def _trial_sequences() -> list[np.ndarray]:
    """Four sequences whose tree has three levels: all share a prefix, and each pair shares a middle part."""
    common_prefix = [0] * (SHORTEST_NODE + 9)
    sequences = []
    for index in range(4):
        middle = [1 + index // 2] * (SHORTEST_NODE + 3)
        tail = [index] * (_TRIAL_TOKENS // 4)
        sequences.append(np.array(common_prefix + middle + tail, np.int32))
    return sequences


def choose(
    original: Function,
    heads: int,
    sizes: tuple[int, int],
    decays_by_channel: bool,
    device: torch.device,
    dtype: torch.dtype,
    chooser: Chooser,
) -> Function:
    """The wrapper for transformers' function `original`. `sizes` are those of a head's key and value.

    The trial's tree has three levels, so the state is handed on twice, and the gradients must pass back through it.
    """
    if not has_fla(device):
        return in_pytorch
    key_size, value_size = sizes
    placement = place(_trial_sequences(), "tree")
    schedule = AttentionSchedule.of(placement.branches).to(device)

    @torch.enable_grad()
    def trial(wrapper: Function) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(1, placement.size, heads, *shape, generator=generator, device=device, dtype=dtype)

        decay_shape = (key_size,) if decays_by_channel else ()
        # With so slow a decay, the initial state matters throughout a node.
        decay = -0.01 * F.softplus(random(*decay_shape)).float()
        query = random(key_size)
        key = random(key_size)
        value = random(value_size)
        beta = random().sigmoid()
        inputs = [query, key, value, decay, beta]
        for tensor in inputs:
            tensor.requires_grad_()
        packing = Packing(schedule, torch.empty(0), ())
        output, _ = wrapper(
            original, query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True, packing=packing
        )
        return [output.detach(), *torch.autograd.grad(output, inputs, random(value_size))]

    wrappers = {"pytorch": in_pytorch, FLA: with_fla}
    trials = {name: functools.partial(trial, wrapper) for name, wrapper in wrappers.items()}
    return wrappers[chooser.choose("recurrent layers", [heads, sizes, decays_by_channel], trials)]
