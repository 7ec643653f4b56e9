"""Which examples make step n: a function of the tokens, the seed and n alone, so no position is ever saved."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lmkiln.batching.examples import Example, Examples, cut_to_context
from lmkiln.corpus.tokens import Tokens


@dataclass(frozen=True)
class TrainingSet:
    """Prompted examples as they are; plain text as one stream, cut into rows that overlap by a token."""

    tokens: Tokens
    context_length: int

    def __len__(self) -> int:
        return len(self.tokens) if self.tokens.prompted else -(-self.tokens.stream_length // self.context_length)

    def step(self, index: int, batch_size: int, seed: int) -> Examples:
        """A step may span two epochs, so every step is full and every epoch has each example once."""
        epochs, places = np.divmod(np.arange(index * batch_size, (index + 1) * batch_size), len(self))
        chosen = [_shuffled(len(self), seed, int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
        read = self._example if self.tokens.prompted else self._row
        return Examples.of([read(number) for number in np.concatenate(chosen).tolist()])

    @property
    def too_long(self) -> int:
        return int((self.tokens.lengths > self.context_length + 1).sum()) if self.tokens.prompted else 0

    @property
    def longest(self) -> int:
        """The most inputs in one example."""
        return (
            min(int(self.tokens.lengths.max()) - 1, self.context_length)
            if self.tokens.prompted
            else self.context_length
        )

    def _example(self, number: int) -> Example:
        return cut_to_context(self.tokens.example(number), self.context_length)

    def _row(self, number: int) -> Example:
        start = number * self.context_length
        ids = self.tokens.stream(max(start - 1, 0), min(start + self.context_length, self.tokens.stream_length))
        if number == 0:
            ids = np.insert(ids, 0, self.tokens.opening_id)
        return ids, np.ones(len(ids), bool)


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
