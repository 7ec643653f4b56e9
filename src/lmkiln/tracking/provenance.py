"""The code that a run came from."""

import platform
import shutil
import subprocess
from importlib.metadata import version

from lmkiln.home import project_folder

LIBRARIES = ("lmkiln", "torch", "transformers", "tokenizers", "accelerate", "prefect", "mlflow")


def code_tags() -> dict[str, str]:
    tags = {f"version.{name}": version(name) for name in LIBRARIES} | {"version.python": platform.python_version()}
    if commit := _git("rev-parse", "--verify", "HEAD"):
        has_changes = bool(_git("status", "--porcelain", "--untracked-files=no"))
        tags |= {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(has_changes).lower()}
    return tags


def _git(*arguments: str) -> str:
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", *arguments], cwd=project_folder(), capture_output=True, text=True).stdout.strip()
