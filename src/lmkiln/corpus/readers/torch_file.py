"""Files written by `torch.save`. Only data is built from them: one that names any other code is refused."""

import pickle
import re
import threading
import warnings
from collections.abc import Iterator
from os import SEEK_END
from typing import IO, Any

import numpy as np

from lmkiln.corpus.readers.entries import Entry
from lmkiln.corpus.readers.mappings import read_mapping
from lmkiln.corpus.readers.records import read_records
from lmkiln.corpus.readers.request import BrokenFile, Request
from lmkiln.corpus.readers.rows import Rows
from lmkiln.corpus.readers.unpickled import plain, unfolded_size
from lmkiln.errors import KilnError
from lmkiln.sources.expansion import Allowance

# torch has one list of allowed constructors, and a thread that finishes would take ours off it.
_loading = threading.Lock()


def read_torch_file(entry: Entry, request: Request) -> Iterator[Rows]:
    with entry.seekable() as file:
        content = _load(file, entry.name)
        allowance = Allowance(entry.name, file.seek(0, SEEK_END), request.reading.max_expansion)
    try:
        allowance.spend(unfolded_size(content, {}))
        table = {key: plain(value) for key, value in content.items()} if isinstance(content, dict) else plain(content)
    except (RuntimeError, TypeError, ValueError):
        cause = "it holds a list inside itself, or a tensor without plain values, such as a sparse one"
        raise BrokenFile(entry.name, cause, "Save it again without that") from None
    if isinstance(table, dict):
        return read_mapping(entry, "PyTorch", table, request)
    if isinstance(table, list):
        return read_records(entry, "a PyTorch list", table, request)
    raise BrokenFile(entry.name, f"it holds a {type(content).__name__}, and not a dict of columns or a list of records")


def _load(file: IO[bytes], name: str) -> Any:
    import torch

    try:
        with (
            _loading,
            torch.serialization.safe_globals(_numpy_constructors()),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    # A damaged pickle can fail with any exception at all.
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise KilnError(
                f"{name} is refused: it holds code ({code[1]}) and not only data. Nothing in it was run.\n"
                "Save it again with only dicts, lists, strings, numbers, tensors and NumPy arrays, or as Parquet."
            ) from None
        raise BrokenFile(
            name, "it is refused as damaged, or as more than plain data from torch.save", "Save it again"
        ) from None


def _numpy_constructors() -> list[Any]:
    from numpy._core.multiarray import _reconstruct, scalar

    functions = [
        (function, f"{module}.multiarray.{function.__name__}")
        for function in (_reconstruct, scalar)
        for module in ("numpy.core", "numpy._core")
    ]
    return [np.ndarray, np.dtype, *(getattr(np.dtypes, name) for name in np.dtypes.__all__), *functions]
