"""Which side a text is on: a function of its content and a seed, so nothing changes side as the data grows."""

from typing import Literal

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from lmkiln.corpus.arrays import as_numpy

Side = Literal["train", "holdout"]
SIDES: tuple[Side, Side] = ("train", "holdout")
# Names the hashes and the passage cuts together. It ships with a model, which can so tell what it never saw.
RULE_VERSION = 1
NO_HOLDOUT = (
    "No text fell into the holdout, so a model could not be scored. "
    "Add data, raise data.holdout.fraction, or name a data.holdout.source."
)


def content_hashes(strings: pa.Array) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, as_numpy(strings.view(pa.large_binary()))), np.uint64, len(strings))


def scramble(hashes: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: one to one, and each bit of the result depends on all bits of the input."""
    hashes = (hashes ^ (hashes >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> 27)) * np.uint64(0x94D049BB133111EB)
    return hashes ^ (hashes >> 31)


def draws(hashes: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """A number in [0, 1) for each hash. Those for different seeds or purposes are independent."""
    salt = np.uint64(xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    return (scramble(hashes ^ salt) >> 11) / 2.0**53


def holdout_draws(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Whatever draws less than the holdout's fraction is held out."""
    return draws(hashes, seed, "holdout")
