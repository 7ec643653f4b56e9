"""`lmkiln checkpoint`: asks a running training to save a checkpoint and go on.

A run holds a file that is named by its training key and has its model's name. A request is an empty file beside that,
which the training loop deletes once it has saved.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmkiln.runtime.addresses import services_folder
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import listed
from lmkiln.runtime.processes import held, is_held
from lmkiln.store.opening import open_store
from lmkiln.training.checkpoint_store import CHECKPOINT


def save_request(key: str) -> Path:
    return services_folder() / "training" / f"{key}.save"


@contextmanager
def taking_save_requests(name: str, key: str) -> Iterator[None]:
    """Two models can share a key, and then the second waits here as it would for the store."""
    (record := save_request(key).with_suffix(".name")).parent.mkdir(exist_ok=True)
    record.touch()
    with held(record):
        record.write_text(name)
        yield


def save_checkpoints(name: str) -> dict[str, Any]:
    """Of each run of that model in this home. Waits until they are saved."""
    records = filter(is_held, sorted(save_request("").parent.glob("*.name")))
    running = {record: record.read_text() for record in records}
    if name not in running.values():
        others = f" These are: {listed(sorted(set(running.values())))}." if running else ""
        raise KilnError(f"No model named {name} is training on this machine now.{others}")
    return {"name": name, "checkpoints": [_save(record, name) for record in running if running[record] == name]}


def _save(record: Path, name: str) -> dict[str, Any]:
    (request := save_request(record.stem)).touch()
    while request.exists() and is_held(record):
        time.sleep(0.2)
    store = open_store().local
    with suppress(FileNotFoundError):
        request.unlink()
        raise KilnError(f"The training of {name} ended before it could save. `lmkiln runs {name}` says how.")
    key = store.keys(CHECKPOINT, record.stem)[-1]
    return {"step": int(key.rpartition("-")[2]), "key": key}
