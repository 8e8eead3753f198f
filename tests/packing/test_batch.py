"""Whatever the layout, an objective sees each example's own sequences."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zerotune.data.example import Example, TokenSequence
from zerotune.model.outputs import Outputs
from zerotune.packing.batch import collate

tokens = st.integers(1, 99)
completions = st.lists(st.tuples(tokens, st.booleans()), min_size=1, max_size=5)


@st.composite
def examples(draw):
    prompt, sequences = draw(st.lists(tokens, min_size=1, max_size=4)), []
    for index, completion in enumerate(draw(st.lists(completions, min_size=2, max_size=5))):
        ids, mask = zip(*[(token, False) for token in prompt], *completion, strict=True)
        sequences.append(TokenSequence(np.array(ids, np.int32), np.array(mask), side="ab"[index % 2]))
    example = Example(tuple(sequences), len(prompt))
    return example.with_extras(halves=np.concatenate([one.input_ids[one.loss_mask] / 2 for one in sequences]))


@given(st.lists(examples(), min_size=1, max_size=4), st.booleans())
def test_targets_predictors_and_extras_line_up(examples, packed):
    batch = collate(examples, packed)
    outputs = Outputs(examples, batch, {"logps": batch.input_ids.flatten()[batch.predictors].float()})
    assert (2 * outputs.extras["halves"]).tolist() == batch.targets.tolist()
    for side in ("a", "b", None):
        wanted = [[one for one in example.sequences if side in (one.side, None)] for example in examples]
        before_targets = [sum(one.input_ids[:-1][one.loss_mask[1:]].sum() for one in group) for group in wanted]
        assert outputs.sum_per_example(outputs["logps"], side).tolist() == pytest.approx(before_targets)
    assert not packed or batch.input_ids.numel() == sum(example.tokens for example in examples)


def test_sequences_that_do_not_share_their_prompt_are_refused():
    first, second = (Example.of(np.array([token]), np.array([7])) for token in (1, 2))
    with pytest.raises(ValueError, match="differ within"):
        collate([replace(first, sequences=(*first.sequences, *second.sequences))], packed=True)
