"""The exports that copy a model's own files: its transformers folder, or its LoRA adapter."""

import shutil
from pathlib import Path

from lmkiln.data.templates import PROMPT_FORMAT_FILE
from lmkiln.models.files import NOTICES, fetch_model, is_model_file
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import Repo
from lmkiln.tokenizer.definition import CONFIG_FILE, TOKENIZER_FILE

ADAPTER = "adapter/"


def write_transformers(model: Repo, out: Path) -> None:
    fetch_model(model)
    _copy(model, [name for name in model.files if is_model_file(name) and "/" not in name], out)


def write_adapter(model: Repo, out: Path) -> None:
    """With the tokenizer, which may have tokens and a chat template that the base's lacks."""
    if not (names := [name for name in model.files if name.startswith(ADAPTER) and is_model_file(name)]):
        raise KilnError(
            f"{model.name} has no adapter, since it was not trained with model.lora. Export it whole, with "
            "--format transformers."
        )
    _copy(model, [*names, *{TOKENIZER_FILE, CONFIG_FILE, PROMPT_FORMAT_FILE}.intersection(model.files)], out)


def _copy(model: Repo, names: list[str], out: Path) -> None:
    """Copies and not links, so that editing the export cannot change the registry."""
    names = [*names, *set(NOTICES).intersection(model.files)]
    folder = model.fetch(names)
    for name in names:
        shutil.copyfile(folder / name, out / name.removeprefix(ADAPTER))
