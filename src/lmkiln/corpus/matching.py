"""Which documents have an earlier twin. The work lies on disk, so a billion of them take two bytes each of memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmkiln.corpus.holdout import scramble
from lmkiln.progress import progress

# With 128 values in bands of 8, documents that share 80% of their phrases meet 95% of the time, and at 90% always.
BAND_WIDTH = 8
MIN_SIMILARITY = 0.8
COMPARED_AT_ONCE = 50_000
# A document under the key of one of its bands.
ENTRY = np.dtype([("key", "<u8"), ("document", "<i8")])
SORTED_AT_ONCE = 1 << 22


def find_duplicates(signatures: np.ndarray, trains: np.ndarray, scratch: Path) -> np.ndarray:
    """Documents that agree on a band are compared with the first that has it; the training side comes first."""
    is_duplicate = np.zeros(len(trains), bool)
    piles = _deal(signatures, trains, scratch)
    with progress("Matching", len(piles), "parts") as work:
        for pile in piles:
            for suspects, originals in _twins(pile):
                _compare(signatures, suspects, originals, is_duplicate)
            pile.unlink()
            work.advance()
    return is_duplicate


def _deal(signatures: np.ndarray, trains: np.ndarray, scratch: Path) -> list[Path]:
    """Into files of a size that can be sorted, so that equal keys lie in one file and keep their order."""
    bands = -(-signatures.shape[1] // BAND_WIDTH)
    piles = [scratch / f"pile-{number}" for number in range(-(-len(trains) * bands // SORTED_AT_ONCE))]
    with progress("Sorting", len(trains), "documents") as work:
        for documents in _training_side_first(trains, SORTED_AT_ONCE // bands):
            entries = _entries(signatures[documents], documents)
            # Small integers are sorted in linear time.
            places = (entries["key"] % len(piles)).astype(np.min_scalar_type(len(piles)))
            dealt = np.split(entries[np.argsort(places, kind="stable")], np.bincount(places).cumsum()[:-1])
            for pile, some in zip(piles, dealt, strict=False):
                with pile.open("ab") as file:
                    file.write(some.data)
            work.advance(len(documents))
    return [pile for pile in piles if pile.exists()]


def _training_side_first(trains: np.ndarray, step: int) -> Iterator[np.ndarray]:
    for side in (True, False):
        for start in range(0, len(trains), step):
            if len(documents := start + np.flatnonzero(trains[start : start + step] == side)):
                yield documents


def _entries(signatures: np.ndarray, documents: np.ndarray) -> np.ndarray:
    bands = signatures.reshape(len(documents), -1, min(BAND_WIDTH, signatures.shape[1]))
    keys = np.arange(bands.shape[1], dtype=np.uint64) << 32
    for position in range(bands.shape[2]):
        keys = scramble(keys + bands[:, :, position])
    entries = np.empty(keys.shape, ENTRY)
    entries["key"], entries["document"] = keys, documents[:, None]
    return entries.ravel()


def _twins(pile: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Documents, and for each the first with its key. One text may fill a pile, so that is read in portions."""
    firsts = np.empty(0, ENTRY)
    with pile.open("rb") as file:
        while len(portion := np.fromfile(file, ENTRY, SORTED_AT_ONCE * 5 // 4)):
            entries = np.concatenate([firsts, portion])
            order = np.argsort(entries["key"])
            keys = entries["key"][order]
            starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
            earliest = np.minimum.reduceat(order, starts)
            originals = np.repeat(earliest, np.diff(starts, append=len(order)))
            is_later = order != originals
            yield entries["document"][order[is_later]], entries["document"][originals[is_later]]
            firsts = entries[earliest]


def _compare(signatures: np.ndarray, suspects: np.ndarray, originals: np.ndarray, is_duplicate: np.ndarray) -> None:
    for start in range(0, len(suspects), COMPARED_AT_ONCE):
        undecided = start + np.flatnonzero(~is_duplicate[suspects[start : start + COMPARED_AT_ONCE]])
        some = suspects[undecided]
        similarity = (signatures[some] == signatures[originals[undecided]]).mean(axis=1)
        is_duplicate[some[similarity >= MIN_SIMILARITY]] = True
