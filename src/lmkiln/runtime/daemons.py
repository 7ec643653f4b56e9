"""Background processes that outlive the command that starts them, and are found again to be stopped."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil

from lmkiln.runtime.addresses import services_folder
from lmkiln.runtime.environment import shell_environment
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.processes import is_alive

# Every descendant inherits this, so one that has lost its parent or left its group is still found.
MARK = "LMKILN_SERVICE"
SECONDS_TO_START = 180
# A run saves a checkpoint, and then its states are made true.
SECONDS_TO_STOP = 60
SERVING = [sys.executable, "-P", "-m", "lmkiln.orchestration.service_process"]


@dataclass(frozen=True)
class Service:
    name: str

    @property
    def log(self) -> Path:
        return services_folder() / f"{self.name}.log"

    @property
    def process(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            process = psutil.Process(int(self._record.read_text()))
            # The system may have given the number to another process since.
            if is_alive(process) and self._owns(process):
                return process
        return None

    def start(self, settings: dict[str, str], folder: Path, *arguments: str) -> None:
        """What .env holds is not handed down, so that a line taken out of it is gone."""
        environment = shell_environment() | settings | {MARK: str(self._record), "PWD": str(folder)}
        # What the last one said before it died may be wanted.
        with suppress(FileNotFoundError):
            self.log.replace(self.log.with_suffix(".previous.log"))
        with self.log.open("w") as log:
            child = subprocess.Popen(
                [*SERVING, self.name, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
        self._record.write_text(str(child.pid))

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        wait_until(is_ready, lambda: self.process is not None, self.name, self.log)

    def stop(self) -> bool:
        """Ask the service, which stops its own children, and then insist. Says whether anything was running."""
        family, main = self._family(), self.process
        _signal([main] if main else [], psutil.Process.terminate)
        _wait(family, SECONDS_TO_STOP)
        _signal(left := self._family(), psutil.Process.kill)
        _wait(left, 5)
        self._record.unlink(missing_ok=True)
        return bool(family)

    def _family(self) -> list[psutil.Process]:
        return [process for process in psutil.process_iter() if self._owns(process)]

    @property
    def _record(self) -> Path:
        return services_folder() / f"{self.name}.pid"

    def _owns(self, process: psutil.Process) -> bool:
        try:
            return process.pid != os.getpid() and process.environ().get(MARK) == str(self._record)
        except (psutil.Error, OSError):
            return False


def wait_until(is_ready: Callable[[], bool], is_running: Callable[[], bool], name: str, log: Path) -> None:
    deadline = time.monotonic() + SECONDS_TO_START
    while not is_ready():
        time.sleep(0.05)
        if not is_running() or time.monotonic() > deadline:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
            raise KilnError(f"The {name} service did not start. {log} ends with:\n{tail}")


def answers(url: str) -> bool:
    """For our own services, which no proxy stands before."""
    try:
        build_opener(ProxyHandler({})).open(url, timeout=5).close()
    except OSError:
        return False
    return True


def _signal(processes: list[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)


def _wait(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
