"""Groups of ranks divide long rows: every token, prediction and example falls to exactly one rank."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.packing.test_balance import Counter
from tests.support import trees
from zerotune.packing.batch import collate
from zerotune.packing.shard import FEWEST_TOKENS, RowShard
from zerotune.packing.split import Division, split_step

layouts = st.sampled_from(["tree", "flat"])


@given(trees.examples(most=12), layouts, st.integers(2, 4), st.integers(1, 3), st.integers(2, 30), st.booleans())
def test_each_example_runs_once_and_only_long_ones_bring_groups_about(examples, layout, size, groups, budget, always):
    rounds = split_step(examples, layout, Counter(), size * groups, budget, None, Division(False, size, always))
    owned = [share.members for shares in rounds for share in shares if not (share.shard and share.shard.rank)]
    assert sorted(itertools.chain(*owned)) == list(range(len(examples)))

    def tokens(members):
        return collate([examples[index] for index in members], layout).input_ids.numel()

    for shares in rounds:
        assert len(shares) == size * groups
        has_long = any(tokens([index]) > budget for share in shares for index in share.members)
        assert always or has_long or not any(share.shard for share in shares)
        for rank, share in enumerate(shares):
            if share.shard:
                assert share.members == shares[rank - rank % size].members and share.shard.rank == rank % size
                assert share.shard.divided == tokens(share.members) and share.tokens >= FEWEST_TOKENS
                assert share.tokens <= budget or len(share.members) == 1
            else:
                assert share.tokens <= max(budget, FEWEST_TOKENS * size)


@given(trees.examples(), layouts, st.integers(2, 5))
def test_the_ranks_pieces_make_up_the_row(examples, layout, ranks):
    whole = collate(examples, layout)
    tokens = whole.input_ids.numel()
    shards = [RowShard.of_whole_row(tokens, min(ranks, tokens), rank) for rank in range(min(ranks, tokens))]
    pieces = [collate(examples, layout, shard=shard) for shard in shards]
    for name in ("input_ids", "position_ids"):
        assert torch.equal(torch.cat([getattr(piece, name) for piece in pieces], 1), getattr(whole, name))
    positions = [position for piece in pieces for path, depth in piece.branches for position in range(depth, len(path))]
    assert positions == whole.position_ids[0].tolist()

    def per_target(of_piece):
        joined = torch.cat([of_piece(piece)[: len(piece.own_predictions)] for piece in pieces])
        return joined[pieces[0].prediction_of_target]

    predictors = per_target(lambda piece: piece.predictors + piece.shard.start)
    assert torch.equal(predictors, whole.predictors[whole.prediction_of_target])
    assert torch.equal(per_target(lambda piece: piece.predicted_ids), whole.predicted_ids[whole.prediction_of_target])
    assert all(len(piece.predictors) and piece.predictors.max() < piece.input_ids.numel() for piece in pieces)
    assert sum(piece.multiplicity.sum() for piece in pieces) == len(whole.prediction_of_target)
