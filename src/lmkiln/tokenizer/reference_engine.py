"""Encodes with the tokenizers library, which defines the right ids for every tokenizer.json."""

from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.tokenizer.columns import Marked, Rows, lengths_to_offsets, second_pieces, string_buffers
from lmkiln.tokenizer.definition import Definition, Json
from lmkiln.tokenizer.special_tokens import add_tokens

# The library's results take some 40 times the memory of their text.
BYTES_PER_CALL = 2**21


class ReferenceEngine:
    def __init__(self, definition: Definition, stand_ins: list[Json]) -> None:
        # A post-processor adds nothing here, but may trim spaces off the offsets.
        extended = Definition(definition.spec | {"post_processor": None, "model": dict(definition.spec["model"])})
        first = definition.vocab_size
        add_tokens(extended, [token | {"id": index, "special": False} for index, token in enumerate(stand_ins, first)])
        self._tokenizer = extended.build()
        self._real_ids = np.array([*range(first), *(token["id"] for token in stand_ins)], np.uint32)

    def encode(self, texts: pa.Array) -> Rows:
        ids = [np.empty(0, np.uint32)]
        lengths: list[int] = []
        for batch in _batches(texts):
            encodings = self._tokenizer.encode_batch_fast(batch)
            ids.append(np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32))
            lengths += map(len, encodings)
        return np.concatenate(ids), lengths_to_offsets(lengths)

    def encode_marking(self, rows: pa.Array, heads: pa.Array, texts: pa.Array) -> Marked:
        """Each row begins with its head and its text. Also marks the tokens that hold any of the text."""
        ids, offsets, starts, stops = self._locate(rows)
        first, size = (np.repeat(_characters(part), np.diff(offsets)) for part in (heads, texts))
        return ids, offsets, np.maximum(starts, first) < np.minimum(stops, first + size)

    def encode_pieces(self, rows: pa.Array, pieces: pa.Array) -> Marked:
        """Each row is its pieces joined. Also marks the tokens that hold any of every second piece."""
        ids, offsets, starts, stops = self._locate(rows)
        passed = np.repeat(lengths_to_offsets(_characters(rows))[:-1], np.diff(offsets))
        span_starts, span_stops = second_pieces(pieces, _characters(pieces.flatten()))
        begun, ended = (
            np.searchsorted(span_starts, passed + stops),
            np.searchsorted(span_stops, passed + starts, "right"),
        )
        return ids, offsets, begun > ended

    def _locate(self, rows: pa.Array) -> tuple[np.ndarray, ...]:
        """Also the characters of its row at which each token starts and stops."""
        ids, spans = [np.empty(0, np.uint32)], [np.empty(0, np.int64)]
        lengths: list[int] = []
        for batch in _batches(rows):
            encodings = self._tokenizer.encode_batch(batch)
            ids.append(np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32))
            offsets = chain.from_iterable(encoding.offsets for encoding in encodings)
            spans.append(np.fromiter(chain.from_iterable(offsets), np.int64))
            lengths += map(len, encodings)
        starts, stops = np.concatenate(spans).reshape(-1, 2).T
        return self._real_ids[np.concatenate(ids)], lengths_to_offsets(lengths), starts, stops


def _characters(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.utf8_length(texts))


def _batches(texts: pa.Array) -> Iterator[list[str]]:
    _, offsets = string_buffers(texts)
    starts = np.flatnonzero(np.diff(offsets[:-1] // BYTES_PER_CALL, prepend=-1))
    for start, stop in pairwise([*starts, len(texts)]):
        yield texts[start:stop].to_pylist()
