"""How well a tokenizer suits some text, alone or beside others."""

import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmkiln.sources.repos import resolve_repo
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.converting import convert
from lmkiln.tokenizer.encoder import Encoder, load_encoder
from lmkiln.tokenizer.ragged import string_buffers

MOST_BYTES = 64 * 10**6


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


def compare_tokenizers(sources: list[str], pattern: str | None, batches: Iterable[pa.Array]) -> Counts:
    """On the first MOST_BYTES or so of the text."""
    encoders = {source: _converted(source, pattern) for source in sources}
    sample, size = [], 0
    for texts in batches:
        if size >= MOST_BYTES:
            break
        sample.append(texts)
        size += len(string_buffers(texts)[0])
    rows = [
        {
            "tokenizer": source,
            "vocab_size": encoder.vocab_size,
            **asdict(measure_fit(encoder, sample)),
            "round_trip_losses": count_round_trip_losses(encoder, sample),
        }
        for source, encoder in encoders.items()
    ]
    return {"documents": sum(map(len, sample)), "bytes": size, "tokenizers": rows}


def _converted(source: str, pattern: str | None) -> Encoder:
    with tempfile.TemporaryDirectory() as folder:
        convert(resolve_repo(source), Path(folder), pattern)
        return load_encoder(Path(folder))
