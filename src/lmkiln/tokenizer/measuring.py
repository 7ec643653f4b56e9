"""How well a tokenizer suits some text."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from lmkiln.tokenizer.columns import string_buffers
from lmkiln.tokenizer.encoder import Encoder


@dataclass(frozen=True)
class Fit:
    bytes_per_token: float
    unknown_rate: float


def measure_fit(encoder: Encoder, batches: Iterable[pa.Array]) -> Fit:
    size = tokens = unknown = 0
    for texts in batches:
        ids, _ = encoder.encode(texts)
        size += len(string_buffers(texts)[0])
        tokens += len(ids)
        unknown += int(np.count_nonzero(ids == encoder.unknown_id)) if encoder.unknown_id is not None else 0
    return Fit(size / max(tokens, 1), unknown / max(tokens, 1))


def count_round_trip_losses(encoder: Encoder, batches: Iterable[pa.Array]) -> int:
    """The texts that do not decode back exactly."""
    losses = 0
    for texts in batches:
        ids, offsets = encoder.encode(texts)
        decoded = (encoder.decode(ids[start:stop]) for start, stop in pairwise(offsets))
        losses += sum(text != back for text, back in zip(texts.to_pylist(), decoded, strict=True))
    return losses
