"""Which checkpoints a training run has in the store, and their upload to a shared one while the steps go on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from lmkiln.runtime.errors import first_line
from lmkiln.store.artifact import Artifact
from lmkiln.store.opening import open_store

CHECKPOINT = "checkpoint"
PAST_EVERY_KEY = "~"


def checkpoint_key(training_key: str, step: int) -> str:
    return f"{training_key}-{step:09d}"


def checkpoint_keys(training_key: str) -> list[str]:
    """Oldest first."""
    return open_store().keys(CHECKPOINT, training_key)


def remove_checkpoints(training_key: str) -> None:
    open_store().remove_before(CHECKPOINT, training_key, PAST_EVERY_KEY)


def forget_checkpoints(training_key: str) -> None:
    remove_checkpoints(training_key)
    open_store().remove("job", training_key)


class CheckpointStore:
    """Keeps a checkpoint and the one before it. When uploads fall behind, those in between are passed over."""

    def __init__(self, training_key: str, note: Callable[[str], None]) -> None:
        self.training_key, self.note = training_key, note
        self.store, self.thread = open_store(), ThreadPoolExecutor(1)
        self.uploads: dict[str, Future[None]] = {}
        self.last_shared = ""

    def keep(self, checkpoint: Artifact) -> None:
        for upload in self.uploads.values():
            upload.cancel()
        self._collect_uploads()
        earlier = [key for key in self.store.local.keys(CHECKPOINT, self.training_key) if key < checkpoint.key]
        # An upload that has begun goes on, and its files must stay.
        for key in set(earlier[:-1]) - set(self.uploads):
            self.store.local.remove(CHECKPOINT, key)
        self.uploads[checkpoint.key] = self.thread.submit(self._upload, checkpoint)

    def close(self) -> None:
        """Waits for the last upload."""
        self.thread.shutdown()
        self._collect_uploads()

    def _upload(self, checkpoint: Artifact) -> None:
        self.store.share(checkpoint)
        self.store.remove_before(CHECKPOINT, self.training_key, self.last_shared)
        self.last_shared = checkpoint.key

    def _collect_uploads(self) -> None:
        """A bucket that is down costs no training: the next checkpoint tries again."""
        for key in [key for key, upload in self.uploads.items() if upload.done()]:
            if not (upload := self.uploads.pop(key)).cancelled() and (error := upload.exception()):
                self.note("A checkpoint is only on this machine for now. " + first_line(error))
