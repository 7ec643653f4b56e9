"""A seeded permutation whose memory is bounded, so that it serves a billion examples as it does a thousand."""

from functools import lru_cache

import numpy as np

from lmkiln.corpus.holdout import scramble

# Up to here the whole order is drawn and kept, which is quicker. Above, each place is computed on its own.
MOST_KEPT = 1 << 20
ROUNDS = 6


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


@lru_cache(maxsize=2)
def _whole_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _feistel(numbers: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    mask = (1 << half_bits) - 1
    left, right = numbers >> half_bits, numbers & mask
    for key in keys:
        left, right = right, left ^ (scramble(right ^ key) & mask)
    return left << half_bits | right
