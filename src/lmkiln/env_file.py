"""The project's .env, which holds its credentials and is read anew for each run."""

import io
import os

from lmkiln.errors import KilnError
from lmkiln.home import project_folder

# For each variable that the file has set, the value before (None for none) and the value that it was given.
_changes: dict[str, tuple[str | None, str]] = {}


def read_env_file() -> dict[str, str]:
    project = project_folder()
    if not project or os.environ.get("PYTHON_DOTENV_DISABLED") == "1" or not (path := project / ".env").is_file():
        return {}
    from dotenv import dotenv_values

    try:
        values = dotenv_values(stream=io.StringIO(path.read_text("utf-8-sig")))
    except (OSError, UnicodeError) as error:
        raise KilnError(f"{path} cannot be read. It must be UTF-8 text that you may read.") from error
    # An empty value is a line that is still to be filled in.
    return {name: value for name, value in values.items() if value}


def load_env_file() -> None:
    """The file fills in what the shell has not set. What an earlier call took from it is replaced."""
    shell = shell_environment()
    _apply({name: value for name, value in read_env_file().items() if name not in shell})


def prefer_env_file() -> None:
    """For a worker, whose own variables are a copy of a shell as it once was."""
    _apply(worker_values())


def worker_values() -> dict[str, str]:
    """A running worker cannot move to another server or home."""
    fixed = ("PREFECT_", "LMKILN_HOME")
    in_force = {name: value for name, (_, value) in _changes.items() if name.startswith(fixed)}
    return {name: value for name, value in read_env_file().items() if not name.startswith(fixed)} | in_force


def shell_environment() -> dict[str, str]:
    """The environment as it would be without the file."""
    before = {name: old for name, (old, given) in _changes.items() if os.environ.get(name) == given}
    return {name: value for name, value in (os.environ | before).items() if value is not None}


def _apply(values: dict[str, str]) -> None:
    shell = shell_environment()
    for name in _changes.keys() - values.keys():
        if name in shell:
            os.environ[name] = shell[name]
        else:
            os.environ.pop(name, None)
    os.environ.update(values)
    _changes.clear()
    _changes.update({name: (shell.get(name), value) for name, value in values.items()})
