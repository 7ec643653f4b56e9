from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.data.batching import TrainingSet

END = 0


class Stream:
    prompted, opening_id, feedback = False, END, "none"

    def __init__(self, length):
        self.stream_length = length

    def stream(self, start, stop):
        return np.arange(1, self.stream_length + 1)[start:stop]


class Prompted:
    """Example n is a prompt of n + 1, n words and the end token."""

    prompted, feedback = True, "none"

    def count_longer(self, length):
        return sum(number + 2 > length for number in range(10))

    def __len__(self):
        return 10

    def example(self, number):
        return np.array([number + 1, *[99] * number, END]), np.arange(number + 2) > 0


@given(length=st.integers(1, 200), context=st.integers(1, 40), seed=st.integers(0, 9))
def test_an_epoch_of_plain_text_predicts_every_token_once_from_the_one_before(length, context, seed):
    data = TrainingSet(Stream(length), context)
    examples = data.step(0, len(data), seed)
    learned = examples.targets >= 0
    assert sorted(examples.targets[learned]) == list(range(1, length + 1))
    assert (examples.inputs[learned] == examples.targets[learned] - 1).all()


def test_steps_run_across_epochs_and_each_epoch_has_its_own_order():
    data = TrainingSet(Prompted(), 64)
    drawn = [first for index in range(5) for first in data.step(index, 4, seed=1).inputs[:, 0].tolist()]
    assert Counter(drawn[:10]) == Counter(drawn[10:]) == Counter(range(1, 11))
    assert drawn[:10] != drawn[10:]
    assert drawn[:4] != data.step(0, 4, seed=2).inputs[:, 0].tolist()


def test_an_example_that_is_cut_is_not_taught_to_end_there():
    data = TrainingSet(Prompted(), 6)
    examples = data.step(0, 10, seed=0)
    ends = {
        int(inputs[0]) - 1 for inputs, targets in zip(examples.inputs, examples.targets, strict=True) if END in targets
    }
    assert ends == set(range(6))
    assert data.too_long == 4
