"""Finds the duplicates over all shards. It rewrites none: the result is one bit for each row."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lmkiln.corpus.arrays import as_numpy
from lmkiln.corpus.documents import DROPPED_FILE, Part, on_side
from lmkiln.corpus.fan_out import map_shards
from lmkiln.corpus.holdout import SIDES, Side
from lmkiln.corpus.matching import find_duplicates
from lmkiln.corpus.signatures import SIGNATURE, SIGNATURES_FILE, SPAN, SPANS_FILE, sign_shard
from lmkiln.corpus.splitting import Needs
from lmkiln.corpus.tally import EXAMPLES_KEPT, add_counts
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.wording import excerpt

READ_AT_ONCE = 1 << 16


def drop_duplicates(shards: Sequence[Artifact], kind: str, needs: Needs, out: Path) -> Counts:
    """Of each set, keep the first on the training side, else the first. What that takes away is counted negative."""
    signed = map_shards(sign_shard, [(Part(shard), kind, needs) for shard in shards], "Comparing")
    if not (documents := sum(shard.counts["sides"].get("documents", 0) for shard in shards)):
        return {}
    with TemporaryDirectory(dir=out) as scratch:
        signatures, trains = _write_signatures(signed, kind, documents, Path(scratch) / SIGNATURES_FILE)
        is_duplicate = find_duplicates(signatures, trains, Path(scratch))
    if not is_duplicate.any():
        return {}
    counts, examples = _mark_rows(shards, signed, is_duplicate, out / DROPPED_FILE)
    return counts | {"dropped": {f"{kind} duplicate": {"count": -counts["documents"], "examples": examples}}}


def count_shared(shards: Sequence[Artifact]) -> int:
    """How many documents of a user's own holdout are on the training side too."""
    held, copies = np.unique(
        np.concatenate([np.empty(0, np.uint64), *_hashes_on(shards, "holdout")]), return_counts=True
    )
    shared = np.zeros(len(held), bool)
    for hashes in _hashes_on(shards, "train") if len(held) else ():
        places = np.searchsorted(held, hashes).clip(max=len(held) - 1)
        shared[places[held[places] == hashes]] = True
    return int(copies[shared].sum())


def _hashes_on(shards: Sequence[Artifact], side: Side) -> Iterator[np.ndarray]:
    for shard in (shard for shard in shards if shard.counts["sides"].get(f"{side}_bytes")):
        for batch in Part(shard).batches(["hash", "holdout"]):
            yield as_numpy(batch["hash"])[on_side(batch, side)]


def _write_signatures(signed: list[Artifact], kind: str, documents: int, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """One row for each document, on disk; and whether any of it is on the training side."""
    trains, done = np.zeros(documents, bool), 0
    with path.open("wb") as file:
        for signatures, some_train in _whole_documents(signed, kind):
            file.write(signatures.tobytes())
            trains[done : done + len(some_train)] = some_train
            done += len(some_train)
    return np.asarray(np.memmap(path, SIGNATURE[kind], "r")), trains


def _whole_documents(signed: list[Artifact], kind: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The pieces of a very large document are merged. So the last one seen always waits for what follows."""
    merge = np.add if kind == "exact" else np.minimum
    waiting, waiting_trains = np.empty(0, SIGNATURE[kind]), np.empty(0, bool)
    for spans, signatures in _portions(signed, kind):
        starts = np.flatnonzero(np.append(np.ones(len(waiting), bool), spans["opens"]))
        signatures = np.concatenate([waiting, signatures])
        merged = signatures if len(starts) == len(signatures) else merge.reduceat(signatures, starts)
        trains = np.logical_or.reduceat(np.append(waiting_trains, spans["train_bytes"] > 0), starts)
        yield merged[:-1], trains[:-1]
        waiting, waiting_trains = merged[-1:], trains[-1:]
    yield waiting, waiting_trains


def _portions(signed: list[Artifact], kind: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for artifact in signed:
        with (artifact.path / SPANS_FILE).open("rb") as spans, (artifact.path / SIGNATURES_FILE).open("rb") as values:
            while len(some := np.fromfile(spans, SPAN, READ_AT_ONCE)):
                yield some, np.fromfile(values, SIGNATURE[kind], len(some))


def _mark_rows(
    shards: Sequence[Artifact], signed: list[Artifact], is_duplicate: np.ndarray, path: Path
) -> tuple[Counts, list[str]]:
    counts: Counts = {}
    examples: list[str] = []
    opened = 0
    with path.open("wb") as file:
        for shard, artifact in zip(shards, signed, strict=True):
            spans = np.fromfile(artifact.path / SPANS_FILE, SPAN)
            dropped = is_duplicate[opened + np.cumsum(spans["opens"]) - 1]
            opened += int(spans["opens"].sum())
            file.write(np.packbits(np.repeat(dropped, spans["rows"])).data)
            first_rows = (np.cumsum(spans["rows"]) - spans["rows"])[dropped & spans["opens"]]
            examples += _excerpts(Part(shard), first_rows[: EXAMPLES_KEPT - len(examples)].tolist())
            lost = {f"{side}_bytes": -spans[f"{side}_bytes"][dropped].sum() for side in SIDES}
            add_counts(counts, {"documents": -len(first_rows), **lost})
    return counts, examples


def _excerpts(part: Part, rows: list[int]) -> list[str]:
    found: list[str] = []
    batches, passed = part.batches(["text"]), 0
    while len(found) < len(rows):
        texts = next(batches)["text"]
        found += [excerpt(texts[row - passed]) for row in rows if 0 <= row - passed < len(texts)]
        passed += len(texts)
    return found
