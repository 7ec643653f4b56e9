"""Frees what a retrained model no longer keeps: old versions' weights, and what earlier runs left in the store."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.filesize import decimal

from lmkiln.recipe.schema import Recipe
from lmkiln.store.ledger import Ledger

log = logging.getLogger(__name__)


def prune_registry(spec: Recipe) -> list[int]:
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.retention import prune_versions

    with connection() as client:
        pruned = prune_versions(client, spec.name, spec.retrain)
    if pruned:
        log.info("Pruned the weights of version%s %s.", "s" * (len(pruned) > 1), ", ".join(map(str, pruned)))
    return pruned


@contextmanager
def pruning_store(ledger: Ledger) -> Iterator[None]:
    """Also after a failure, which may come every night. Not when the run is told to stop, which must be quick."""
    try:
        yield
    except Exception:
        _prune_store(ledger)
        raise
    _prune_store(ledger)


def _prune_store(ledger: Ledger) -> None:
    if freed := ledger.prune():
        log.info("Freed %s of earlier runs' files in the store.", decimal(freed))
