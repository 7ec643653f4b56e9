"""The types of the weights in a model's files, and changes to those files, a tensor at a time."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from lmkiln.models.files import WEIGHTS
from lmkiln.tokenizer.definition import read_json

# Weights that were packed more tightly than these have no type to return to.
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
INDEX_FILE = "model.safetensors.index.json"
Stored = dict[str, tuple[torch.dtype, int]]
Rounding = Callable[[torch.Tensor, torch.dtype], torch.Tensor]


def round_to_nearest(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype)


def round_stochastically(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Up or down, by how near each is. So changes far below the type's spacing survive, on average over the weights."""
    nearest = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    for exact, rounded in zip(tensor.flatten().split(2**22), nearest.view(-1).split(2**22), strict=True):
        missed = exact - rounded
        other = rounded.nextafter((missed.sign() * torch.inf).to(dtype))
        rounded.copy_(other.where(torch.rand_like(missed) < missed / (other.float() - rounded), rounded))
    return nearest


def cast_like(base: Path, out: Path, rounding: Rounding = round_to_nearest) -> str:
    """Returns the type of most weights. A base may keep a few in fp32, such as a router's, and so does the export."""
    stored = stored_in(base)
    usual = usual_type(stored)
    wide = {_kind(name) for name, (dtype, _) in stored.items() if dtype == torch.float32}

    def wanted(name: str) -> torch.dtype:
        return stored[name][0] if name in stored else torch.float32 if _kind(name) in wide else usual

    saved_bytes = 0
    for path in sorted(out.glob("*.safetensors")):
        present = _stored_floats(path)
        if changes := {name: wanted(name) for name, (dtype, _) in present.items() if dtype != wanted(name)}:
            _rewrite(path, changes, rounding)
            saved_bytes += sum(size * (old.itemsize - wanted(name).itemsize) for name, (old, size) in present.items())
    if (out / INDEX_FILE).exists():
        index = read_json(out / INDEX_FILE)
        index["metadata"]["total_size"] -= saved_bytes
        (out / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
    return str(usual).removeprefix("torch.")


def _kind(name: str) -> tuple[str, ...]:
    """What is left of a weight's name under any prefix, which differs once a text part is saved alone."""
    return tuple(name.split(".")[-2:])


def usual_type(stored: Stored) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
    for dtype, size in stored.values():
        sizes[dtype] += size
    return sizes.most_common(1)[0][0]


def stored_in(folder: Path) -> Stored:
    return {name: each for path in _weight_files(folder) for name, each in _stored_floats(path).items()}


def read_tensors(folder: Path, names: set[str]) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for path in _weight_files(folder) if names else []:
        tensors = load_state_dict(path)
        found |= {name: tensors[name].clone() for name in names & tensors.keys()}
    return found


def _weight_files(folder: Path) -> list[Path]:
    found = ([path for path in sorted(folder.glob(pattern)) if path.suffix != ".json"] for pattern in WEIGHTS)
    return next(filter(None, found), [])


def _stored_floats(path: Path) -> Stored:
    """Each one's type and number of values. The values are not read."""
    if path.suffix != ".safetensors":
        tensors = torch.load(path, map_location="meta", weights_only=True)
        return {name: (each.dtype, each.numel()) for name, each in tensors.items() if each.dtype in FLOATS.values()}
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        return {
            name: (FLOATS[each.get_dtype()], torch.Size(each.get_shape()).numel())
            for name, each in slices.items()
            if each.get_dtype() in FLOATS
        }


def _rewrite(path: Path, changes: dict[str, torch.dtype], rounding: Rounding) -> None:
    """safetensors writes only what is all in memory at once."""
    codes, end = {dtype: code for code, dtype in FLOATS.items()}, 0
    with safe_open(path, "pt", backend="pread") as source:
        header, _ = _header(path)
        sizes = {name: _value_bytes(header[name], changes.get(name)) for name in source.keys()}  # noqa: SIM118
        # The widest first, so that each is aligned.
        names = sorted(sizes, key=sizes.__getitem__, reverse=True)
        for name in names:
            offsets = [end, end := end + sizes[name] * math.prod(header[name]["shape"])]
            header[name] |= {"data_offsets": offsets} | ({"dtype": codes[changes[name]]} if name in changes else {})
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        # It may be a link to the trained weights, which stay as they are.
        path.unlink()
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                tensor = source.get_tensor(name)
                file.write(_bytes_of(rounding(tensor, changes[name]) if name in changes else tensor))


def overwrite(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """In place, so only for files that were just written. Each takes the type of the one that it replaces."""
    places: dict[str, tuple[Path, int, dict[str, Any]]] = {}
    for path in folder.glob("*.safetensors"):
        header, start = _header(path)
        places |= {name: (path, start, entry) for name, entry in header.items()}
    for name, tensor in tensors:
        path, start, entry = places[name]
        assert list(tensor.shape) == entry["shape"], name
        with path.open("r+b") as file:
            file.seek(start + entry["data_offsets"][0])
            file.write(_bytes_of(tensor.to(FLOATS[entry["dtype"]])))


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """Of a safetensors file, and where its values begin."""
    with path.open("rb") as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()


def _value_bytes(entry: dict[str, Any], dtype: torch.dtype | None) -> int:
    start, stop = entry["data_offsets"]
    return dtype.itemsize if dtype else (stop - start) // max(1, math.prod(entry["shape"]))


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.contiguous().flatten().view(torch.uint8).numpy()
