from hypothesis import given
from hypothesis import strategies as st

from zerotune.packing.balance import pack


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=40),
    st.integers(1, 5),
    st.integers(1, 150),
    st.none() | st.integers(1, 4),
)
def test_every_example_runs_once_within_the_limits(tokens, ranks, budget, cap):
    plan = pack(tokens, [count + count**2 / 50 for count in tokens], ranks, budget, cap)
    bins = [members for round in plan for members in round]
    assert all(len(round) == ranks and any(round) for round in plan)
    assert sorted(index for members in bins for index in members) == list(range(len(tokens)))
    assert all(len(members) == 1 or sum(tokens[index] for index in members) <= budget for members in bins)
    assert all(len(members) <= (cap or 99) for members in bins)
    assert len(plan) == 1 or cap or sum(tokens) > budget


def test_ranks_are_evened_out_where_longest_first_is_not_enough():
    tokens = [30, 30, 20, 20, 20]
    assert [sum(tokens[index] for index in members) for members in pack(tokens, tokens, 2, 100)[0]] == [60, 60]
