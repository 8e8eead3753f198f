"""A function of the whole row gives the same values and gradients when the ranks divide its heads."""

import itertools
import random

import torch

from tests.support.ranks import Launch


def mixed(tensors, heads, weights):
    """It mixes tokens within each head, as GQA does, and has a parameter for each head."""
    query, key = tensors
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return (query * key.cumsum(0) * weights[heads, None]).cumsum(0)


def compare_on_this_rank():
    from zerotune.distributed import head_exchange
    from zerotune.distributed.startup import join

    ranks, rng = join(), random.Random(0)
    for size, key_heads, group in itertools.product((2, 4), (1, 2, 3, 5), (1, 2, 3, 7)):
        tokens, rank = [rng.randint(1, 5) for _ in range(size)], ranks.index % size
        own = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
        torch.manual_seed(0)
        query, key, upstream = (torch.randn(sum(tokens), key_heads * count, 3) for count in (group, 1, group))
        weights = torch.randn(key_heads * group)
        inputs = [tensor.requires_grad_() for tensor in (query, key, weights)]
        expected = mixed([query, key], slice(None), weights)
        ours = head_exchange.by_heads(lambda *args: mixed(*args, weights), [query[own], key[own]], tokens, rank)  # noqa: B023
        torch.testing.assert_close(ours, expected[own])

        gradients = ranks.gather(torch.autograd.grad(ours, inputs, upstream[own]))[:size]
        totals = [sum(parts) for parts in zip(*gradients, strict=True)]
        torch.testing.assert_close(totals, list(torch.autograd.grad(expected, inputs, upstream)), rtol=1e-4, atol=1e-4)


def test_any_numbers_of_heads_and_tokens_in_groups_of_two_and_four():
    result = Launch(compare_on_this_rank, ranks=4).finish()
    assert result.statuses == [0] * 4, result.output
