"""Which checkpoints a training run has in the store."""

from lmkiln.store.folder import open_store


def checkpoint_key(training_key: str, step: int) -> str:
    return f"{training_key}-{step:09d}"


def checkpoint_keys(training_key: str) -> list[str]:
    """Oldest first."""
    return [key for key in open_store().keys("checkpoint") if key.startswith(training_key)]


def prune_checkpoints(training_key: str, keep: int) -> None:
    store, keys = open_store(), checkpoint_keys(training_key)
    kept = keys[::-1][:keep]
    # By folder, so that what a killed save left without a manifest goes too.
    for folder in (store.root / "checkpoint").glob(f"{training_key}-*"):
        if folder.name not in kept:
            store.remove("checkpoint", folder.name)


def forget_checkpoints(training_key: str) -> None:
    prune_checkpoints(training_key, keep=0)
    open_store().remove("job", training_key)
