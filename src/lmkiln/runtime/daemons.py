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
from lmkiln.runtime.processes import hold, is_held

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
    def record(self) -> Path:
        """It has the service's process id, and the service holds it."""
        return services_folder() / f"{self.name}.pid"

    @property
    def process(self) -> psutil.Process | None:
        return self._recorded() if is_held(self.record) else None

    def start(self, settings: dict[str, str], folder: Path, *arguments: str) -> None:
        """What .env holds is not handed down, so that a line taken out of it is gone."""
        environment = shell_environment() | settings | {MARK: str(self.record), "PWD": str(folder)}
        # What the last one said before it died may be wanted.
        with suppress(FileNotFoundError):
            self.log.replace(self.log.with_suffix(".previous.log"))
        self.record.touch()
        with self.log.open("w") as log, hold(self.record) as record:
            child = subprocess.Popen(
                [*SERVING, self.name, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=folder,
                start_new_session=True,
                pass_fds=[record.fileno()],
            )
        self.record.write_text(str(child.pid))

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        wait_until(is_ready, lambda: is_held(self.record), self.name, self.log)

    def stop(self) -> bool:
        """Ask the service, which stops its own children, and then insist. Says whether anything was running."""
        family, main = self._family(), self._recorded()
        _signal([process for process in family if process == main], psutil.Process.terminate)
        self._wait(family, SECONDS_TO_STOP)
        _signal(left := self._family(), psutil.Process.kill)
        self._wait(left, 5)
        self.record.unlink(missing_ok=True)
        return bool(family)

    def _family(self) -> list[psutil.Process]:
        return [process for process in psutil.process_iter() if self._owns(process)]

    def _recorded(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            return psutil.Process(int(self.record.read_text()))
        return None

    def _wait(self, processes: list[psutil.Process], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(self._owns, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _owns(self, process: psutil.Process) -> bool:
        try:
            return process.pid != os.getpid() and process.environ().get(MARK) == str(self.record)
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
