"""Gives an export's weights the types that the base's files have."""

import json
from collections import Counter
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from lmkiln.models.files import WEIGHTS
from lmkiln.tokenizer.definition import read_json

# Weights that were packed more tightly than these have no type to return to.
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
INDEX_FILE = "model.safetensors.index.json"
Stored = dict[str, tuple[torch.dtype, int]]


def cast_like(base: Path, out: Path) -> str:
    """Returns the type of most weights. A base may keep a few in fp32, such as a router's, and so does the export."""
    stored = _stored_in(base)
    sizes: Counter[torch.dtype] = Counter()
    for dtype, size in stored.values():
        sizes[dtype] += size
    usual = sizes.most_common(1)[0][0]
    wide = {_kind(name) for name, (dtype, _) in stored.items() if dtype == torch.float32}

    def wanted(name: str) -> torch.dtype:
        return stored[name][0] if name in stored else torch.float32 if _kind(name) in wide else usual

    saved_bytes = 0
    for path in sorted(out.glob("*.safetensors")):
        present = _stored_floats(path)
        if changes := {name: wanted(name) for name, (dtype, _) in present.items() if dtype != wanted(name)}:
            _rewrite(path, changes)
            saved_bytes += sum(size * (old.itemsize - wanted(name).itemsize) for name, (old, size) in present.items())
    if (out / INDEX_FILE).exists():
        index = read_json(out / INDEX_FILE)
        index["metadata"]["total_size"] -= saved_bytes
        (out / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
    return str(usual).removeprefix("torch.")


def _kind(name: str) -> tuple[str, ...]:
    """What is left of a weight's name under any prefix, which differs once a text part is saved alone."""
    return tuple(name.split(".")[-2:])


def _stored_in(folder: Path) -> Stored:
    found = ([path for path in sorted(folder.glob(pattern)) if path.suffix != ".json"] for pattern in WEIGHTS)
    return {name: each for path in next(filter(None, found)) for name, each in _stored_floats(path).items()}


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


def _rewrite(path: Path, changes: dict[str, torch.dtype]) -> None:
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name).to(dtype=changes.get(name)) for name in file.keys()}  # noqa: SIM118
    # It is a link to the trained weights, which stay as they are.
    path.unlink()
    save_file(tensors, path, metadata)
