"""Where the project and its state lie."""

import os
from pathlib import Path


def project_folder() -> Path | None:
    """The nearest folder, from the working one upward, that holds a prefect.yaml."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / "prefect.yaml").is_file()), None)


def home_folder() -> Path:
    if chosen := os.environ.get("LMKILN_HOME"):
        return Path(chosen).expanduser().resolve()
    return (project_folder() or Path.home()) / ".lmkiln"
