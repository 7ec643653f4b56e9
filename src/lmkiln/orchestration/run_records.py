"""Which flow runs of this home are alive. Each locks a file, and the system lets go of that however the run ends."""

import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lmkiln.runtime.addresses import services_folder

CRASH_RECOVERY = [sys.executable, "-P", "-m", "lmkiln.orchestration.crash_recovery"]
# A shell costs nothing while it waits. Its input ends with no line in it when the run's process dies.
UNLESS_TOLD = ["sh", "-c", 'read -r line || exec "$@"', "sh"]


class RunRecord:
    """If this is not closed as ended, a process that waits beside the run makes its states true."""

    def __init__(self, run_id: str, api: str) -> None:
        self.path = _folder() / run_id
        # It gets its name only once it is locked.
        self.file = (unnamed := self.path.with_suffix(".new")).open("w")
        fcntl.flock(self.file, fcntl.LOCK_EX)
        unnamed.rename(self.path)
        self.waiting = _start([*UNLESS_TOLD, *CRASH_RECOVERY], api)

    def close(self, ended: bool) -> None:
        if ended:
            self.path.unlink(missing_ok=True)
        self.file.close()
        self.waiting.communicate(b"ended\n" if ended else None)


def has_record(run_id: str) -> bool:
    return (_folder() / run_id).exists()


def lost_records() -> Iterator[Path]:
    """Those of runs that died, each named by its id, and held while the caller deals with it."""
    for path in _folder().iterdir():
        with suppress(FileNotFoundError, BlockingIOError), path.open("r+") as file:
            if not path.suffix:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if path.exists():
                    yield path


def settle_lost_runs(api: str) -> None:
    """For those whose waiting process died with them, or found no server."""
    if any(lost_records()):
        _start(CRASH_RECOVERY, api).communicate()


def _start(command: list[str], api: str) -> subprocess.Popen[bytes]:
    with (services_folder() / "aftermath.log").open("a") as log:
        environment = os.environ | {"PREFECT_API_URL": api}
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        )


def _folder() -> Path:
    folder = services_folder() / "runs"
    folder.mkdir(exist_ok=True)
    return folder
