"""The formats that a model is exported in, and how an export reaches its folder without harm to what is there."""

import filecmp
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args

from lmkiln.exports.destination import scratch_in
from lmkiln.exports.gguf_export import export_gguf
from lmkiln.exports.model_files import write_adapter, write_transformers
from lmkiln.models.files import is_model_file
from lmkiln.recipe.schema import GgufType
from lmkiln.runtime.errors import KilnError, did_you_mean
from lmkiln.runtime.formatting import listed
from lmkiln.sources.repos import Repo


class Format(NamedTuple):
    write: Callable[..., None]
    """Takes the model and an empty folder, and `quantize` if the user chose one."""
    quantizations: tuple[str, ...] = ()


FORMATS = {
    "transformers": Format(write_transformers),
    "adapter": Format(write_adapter),
    "gguf": Format(export_gguf, get_args(GgufType)),
}


def check_format(format: str, quantize: str | None) -> None:
    if format not in FORMATS:
        raise KilnError(f"There is no format {format}. {did_you_mean(format, FORMATS)}")
    if quantize is not None and quantize not in (choices := FORMATS[format].quantizations):
        if choices:
            raise KilnError(f"{format} is not written as {quantize}. The choices are {', '.join(choices)}.")
        raise KilnError(f"The format {format} keeps the weights as they are. Drop --quantize, or add --format gguf.")


def export_model(model: Repo, out: Path, format: str, quantize: str | None, overwrite: bool) -> dict[str, Any]:
    """Nothing reaches `out` until all is written. A new folder appears whole."""
    if out.exists() and not out.is_dir():
        raise KilnError(f"{out} is a file. Name a folder with --out.")
    with scratch_in(out if out.exists() else out.parent) as scratch:
        (draft := scratch / "export").mkdir()
        FORMATS[format].write(model, draft, **({"quantize": quantize} if quantize else {}))
        sizes = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
        if out.exists():
            _move_into(out, draft, overwrite)
        else:
            draft.rename(out)
    return {"format": format, "out": str(out.absolute()), "files": sizes}


def _move_into(out: Path, draft: Path, overwrite: bool) -> None:
    new, old = ({path.name for path in folder.iterdir()} for folder in (draft, out))
    # transformers would read another model's shards, adapter or tokenizer together with these files.
    if any(map(is_model_file, new)) and (strangers := sorted(filter(is_model_file, old - new))):
        raise KilnError(f"{out} holds files of another model: {listed(strangers)}. Name another folder with --out.")
    changed = sorted(name for name in new & old if not filecmp.cmp(draft / name, out / name, shallow=False))
    if changed and not overwrite:
        raise KilnError(f"{listed(changed)} in {out} would be lost. Name another folder, or pass --overwrite.")
    for name in [*(new - old), *changed]:
        (draft / name).replace(out / name)
