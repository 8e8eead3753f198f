import itertools
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import trees
from zerotune.data.example import Example
from zerotune.data.images.record import ImageSpan, StoredImage
from zerotune.packing.balance import balance
from zerotune.packing.common_prefix import common_prefix_length, shares_of
from zerotune.packing.split import Division, split_step
from zerotune.packing.work import ExampleWork, work_of


class Counter:
    def layer_flops(self, start, end):
        return 10_000 * (end - start) + end**2 - start**2

    def head_flops(self, predictions):
        return 2_000 * predictions

    def image_flops(self, image):
        return 100_000 * image.placeholders


def unrelated(tokens):
    return [ExampleWork(count, count + count**2 // 50, order=index) for index, count in enumerate(tokens)]


def assert_every_example_runs_once_within_the_limits(plan, count, ranks, budget, cap):
    bins = [bin for round in plan for bin in round]
    assert all(len(round) == ranks and any(bin.members for bin in round) for round in plan)
    assert sorted(index for bin in bins for index in bin.members) == list(range(count))
    assert all(len(bin.members) == 1 or bin.tokens <= budget for bin in bins)
    assert all(len(bin.members) <= (cap or 99) for bin in bins)


limits = (st.integers(1, 5), st.integers(1, 150), st.none() | st.integers(1, 4))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), *limits)
def test_unrelated_examples(tokens, ranks, budget, cap):
    plan = balance(unrelated(tokens), ranks, budget, cap)
    assert_every_example_runs_once_within_the_limits(plan, len(tokens), ranks, budget, cap)
    assert all(bin.tokens == sum(tokens[index] for index in bin.members) for round in plan for bin in round)
    assert len(plan) == 1 or cap or sum(tokens) > budget


@settings(max_examples=150)
@given(trees.examples(most=30), *limits)
def test_the_budget_counts_computed_tokens(examples, ranks, budget, cap):
    plan = balance(work_of(examples, "tree", Counter()), ranks, budget, cap)
    assert_every_example_runs_once_within_the_limits(plan, len(examples), ranks, budget, cap)
    for bin in (bin for round in plan for bin in round):
        assert bin.tokens == trees.distinct_tokens([examples[index] for index in bin.members])
    assert len(plan) == 1 or cap or trees.distinct_tokens(examples) > budget


@given(
    st.lists(st.integers(2, 300), min_size=1, max_size=20), st.integers(0, 400), st.integers(1, 5), st.integers(1, 2000)
)
def test_the_pieces_cover_the_common_prefix_and_never_slow_a_round_down(lengths, prefix, ranks, budget):
    examples = [Example.of(np.zeros(prefix + 1), np.full(length, index + 1)) for index, length in enumerate(lengths)]
    common_prefix, one_token = common_prefix_length(examples), Counter().layer_flops(800, 801)
    for bins in balance(work_of(examples, "tree", Counter()), ranks, budget):
        shares = shares_of(bins, examples, common_prefix, Counter())
        assert max(share.tokens for share in shares) <= max(bin.tokens for bin in bins)
        assert max(share.flops for share in shares) <= max(bin.flops for bin in bins)
        if pieces := [share.shard for share in shares if share.shard]:
            assert len(pieces) == ranks > 1 and (pieces[0].start, pieces[-1].end) == (0, common_prefix)
            assert all(left.start <= left.end == right.start for left, right in itertools.pairwise(pieces))
            heads = (Counter().head_flops(sum(lengths[index] for index in share.members)) for share in shares)
            loads = [share.flops - head for share, head in zip(shares, heads, strict=True)]
            helping = [load for load, piece in zip(loads, pieces, strict=True) if piece.end - piece.start > 1]
            assert max(helping) <= min(loads) + 2 * one_token


def test_ranks_are_evened_out_where_longest_first_is_not_enough():
    work = [ExampleWork(count, count, order=index) for index, count in enumerate([30, 20, 30, 20, 20])]
    assert [bin.tokens for bin in balance(work, 2, 100)[0]] == [60, 60]


