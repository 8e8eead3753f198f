"""Choose the attention kernels for Hopper and Blackwell, by trying them on the shapes that the model's layers have."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zerotune.attention import backends
from zerotune.attention.backends import BACKENDS, DENSE_BACKENDS, first_accepting
from zerotune.attention.base import QKV
from zerotune.attention.interface import AttentionUse
from zerotune.attention.tree import tree_attention
from zerotune.kernels.choice import Chooser
from zerotune.packing import dense
from zerotune.packing.schedule import AttentionSchedule
from zerotune.packing.tree import place

_LONGEST_IN_BLOCKS = 8


def _tree(tokens: int, length: int) -> AttentionSchedule:
    """Sequences of this length. One tree has a long prefix, which is not copied, and one a short prefix, which is."""
    branch_length = max(1, length // 8)
    long_prefix = [0] * max(1, length - branch_length)
    short_prefix = [1, 1]
    sequences = []
    for index in range(8):
        branch = [1 + index] * branch_length
        sequences.append(np.array(long_prefix + branch, np.int32))
    # The second tree has about half of the micro-batch's tokens, but at least two sequences.
    for index in range(max(2, tokens // length // 2)):
        branch = [index] * max(1, length - len(short_prefix))
        sequences.append(np.array(short_prefix + branch, np.int32))
    return AttentionSchedule.of(place(sequences, "tree").branches)


class _Trials:
    """Attention and its gradients on one tree, once for each kind of layer."""

    def __init__(
        self, uses: Sequence[AttentionUse], tokens: int, length: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.uses = uses
        self.schedule = _tree(tokens, length).to(device)
        self.device = device
        self.dtype = dtype
        self.shapes = [tokens, length, [[use.variant, use.shapes] for use in uses]]

    @functools.cached_property
    def inputs(self) -> list[tuple[QKV, Tensor]]:
        generator = torch.Generator(self.device).manual_seed(0)
        tokens = sum(branch.tokens for branch in self.schedule.branches)

        def random(heads: int, size: int) -> Tensor:
            values = torch.randn(tokens, heads, size, generator=generator, device=self.device, dtype=self.dtype)
            return values.requires_grad_()

        inputs = []
        for use in self.uses:
            query_shape, key_shape, value_shape = use.shapes
            query = random(*query_shape)
            key = random(*key_shape)
            value = random(*value_shape)
            upstream = random(query.shape[1], value.shape[2]).detach()
            inputs.append((QKV(query, key, value), upstream))
        return inputs

    @torch.enable_grad()
    def run(self, names: Sequence[str], dense_name: str | None = None) -> list[Tensor]:
        results = []
        for use, (operands, upstream) in zip(self.uses, self.inputs, strict=True):
            # The inputs have unit variance. A model's own scale may expect smaller ones, and would magnify rounding.
            variant = use.variant._replace(scale=operands.query.shape[-1] ** -0.5)
            backend = BACKENDS[first_accepting(names, operands, variant)]
            dense_backend = DENSE_BACKENDS[dense_name] if dense_name else None
            output = tree_attention(backend, operands, self.schedule, variant, dense_backend=dense_backend)
            results += [output.detach(), *torch.autograd.grad(output, operands, upstream)]
        return results


def _is_of_use(backend: backends.Backend, uses: Sequence[AttentionUse]) -> bool:
    for use in uses:
        # A back end reads only the operands' heads and sizes, so they need no tokens.
        operands = QKV(*(torch.empty(0, *shape) for shape in use.shapes))
        if backend.accepts(operands, use.variant):
            return True
    return False


def choose_attention(
    checked: tuple[str, ...],
    uses: Sequence[AttentionUse],
    tokens: int,
    longest: int,
    device: torch.device,
    dtype: torch.dtype,
    chooser: Chooser,
) -> tuple[tuple[str, ...], str | None]:
    """The back ends, best first, and the one for long dense spans. `checked` are those that the self-check ran on."""
    length = min(longest, _LONGEST_IN_BLOCKS * dense.BLOCK)
    chosen = checked

    newer = [name for name in backends.newer_flash_backends(device, dtype) if _is_of_use(BACKENDS[name], uses)]
    if newer:
        trials = _Trials(uses, tokens, length, device, dtype)
        # The chooser takes the first trial as the plain kernel. The checked back ends remain behind a newer one, for
        # the layers that it does not accept.
        orders = {checked[0]: checked}
        for name in newer:
            orders[name] = (name, *checked)
        runs = {name: functools.partial(trials.run, order) for name, order in orders.items()}
        chosen = orders[chooser.choose("attention", trials.shapes, runs)]

    for_dense = [name for name in backends.dense_backends(device, dtype) if _is_of_use(DENSE_BACKENDS[name], uses)]
    if not for_dense or length < 2 * dense.BLOCK + 2:
        return chosen, None
    trials = _Trials(uses, tokens, length, device, dtype)
    runs = {chosen[0]: functools.partial(trials.run, chosen)}
    for name in for_dense:
        runs[name] = functools.partial(trials.run, chosen, name)
    winner = chooser.choose("long spans", trials.shapes, runs)
    if winner in for_dense:
        return chosen, winner
    return chosen, None
