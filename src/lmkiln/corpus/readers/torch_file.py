"""Files written by `torch.save`. Only data is built from them: one that names any other code is refused."""

import pickle
import re
import warnings
from collections.abc import Iterator
from os import SEEK_END
from pathlib import Path
from typing import IO, Any

import numpy as np

from lmkiln.confined import OverLimit, confined, limit_time, limited_memory
from lmkiln.corpus.readers.entries import Entry
from lmkiln.corpus.readers.mappings import read_mapping
from lmkiln.corpus.readers.records import read_records
from lmkiln.corpus.readers.request import BrokenFile, Request
from lmkiln.corpus.readers.rows import Rows
from lmkiln.corpus.readers.unpickled import plain, unfolded_size
from lmkiln.errors import KilnError
from lmkiln.sources.expansion import ALWAYS_ALLOWED_BYTES, Allowance

LEAST_SECONDS = 3
# A list of NumPy scalars, the slowest that is met with, loads over ten times as fast.
SECONDS_PER_MB = 10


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
    from numpy._core.multiarray import _reconstruct, scalar

    functions = [
        (function, f"{module}.multiarray.{function.__name__}")
        for function in (_reconstruct, scalar)
        for module in ("numpy.core", "numpy._core")
    ]
    return [np.ndarray, np.dtype, *(getattr(np.dtypes, name) for name in np.dtypes.__all__), *functions]
