import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zerotune.data.needs import Sampling
from zerotune.data.order import DataOrder
from zerotune.options.sections import General


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 2**40), st.integers(0, 20))
def test_each_epoch_visits_each_example_once_and_resuming_is_skipping(count, batch_size, seed, done):
    order = DataOrder(np.arange(count), General(batch_size=batch_size, seed=seed))
    steps = [step.keys.tolist() for step in order.steps()]
    for start in range(0, len(steps), order.steps_per_epoch):
        assert sorted(sum(steps[start : start + order.steps_per_epoch], [])) == list(range(count))
    assert [step.keys.tolist() for step in order.steps(done)] == steps[done:]
    assert set(order.visited(done).tolist()) == set(sum(steps[done:], []))


@pytest.mark.parametrize("follow_trainer", [False, True])
def test_drop_last_gives_whole_steps_and_all_that_they_visit(follow_trainer):
    options = General(batch_size=4, drop_last=True, follow_trainer=follow_trainer, num_train_epochs=6)
    order = DataOrder(np.arange(7), options)
    steps = list(order.steps())
    assert [(len(step.keys), step.samples_seen) for step in steps] == [(4, 4 * number) for number in range(1, 7)]
    assert set(order.visited()) == {key for step in steps for key in step.keys}


@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3))
def test_steps_take_the_batches_that_were_sampled_together_in_turn(count, batch_size, together, iterations):
    options = General(batch_size=batch_size, num_train_epochs=2)
    sampling = Sampling(2, 1, steps_per_generation=together, iterations=iterations)
    order = DataOrder(np.arange(count), options, sampling=sampling)
    steps, sampled = list(order.steps()), []
    for step in steps:
        cycle = order.cycle(step.number)
        assert 0 <= step.number - cycle.first < cycle.steps == iterations * len(cycle.batches)
        assert step.keys.tolist() == cycle.batches[(step.number - cycle.first) % len(cycle.batches)].tolist()
        sampled += [keys.tolist() for keys in cycle.batches] * (step.number == cycle.first)
    assert sampled == [step.keys.tolist() for step in DataOrder(np.arange(count), options).steps()]
    assert (len(steps), steps[-1].epoch, steps[-1].samples_seen) == (iterations * len(sampled), 2, 2 * count)
