"""Sets tokenizers side by side on one text."""

import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from lmkiln.sources.repos import resolve_repo
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.columns import string_buffers
from lmkiln.tokenizer.converting import convert
from lmkiln.tokenizer.encoder import Encoder, load_encoder
from lmkiln.tokenizer.measuring import count_round_trip_losses, measure_fit

MOST_BYTES = 64 * 10**6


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
