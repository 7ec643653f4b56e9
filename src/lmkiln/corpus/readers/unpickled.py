"""What came out of a pickle, as plain values. A pickle names a value twice in two bytes, so its size says little."""

from collections.abc import Collection
from math import prod
from typing import Any

# What a number or an empty container takes once it is a Python object.
BYTES_FOR_A_VALUE = 16
SHOWN_OF_A_ROW = 3
SCALARS = {int, float, bool, type(None)}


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
