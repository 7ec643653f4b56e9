"""Which examples make step n: a function of the tokens, the seed and n alone, so no position is ever saved."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmkiln.batching.examples import Example, Examples, cut_to_context
from lmkiln.batching.shuffle import shuffled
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
        count, first = len(self), index * batch_size
        epochs, places = np.divmod(np.arange(first, first + batch_size), count)
        spanned = range(first // count, (first + batch_size - 1) // count + 1)
        chosen = np.concatenate([shuffled(places[epochs == epoch], count, seed, epoch) for epoch in spanned]).tolist()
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
