import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from lmkiln.services.addresses import free_port

ROOT = Path(__file__).parents[2]


@dataclass
class Project:
    """A copy of the project's own files, with free ports, and a user whose home and shell are new."""

    folder: Path
    environment: dict

    def shell(self, script, check=True, activated=True):
        path = f"{self.folder}/.venv/bin:" * activated + "/usr/bin:/bin"
        options = {"cwd": self.folder, "env": self.environment | {"PATH": path}, "text": True, "timeout": 600}
        done = subprocess.run(["bash", "-ec", script], capture_output=True, stdin=subprocess.DEVNULL, **options)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def json(self, script):
        return json.loads(self.shell(f"{script} --json").stdout)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                found += [process] * (process.environ().get("HOME") == self.environment["HOME"])
        return found


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder, user_home = tmp_path_factory.mktemp("my project"), tmp_path_factory.mktemp("user")
    for name in ("prefect.yaml", "Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    (folder / "prefect.toml").write_text((ROOT / "prefect.toml").read_text().replace("4200", str(free_port())))
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / ".lmkiln/services").mkdir(parents=True)
    (folder / ".lmkiln/services/mlflow.port").write_text(str(free_port()))
    # The Hub is a closed port on this machine.
    environment = {"HOME": str(user_home), "LANG": "C.UTF-8", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    project = Project(folder, environment | {name: value for name, value in os.environ.items() if "BLAS" in name})
    project.shell(
        "git init -q && git add prefect.yaml && git -c user.name=test -c user.email=test@localhost commit -qm x"
    )
    yield project
    project.shell("lmkiln down")
