"""Which examples make step n: a function of the tokens, the seed and n alone, so no position is ever stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from lmkiln.data.split_rule import scramble
from lmkiln.data.tokens import Tokens

Example = tuple[np.ndarray, np.ndarray]

# Up to here the whole order is drawn and kept, which is quicker. Above, each place is computed on its own.
MOST_KEPT = 1 << 20
ROUNDS = 6


def cut_to_context(example: Example, context_length: int) -> Example:
    """One that is cut loses its end token too, so the model is never taught to end there."""
    ids, loss_mask = example
    return ids[: context_length + 1], loss_mask[: context_length + 1]


@dataclass(frozen=True)
class Examples:
    """Each row's `inputs[t]` predicts `targets[t]`. -1 stands where there is no input, or nothing to learn."""

    inputs: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        """From pairs of token ids and loss mask."""
        lengths = np.array([len(ids) for ids, _ in examples], dtype=np.int64)
        present = np.arange(lengths.max(initial=2)) < lengths[:, None]
        ids, learned = np.full(present.shape, -1, np.int32), np.zeros(present.shape, bool)
        if examples:
            ids[present] = np.concatenate([example[0] for example in examples])
            learned[present] = np.concatenate([example[1] for example in examples])
        # What follows the last token with loss is an input to nothing.
        needed = np.logical_or.accumulate(learned[:, :0:-1], axis=1)[:, ::-1]
        return cls(np.where(needed, ids[:, :-1], -1), np.where(learned[:, 1:], ids[:, 1:], -1))

    @classmethod
    def joined(cls, groups: Sequence[Self]) -> Self:
        groups = [each for each in groups if len(each)]
        width = max(each.inputs.shape[1] for each in groups)

        def stacked(arrays: list[np.ndarray]) -> np.ndarray:
            return np.vstack(
                [np.pad(each, [(0, 0), (0, width - each.shape[1])], constant_values=-1) for each in arrays]
            )

        return cls(stacked([each.inputs for each in groups]), stacked([each.targets for each in groups]))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        width = self.lengths[rows].max(initial=1)
        return type(self)(self.inputs[rows, :width], self.targets[rows, :width])

    @cached_property
    def lengths(self) -> np.ndarray:
        return (self.inputs >= 0).sum(axis=1)

    @property
    def supervised(self) -> int:
        return int(np.count_nonzero(self.targets >= 0))


def members_of(rows: np.ndarray, together: int) -> np.ndarray:
    """The numbers of the examples in these rows, if each row has `together` of them."""
    return (rows[:, None] * together + np.arange(together)).ravel()


def shuffled(places: np.ndarray, count: int, seed: int, epoch: int) -> np.ndarray:
    """Which of `count` numbers stand at these places in an epoch."""
    if count <= MOST_KEPT:
        return _whole_order(count, seed, epoch)[places]
    keys = np.random.SeedSequence([seed, epoch]).generate_state(ROUNDS, np.uint64)
    half_bits = -(-(count - 1).bit_length() // 2)
    numbers, outside = places.astype(np.uint64), np.arange(len(places))
    # The network permutes a power of four. Following it until it comes back under `count` permutes just those.
    while len(outside):
        numbers[outside] = _feistel(numbers[outside], keys, half_bits)
        outside = outside[numbers[outside] >= count]
    return numbers.astype(np.int64)


# Each part of a mix has its own.
@lru_cache(maxsize=16)
def _whole_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _feistel(numbers: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    mask = (1 << half_bits) - 1
    left, right = numbers >> half_bits, numbers & mask
    for key in keys:
        left, right = right, left ^ (scramble(right ^ key) & mask)
    return left << half_bits | right


@dataclass(frozen=True)
class TrainingSet:
    """Prompted examples as they are; plain text as one stream, cut into rows that overlap by a token."""

    tokens: Tokens
    context_length: int

    def __len__(self) -> int:
        """In rows, of which a pair is one."""
        tokens = self.tokens
        return len(tokens) // self.together if tokens.prompted else -(-tokens.stream_length // self.context_length)

    @property
    def together(self) -> int:
        """The examples in a row."""
        return 2 if self.tokens.feedback == "pairs" else 1

    def step(self, index: int, batch_size: int, seed: int) -> Examples:
        return self.examples(self.numbers(index, batch_size, seed))

    def numbers(self, index: int, batch_size: int, seed: int) -> np.ndarray:
        """Of a step's examples. It may span two epochs, so every step is full and every epoch has each example once."""
        return members_of(self.rows_at(index * batch_size, (index + 1) * batch_size, seed), self.together)

    def rows_at(self, first: int, stop: int, seed: int) -> np.ndarray:
        """The rows at these places of the endless run of epochs."""
        count = len(self)
        epochs, places = np.divmod(np.arange(first, stop), count)
        spanned = range(first // count, max(first, stop - 1) // count + 1)
        return np.concatenate([shuffled(places[epochs == epoch], count, seed, epoch) for epoch in spanned])

    def examples(self, numbers: np.ndarray) -> Examples:
        chosen = numbers.tolist()
        return Examples.of(list(map(self._example, chosen))) if self.tokens.prompted else self._rows(chosen)

    @cached_property
    def too_long(self) -> int:
        return self.tokens.count_longer(self.context_length + 1) if self.tokens.prompted else 0

    @cached_property
    def unanswered(self) -> int:
        """Those of `too_long` whose prompt alone fills the context, so that they teach nothing."""
        return self.tokens.count_unlearned(self.context_length + 1) if self.too_long else 0

    @property
    def longest(self) -> int:
        """The most inputs in one example."""
        return min(self.tokens.longest - 1, self.context_length) if self.tokens.prompted else self.context_length

    def _example(self, number: int) -> Example:
        return cut_to_context(self.tokens.example(number), self.context_length)

    def _rows(self, numbers: list[int]) -> Examples:
        """Each begins with the token before it. Only the stream's last row can be short."""
        rows = np.full((len(numbers), self.context_length + 1), -1, np.int32)
        rows[:, 0] = self.tokens.opening_id
        for row, number in zip(rows, numbers, strict=True):
            start = number * self.context_length
            ids = self.tokens.stream(max(start - 1, 0), start + self.context_length)
            row[start == 0 :][: len(ids)] = ids
        return Examples(np.where(rows[:, 1:] < 0, -1, rows[:, :-1]), rows[:, 1:])
