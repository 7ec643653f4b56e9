"""Days of training may lie between a look-up and a use, so a stage's inputs are checked again before it runs."""

from collections.abc import Iterable
from contextlib import suppress

from lmkiln.errors import KilnError
from lmkiln.store.artifact import Artifact
from lmkiln.store.checksums import named_checksums
from lmkiln.store.folder import Store


def require_whole(store: Store, arguments: Iterable[object]) -> None:
    for artifact in (argument for argument in arguments if isinstance(argument, Artifact)):
        if not _is_whole(store.local, artifact):
            raise KilnError(
                f"{artifact.path} was changed or deleted during this run.\n"
                "The same command rebuilds it, and keeps all else that is finished."
            )
        require_whole(store, artifact.parts)


def _is_whole(store: Store, artifact: Artifact) -> bool:
    """Only what has been touched is read. Deleting a file touches its folder."""
    with suppress(FileNotFoundError):
        if all(path.stat().st_ctime < artifact.checked for path in (artifact.path, *artifact.path.rglob("*"))):
            return True
        if manifest := store.manifest(artifact.stage, artifact.key):
            return named_checksums(artifact.path, manifest["files"]) == manifest["files"]
    return False
