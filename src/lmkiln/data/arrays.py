"""Arrow's strings as bytes and offsets, and back, without a copy. Token ids travel as such strings of bytes too."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.tokenizer.ragged import string_buffers


def offsets_of(strings: pa.Array) -> np.ndarray:
    """Where each large string starts in `bytes_of(strings)`, and where the last one ends."""
    return _buffers(strings)[1]


def lengths_of(strings: pa.Array) -> np.ndarray:
    return np.diff(offsets_of(strings))


def bytes_of(strings: pa.Array) -> np.ndarray:
    return _buffers(strings)[0]


def strings_from(data: np.ndarray, offsets: np.ndarray, kind: pa.DataType | None = None) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind or pa.large_string(), len(offsets) - 1, buffers)


def join_runs(strings: pa.Array, starts: np.ndarray) -> pa.Array:
    """One string for each run of neighbours. `starts` holds the index of each run's first."""
    return strings_from(bytes_of(strings), offsets_of(strings)[np.append(starts, len(strings))], strings.type)


def join_rows(*parts: pa.Array | str) -> pa.Array:
    """Each row's parts, one after the other. A str is the same in every row."""
    kind = next(part.type for part in parts if not isinstance(part, str))
    return pc.binary_join_element_wise(*(pa.scalar(p, kind) if isinstance(p, str) else p for p in (*parts, "")))


def keep_rows(rows: pa.Array | pa.RecordBatch, keep: np.ndarray) -> pa.Array | pa.RecordBatch:
    return rows if keep.all() else rows.filter(keep)


def as_numpy(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)


def as_labels(values: pa.Array) -> pa.Array:
    """Ids or categories as strings. Spreadsheets and pandas pad them, and write 12 as 12.0."""
    trimmed = pc.utf8_trim_whitespace(values.cast(pa.large_string()).fill_null(""))
    return pc.replace_substring_regex(trimmed, r"^(-?\d+)[.,]0+$", r"\1")


def slices_of(sizes: np.ndarray, limit: int) -> Iterator[slice]:
    """Runs of neighbours whose sizes add up to about the limit."""
    starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // limit, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(sizes)])


def _buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    # A view, since a cast would check that token ids are UTF-8.
    return string_buffers(strings.view(pa.large_string()))


def unchecked_strings(pieces: Sequence[bytes]) -> pa.LargeStringArray:
    return _from_ends(b"".join(pieces), np.cumsum([0, *map(len, pieces)]))


def unchecked_lines(data: bytes) -> pa.LargeStringArray:
    """The lines without their ends."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    if data and not data.endswith(b"\n"):
        ends = np.append(ends, len(data))
    return _from_ends(data.replace(b"\n", b""), np.append(0, ends - np.arange(len(ends))))


def is_valid(array: pa.Array) -> bool:
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _from_ends(data: bytes, offsets: np.ndarray) -> pa.LargeStringArray:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
