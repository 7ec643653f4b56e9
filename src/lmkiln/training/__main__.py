"""The training process: `python -m lmkiln.training JOB.json`, alone or as one rank of several."""

import gc
import os
import re
import signal
import sys
import threading
from pathlib import Path

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.processes import exit_with_owner
from lmkiln.training.job import Events, Job

# On a CPU and on MPS, torch says so only in words.
OUT_OF_MEMORY = "allocate memory|out of memory|bad_alloc|could not create a primitive"


def main() -> None:
    exit_with_owner()
    # Events keep the real standard output. Whatever a library prints goes to standard error.
    events = Events(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    stop_asked = threading.Event()
    for asked in (signal.SIGTERM, signal.SIGINT):
        signal.signal(asked, lambda *_: stop_asked.set())
    succeeded = _train(Job.model_validate_json(Path(sys.argv[1]).read_bytes()), events, stop_asked)
    sys.stderr.flush()
    # All is saved, and tearing torch down takes a second.
    os._exit(0 if succeeded else 1)


def _train(job: Job, events: Events, stop_asked: threading.Event) -> bool:
    gc.disable()
    import torch

    from lmkiln.models.devices import choose_device
    from lmkiln.training.distributed import Ranks
    from lmkiln.training.loop import Stopped
    from lmkiln.training.session import run_job

    gc.freeze()
    gc.enable()
    try:
        ranks = Ranks(choose_device(job.execution.device))
        if ranks.device.type == "cpu":
            # Compiled kernels otherwise add in whatever order their threads arrive.
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        counts = run_job(job, ranks, events if ranks.leads else Events(None), stop_asked)
        if ranks.leads:
            events.emit("done", counts=counts)
        return True
    except Stopped:
        events.emit("error", text="Training was stopped, and has saved. The same command continues it.")
        return True
    except KilnError as error:
        events.emit("error", text=str(error))
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        events.emit("out_of_memory")
    return False


if __name__ == "__main__":
    main()
