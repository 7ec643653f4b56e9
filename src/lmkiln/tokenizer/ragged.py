"""Rows of unequal length, held as one flat array and the offsets at which the rows begin and end."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

Rows = tuple[np.ndarray, np.ndarray]
# Rows of ids, and for each id whether it is marked.
Marked = tuple[np.ndarray, np.ndarray, np.ndarray]


def string_buffers(texts: pa.Array) -> Rows:
    """The UTF-8 bytes, without a copy, and offsets that begin at 0."""
    if not len(texts):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    texts = texts if texts.type == pa.large_string() else texts.cast(pa.large_string())
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, texts.offset * 8)
    return np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def lengths_to_offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def second_pieces(pieces: pa.Array, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where every second piece of each row starts and stops, with all pieces end to end. Empty ones are left out."""
    counts = np.asarray(pieces.value_lengths())
    places = np.arange(len(sizes)) - np.repeat(np.cumsum(counts) - counts, counts)
    chosen, borders = (places % 2 == 1) & (sizes > 0), lengths_to_offsets(sizes)
    return borders[:-1][chosen], borders[1:][chosen]


def replace_rows(rows: Rows, indexes: np.ndarray, new: Rows) -> Rows:
    """`indexes` ascend, and `new` has a row for each."""
    (values, offsets), (new_values, new_offsets) = rows, new
    lengths = np.diff(offsets)
    is_replaced = np.zeros(len(lengths), bool)
    is_replaced[indexes] = True
    kept = values[np.repeat(~is_replaced, lengths)]
    lengths[indexes] = np.diff(new_offsets)
    is_new = np.repeat(is_replaced, lengths)
    merged = np.empty(len(is_new), values.dtype)
    merged[is_new], merged[~is_new] = new_values, kept
    return merged, lengths_to_offsets(lengths)
