import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
from filelock import FileLock

from lmkiln.orchestration.prefect_server import server_for_a_run
from lmkiln.runtime.addresses import free_port

ROOT = Path(__file__).parents[2]


@dataclass
class Project:
    """A copy of the project's own files, with free ports, and a user whose home and shell are new."""

    folder: Path
    environment: dict

    def shell(self, script, check=True, activated=True):
        done = subprocess.run(["bash", "-ec", script], capture_output=True, timeout=600, **self._options(activated))
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def start(self, command, log):
        """As a terminal starts it: in a process group of its own, and not deaf to Ctrl-C as a background job is."""
        with log.open("w") as output:
            arguments = ["bash", "-c", f"exec {command}"]
            terminal = {"process_group": 0, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
            return psutil.Popen(arguments, stdout=output, stderr=output, **terminal, **self._options(True))

    def service(self, name):
        return psutil.Process(int((self.folder / f".lmkiln/services/{name}.pid").read_text()))

    @staticmethod
    def wait_for(condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, f"Still not so after {seconds} s."
            time.sleep(0.2)
        return value

    def json(self, script):
        return json.loads(self.shell(f"{script} --json").stdout)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                found += [process] * (process.environ().get("HOME") == self.environment["HOME"])
        return found

    def files_that_hold(self, secret):
        """Among all that the runs and services wrote: logs, databases, manifests and artifacts."""
        files = [*self.folder.glob(".lmkiln/**/*"), *Path(self.environment["HOME"]).rglob("*")]
        return [file for file in files if file.is_file() and secret.encode() in file.read_bytes()]

    def _options(self, activated):
        path = f"{self.folder}/.venv/bin:" * activated + "/usr/bin:/bin"
        return {"cwd": self.folder, "env": self.environment | {"PATH": path}, "text": True, "stdin": subprocess.DEVNULL}


@pytest.fixture(scope="session")
def migrated(tmp_path_factory):
    """A home with an empty Prefect database, to be copied: making one takes a server longer than all else."""
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "migrated"
    with FileLock(home.with_suffix(".lock")):
        if not home.exists():
            command = [sys.executable, "-m", "prefect", "server", "database", "upgrade", "--yes"]
            (home / "prefect").mkdir(parents=True)
            subprocess.run(command, env={"PREFECT_HOME": str(home / "prefect"), "DO_NOT_TRACK": "1"}, check=True)
    return home


@pytest.fixture(scope="module")
def home_with_server(tmp_path_factory, migrated):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMKILN_HOME", str(folder := shutil.copytree(migrated, tmp_path_factory.mktemp("user") / "home")))
        with server_for_a_run() as address:
            patch.setenv("PREFECT_API_URL", address())
            yield folder


@pytest.fixture(scope="module")
def project(tmp_path_factory, migrated):
    folder, user_home = tmp_path_factory.mktemp("my project"), tmp_path_factory.mktemp("user")
    for name in ("prefect.yaml", "Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    (folder / "prefect.toml").write_text((ROOT / "prefect.toml").read_text().replace("4200", str(free_port())))
    (folder / ".venv").symlink_to(sys.prefix)
    (shutil.copytree(migrated, folder / ".lmkiln") / "services").mkdir()
    (folder / ".lmkiln/services/mlflow.port").write_text(str(free_port()))
    # The Hub is a closed port on this machine.
    environment = {"HOME": str(user_home), "LANG": "C.UTF-8", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    kept = {name: value for name, value in os.environ.items() if "BLAS" in name or name == "PYTHONPATH"}
    project = Project(folder, environment | kept)
    project.shell(
        "git init -q && git add prefect.yaml && git -c user.name=test -c user.email=test@localhost commit -qm x"
    )
    yield project
    project.shell("lmkiln down")


@pytest.fixture(scope="module")
def prefect(project):
    """A client of the project's server, with no help from Prefect's own."""
    api = tomllib.loads((project.folder / "prefect.toml").read_text())["api"]["url"]
    with httpx.Client(base_url=api, trust_env=False, timeout=60) as client:
        yield client
