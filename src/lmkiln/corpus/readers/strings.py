"""Arrow strings straight from bytes, without a Python object for each."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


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
