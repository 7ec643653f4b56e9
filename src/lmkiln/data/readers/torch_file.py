"""Files written by `torch.save`. Only data is built from them: one that names any other code is refused."""

import pickle
import re
import warnings
from collections.abc import Collection, Iterator
from math import prod
from os import SEEK_END
from pathlib import Path
from typing import IO, Any

import numpy as np

from lmkiln.data.readers.interface import BrokenFile, Entry, Request, Rows
from lmkiln.data.readers.records import read_mapping, read_records
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.sandbox import OverLimit, confined, limit_time, limited_memory
from lmkiln.sources.archives import ALWAYS_ALLOWED_BYTES, Allowance

# What a number or an empty container takes once it is a Python object.
BYTES_FOR_A_VALUE = 16
SHOWN_OF_A_ROW = 3
SCALARS = {int, float, bool, type(None)}

LEAST_SECONDS = 3
# A list of NumPy scalars, the slowest that is met with, loads over ten times as fast.
SECONDS_PER_MB = 10


def unfolded_size(value: Any, known: dict[int, tuple[Any, int]]) -> int:
    """The bytes that it would take with nothing shared. Each container is measured once, so this itself is quick."""
    if isinstance(value, str | bytes | bytearray):
        return BYTES_FOR_A_VALUE + len(value)
    if type(value) in SCALARS:
        return BYTES_FOR_A_VALUE
    if id(value) not in known:
        known[id(value)] = value, BYTES_FOR_A_VALUE + _size_within(value, known)
    return known[id(value)][1]


def plain(value: Any) -> Any:
    """Tensors and arrays as lists of Python values. A row of one number is that number."""
    if _is_array(value):
        if len(value.shape) > 1 and value.dtype != object:
            # Wider rows, such as embeddings, can be no column. A little of each is enough to say so.
            value = value.reshape(len(value), prod(value.shape[1:]))[:, :SHOWN_OF_A_ROW]
        return value.reshape(-1).tolist() if value.shape[1:] == (1,) else value.tolist()
    if isinstance(value, list | tuple):
        return [_plain_cell(cell) for cell in value]
    return value


def _size_within(value: Any, known: dict[int, tuple[Any, int]]) -> int:
    if _is_array(value):
        size = BYTES_FOR_A_VALUE * prod(max(length, 1) for length in value.shape)
        return size + _size_of_all(list(value.flat), known) if value.dtype == object else size
    if type(value).__module__ == "torch.storage":
        raise TypeError("A bare storage has no shape, and so no values.")
    if isinstance(value, dict):
        return _size_of_all(value, known) + _size_of_all(value.values(), known)
    return _size_of_all(value, known) if isinstance(value, list | tuple | set) else 0


def _size_of_all(values: Collection[Any], known: dict[int, tuple[Any, int]]) -> int:
    kinds = set(map(type, values))
    if kinds <= SCALARS or kinds == {str}:
        return BYTES_FOR_A_VALUE * len(values) + (sum(map(len, values)) if kinds == {str} else 0)
    return sum(unfolded_size(value, known) for value in values)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "tolist") and hasattr(type(value), "shape")


def _plain_cell(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: value.tolist() if _is_array(value) else value for key, value in cell.items()}
    return cell.item() if _is_array(cell) and cell.shape in ((), (1,)) else cell


class _Unreadable(Exception):
    """Its arguments are the cause and the way out."""


def read_torch_file(entry: Entry, request: Request) -> Iterator[Rows]:
    with entry.seekable() as file:
        allowance = Allowance(entry.name, file.seek(0, SEEK_END), request.reading.max_expansion)
        most_bytes = max(ALWAYS_ALLOWED_BYTES, allowance.size * allowance.max_expansion)
        seconds = LEAST_SECONDS + SECONDS_PER_MB * allowance.size / 10**6
        path = Path(entry.file.path if entry.file else file.name).absolute()
        try:
            table = confined(_read_table, path, allowance, most_bytes, seconds)
        except OverLimit:
            raise KilnError(
                f"{entry.name} is refused: loading it takes over {most_bytes // 10**6:,} MB or {seconds:,.0f} s, the "
                f"limits for a file of {allowance.size:,} bytes.\n"
                "Save it as Parquet. If you trust it, data.max_expansion raises the limit on memory."
            ) from None
        except _Unreadable as error:
            raise BrokenFile(entry.name, *error.args) from None
        except ChildProcessError as error:
            raise KilnError(f"{entry.name} could not be loaded: {error}. Save it as Parquet.") from None
    if isinstance(table, dict):
        return read_mapping(entry, "PyTorch", table, request)
    return read_records(entry, "a PyTorch list", table, request)


def _read_table(path: Path, allowance: Allowance, most_bytes: int, seconds: float) -> dict[Any, Any] | list[Any]:
    """Even what torch allows a pickle to call, such as bytearray(n), can take any amount of memory or time."""
    import torch

    with (
        path.open("rb") as file,
        torch.serialization.safe_globals(_numpy_constructors()),
        warnings.catch_warnings(action="ignore"),
        limited_memory(most_bytes),
    ):
        limit_time(seconds)
        content = _load(file, allowance.name)
        try:
            allowance.spend(unfolded_size(content, {}))
            table = {key: plain(each) for key, each in content.items()} if isinstance(content, dict) else plain(content)
        except (RuntimeError, TypeError, ValueError):
            cause = "it holds a list inside itself, or a tensor without plain values, such as a sparse one"
            raise _Unreadable(cause, "Save it again without that") from None
    if not isinstance(table, dict | list):
        raise _Unreadable(f"it holds a {type(content).__name__}, and not a dict of columns or a list of records")
    return table


def _load(file: IO[bytes], name: str) -> Any:
    import torch

    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    # A damaged pickle can fail with any exception at all.
    except Exception as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise OverLimit from None
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise KilnError(
                f"{name} is refused: it holds code ({code[1]}) and not only data. Nothing in it was run.\n"
                "Save it again with only dicts, lists, strings, numbers, tensors and NumPy arrays, or as Parquet."
            ) from None
        raise _Unreadable(
            "it is refused as damaged, or as more than plain data from torch.save", "Save it again"
        ) from None


def _numpy_constructors() -> list[Any]:
    """The two functions are those by which an array and a scalar ask to be rebuilt."""
    functions = [
        (function, f"{module}.multiarray.{function.__name__}")
        for function in (np.empty(0).__reduce__()[0], np.int8().__reduce__()[0])
        if callable(function)
        for module in ("numpy.core", "numpy._core")
    ]
    return [np.ndarray, np.dtype, *(getattr(np.dtypes, name) for name in np.dtypes.__all__), *functions]
