"""Makes a project folder. No file of the user's is ever replaced."""

import json
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from lmkiln.recipe.reference import editor_schema_text
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.source import PROJECT_FILES, SCHEMA_FILE

IGNORED = ("/.lmkiln/", "/.env")
ENV_TEXT = "# Credentials, read anew for each run. Git ignores this file.\nHF_TOKEN=\n"


def make_project(folder: Path) -> dict[str, Any]:
    folder = folder.expanduser().resolve()
    texts = {name: _template(name) for name in PROJECT_FILES} | {".env": ENV_TEXT}
    texts["recipe.yaml"] = texts["recipe.yaml"].replace("NAME", json.dumps(_model_name(folder)))
    try:
        (folder / "data").mkdir(parents=True, exist_ok=True)
        _ignore(folder / ".gitignore")
        written = [name for name, text in texts.items() if _create(folder / name, text)]
        # It is generated, and must follow the installed version.
        (folder / SCHEMA_FILE).write_text(editor_schema_text(), "utf-8")
    except OSError as error:
        raise KilnError(f"Cannot write {error.filename or folder}: {error.strerror}. Name another folder.") from None
    kept = [name for name in texts if name not in written]
    return {"folder": str(folder), "written": [*written, SCHEMA_FILE], "kept": kept}


def _template(name: str) -> str:
    return files("lmkiln.onboarding").joinpath(name).read_text("utf-8")


def _model_name(folder: Path) -> str:
    return re.sub(r"[^\w.-]+", "-", folder.name, flags=re.ASCII).strip(".-")[:100] or "model"


def _create(path: Path, text: str) -> bool:
    try:
        path.touch(0o600 if path.name == ".env" else 0o666, exist_ok=False)
    except FileExistsError:
        return False
    path.write_text(text, "utf-8")
    return True


def _ignore(path: Path) -> None:
    present = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    if missing := [line for line in IGNORED if line not in present.splitlines()]:
        with path.open("a", encoding="utf-8") as file:
            file.write("\n" * (present[-1:] not in "\n") + "".join(f"{line}\n" for line in missing))