def with_system_prompts(systems, prefix=1000, own=50):
    """One example for each entry, which names its system prompt. None stands for one that no other example has."""
    random = np.random.RandomState(0)
    prompts = (random.randint(99, 9999, prefix) if system is None else np.full(prefix, system) for system in systems)
    return [Example.of(prompt, random.randint(99, 9999, own)) for prompt in prompts]


def test_examples_with_a_common_prefix_go_to_the_same_micro_batch():
    systems = np.random.RandomState(0).permutation([1, 2, 3, 4] * 8)
    plan = balance(work_of(with_system_prompts(systems), "tree", Counter()), 2, 1500)
    assert sorted(systems[bin.members].tolist() for round in plan for bin in round) == [[n] * 8 for n in (1, 2, 3, 4)]


def test_ranks_are_balanced_by_the_work_that_is_left_after_sharing():
    (round,) = balance(work_of(with_system_prompts([None, *[1] * 22, None]), "tree", Counter()), 2, 9999)
    assert sorted((len(bin.members), bin.tokens) for bin in round) == [(2, 2100), (22, 2100)]


@pytest.mark.parametrize(("ranks", "prefix"), [(1, 1), (8, 1), (8, 500)])
def test_packing_is_near_linear(ranks, prefix):
    """It counts the function calls, which is exact where a clock is not."""

    def calls(count):
        random, events = np.random.RandomState(0), []
        examples = [
            Example.of(np.zeros(prefix), random.randint(9999, size=size)) for size in random.randint(700, 1000, count)
        ]
        sys.setprofile(lambda *_: events.append(None))
        try:
            balance(work_of(examples, "tree", Counter()), ranks, 2048)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(2048) <= 12 * calls(256)


def with_image(number, opening, answer, placeholders=100):
    image = StoredImage(f"{number:x}" * 32, "", "", "", "", 0, 0, placeholders)
    prompt = np.concatenate([opening, np.full(placeholders, 9), [1]])
    span = ImageSpan(len(opening), len(opening) + placeholders, image)
    return Example.of(prompt, np.full(10, answer), images=(span,))


class Blind(Counter):
    def image_flops(self, image):
        return 0


def flops_by_rank(examples, layout, counter, ranks, divides_prefix=False):
    [shares] = split_step(examples, layout, counter, ranks, 9999, None, Division(divides_prefix))
    return shares, np.array([share.flops for share in shares])


@pytest.mark.parametrize("layout", ["tree", "flat", "padded"])
def test_an_image_counts_once_in_a_micro_batch_whatever_comes_before_it(layout):
    examples = [with_image(1, [1], 2), with_image(1, [1], 3), with_image(1, [2], 2), with_image(2, [1], 2)]
    _, seeing = flops_by_rank(examples, layout, Counter(), 1)
    _, blind = flops_by_rank(examples, layout, Blind(), 1)
    assert seeing - blind == 2 * 100 * 100_000


def test_ranks_get_equally_many_images():
    examples = [with_image(index + 1, [index], 2) for index in range(4)]
    examples += [Example.of(np.full(102, 10 + index), np.full(10, 2)) for index in range(4)]
    shares, flops = flops_by_rank(examples, "tree", Counter(), 2)
    assert [sum(index < 4 for index in share.members) for share in shares] == [2, 2] and flops[0] == flops[1]


def test_a_common_prefix_is_cut_by_the_layers_work_and_each_piece_pays_for_its_images():
    examples = [with_image(1, np.zeros(2000), answer) for answer in (2, 3)]
    shares, seeing = flops_by_rank(examples, "tree", Counter(), 2, divides_prefix=True)
    blind_shares, blind = flops_by_rank(examples, "tree", Blind(), 2, divides_prefix=True)
    assert shares[0].shard and [share.shard for share in shares] == [share.shard for share in blind_shares]
    assert list(seeing - blind) == [0, 100 * 100_000]
