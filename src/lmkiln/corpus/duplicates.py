"""Finds the duplicates over all shards. It rewrites none: the result is a list of dropped rows for each."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from lmkiln.corpus.arrays import as_numpy
from lmkiln.corpus.documents import Part, dropped_file, on_side
from lmkiln.corpus.fan_out import map_shards
from lmkiln.corpus.holdout import Side, scramble
from lmkiln.corpus.signatures import SIGNATURE, SIGNATURES_FILE, SPAN, SPANS_FILE, sign_shard
from lmkiln.corpus.splitting import Needs
from lmkiln.corpus.tally import EXAMPLES_KEPT, add_counts, drop_counts, excerpt
from lmkiln.store.artifact import Artifact, Counts

# With 128 values in bands of 8, documents that share 80% of their phrases meet 95% of the time, and at 90% always.
BAND_WIDTH = 8
MIN_SIMILARITY = 0.8
COMPARED_AT_ONCE = 50_000


def drop_duplicates(shards: Sequence[Artifact], kind: str, needs: Needs, out: Path) -> Counts:
    """Of each set, keep the first on the training side, else the first."""
    parts = [Part(shard) for shard in shards]
    signed = map_shards(sign_shard, [(part, kind, needs) for part in parts], "Comparing")
    spans = [np.fromfile(artifact.path / SPANS_FILE, SPAN) for artifact in signed]
    all_spans = np.concatenate([np.empty(0, SPAN), *spans])
    if not len(all_spans):
        return {}
    trains = np.logical_or.reduceat(all_spans["trains"], np.flatnonzero(all_spans["opens"]))
    with TemporaryFile(dir=out) as scratch:
        is_duplicate = _find_duplicates(_document_signatures(signed, spans, kind, scratch), trains)
    by_span = is_duplicate[np.cumsum(all_spans["opens"]) - 1]
    counts: Counts = {}
    for index, dropped in enumerate(np.split(by_span, np.cumsum([len(some) for some in spans])[:-1])):
        if dropped.any():
            np.save(dropped_file(out, index), np.flatnonzero(np.repeat(dropped, spans[index]["rows"])))
            add_counts(counts, _describe(parts[index], spans[index], dropped, f"{kind} duplicate"))
    return counts


def count_shared(shards: Sequence[Artifact]) -> int:
    """How many documents of a user's own holdout are on the training side too."""
    held = np.concatenate([np.empty(0, np.uint64), *_hashes_on(shards, "holdout")])
    shared = np.zeros(len(held), bool)
    for hashes in _hashes_on(shards, "train"):
        shared |= np.isin(held, hashes)
    return int(shared.sum())


def _hashes_on(shards: Sequence[Artifact], side: Side) -> Iterator[np.ndarray]:
    for shard in shards:
        for batch in Part(shard).batches(["hash", "holdout"]):
            yield as_numpy(batch["hash"])[on_side(batch, side)]


def _document_signatures(signed: list[Artifact], spans: list[np.ndarray], kind: str, scratch: IO[bytes]) -> np.ndarray:
    """One row for each document, on disk. The pieces of a very large one are merged."""
    merge = np.add if kind == "exact" else np.minimum
    merged = np.memmap(scratch, SIGNATURE[kind], "w+", shape=sum(int(some["opens"].sum()) for some in spans))
    done = 0
    for artifact, opens in zip(signed, (some["opens"] for some in spans), strict=True):
        if len(opens):
            signatures = np.memmap(artifact.path / SIGNATURES_FILE, SIGNATURE[kind], "r")
            documents = done + np.cumsum(opens) - 1
            merged[documents[opens]] = signatures[opens]
            merge.at(merged, documents[~opens], signatures[~opens])
            done = documents[-1] + 1
    return np.asarray(merged)


def _find_duplicates(signatures: np.ndarray, trains: np.ndarray) -> np.ndarray:
    """Documents that agree on a band are compared with the first that has it."""
    order = np.argsort(~trains, kind="stable")
    is_duplicate = np.zeros(len(order), bool)
    for start in range(0, signatures.shape[1], BAND_WIDTH):
        keys = _band_keys(signatures[:, start : start + BAND_WIDTH])
        _, firsts, buckets = np.unique(keys[order], return_index=True, return_inverse=True)
        originals = order[firsts[buckets]]
        suspects = np.flatnonzero((originals != order) & ~is_duplicate[order])
        for some in np.array_split(suspects, len(suspects) // COMPARED_AT_ONCE + 1):
            similarity = (signatures[order[some]] == signatures[originals[some]]).mean(axis=1)
            is_duplicate[order[some]] = similarity >= MIN_SIMILARITY
    return is_duplicate


def _band_keys(band: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(band), np.uint64)
    for values in np.ascontiguousarray(band).T:
        keys = scramble(keys + values)
    return keys


def _describe(part: Part, spans: np.ndarray, dropped: np.ndarray, reason: str) -> Counts:
    first_rows = (np.cumsum(spans["rows"]) - spans["rows"])[dropped & spans["opens"]]
    shown, passed = first_rows[:EXAMPLES_KEPT].tolist(), 0
    excerpts: dict[int, str] = {}
    for batch in part.batches(["text"]):
        excerpts |= {row: excerpt(batch["text"][row - passed]) for row in shown if 0 <= row - passed < len(batch)}
        passed += len(batch)
        if len(excerpts) == len(shown):
            break
    return drop_counts(reason, first_rows, excerpts.__getitem__)
