"""Whatever the layout, an objective sees each example's own sequences."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import trees
from zerotune.data.example import Example, TokenSequence
from zerotune.model.outputs import Outputs
from zerotune.packing.batch import collate


@given(trees.examples(), st.sampled_from(["tree", "flat", "padded"]))
def test_targets_predictors_and_extras_line_up(examples, layout):
    examples = [
        example.with_extras(halves=np.concatenate([one.input_ids[one.loss_mask] / 2 for one in example.sequences]))
        for example in examples
    ]
    batch = collate(examples, layout)
    predicting_ids = batch.input_ids.flatten()[batch.predictors][batch.prediction_of_target]
    outputs = Outputs(examples, batch, {"logps": predicting_ids.float()})
    assert (2 * outputs.extras["halves"]).tolist() == batch.predicted_ids[batch.prediction_of_target].tolist()
    assert batch.multiplicity.tolist() == np.bincount(batch.prediction_of_target).tolist()
    for side in ("a", None):
        wanted = [[one for one in example.sequences if side in (one.side, None)] for example in examples]
        before_targets = [sum(one.input_ids[:-1][one.loss_mask[1:]].sum() for one in group) for group in wanted]
        assert outputs.sum_per_example(outputs["logps"], side).tolist() == pytest.approx(before_targets)


@given(trees.examples())
def test_a_tree_has_each_prefix_once_and_predicts_each_target_once(examples):
    sequences = [sequence for example in examples for sequence in example.sequences]
    targets = {tuple(one.input_ids[: end + 1]) for one in sequences for end in np.flatnonzero(one.loss_mask)}
    batch = collate(examples, "tree")
    assert (batch.input_ids.numel(), len(batch.predictors)) == (trees.distinct_tokens(examples), len(targets))
    assert collate(examples, "flat").input_ids.numel() == sum(map(len, sequences))


def test_packing_a_chat_of_many_sequences_takes_memory_in_proportion_to_its_row():
    def peak(turns):
        history, sequences = np.random.RandomState(0).randint(5, 99, 1000 * turns).astype(np.int32), []
        for end in range(1000, len(history) + 1, 1000):
            ids = np.append(history[:end], np.ones(9, np.int32))
            sequences.append(TokenSequence(ids, ids == 1))
        example = Example(tuple(sequences), prompt_length=1000)
        tracemalloc.start()
        collate([example], "tree", with_groups=False)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(200) < 2.5 * peak(100)
