"""Deduplication over all shards, by a hash of the whole document or a MinHash of its phrases.

It rewrites no shard: the result is one bit for each row. The work lies on disk, so a billion documents take two bytes
each of memory.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, bytes_of, join_rows, join_runs, lengths_of, slices_of
from lmkiln.data.chats import MESSAGES, contents_of, verdicts
from lmkiln.data.counts import EXAMPLES_KEPT, add_counts
from lmkiln.data.documents import DROPPED_FILE, Part, document_starts, in_split
from lmkiln.data.executor import batch_done, map_shards
from lmkiln.data.split_rule import SPLITS, SplitName, content_hashes, scramble
from lmkiln.data.splitting import ColumnNeeds, content_of
from lmkiln.runtime.formatting import excerpt
from lmkiln.runtime.progress import progress
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import stage

PERMUTATIONS = 128
PHRASE_WORDS = 5
# These scripts put no spaces between words, so each character stands for one.
UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])"
# A document, or as much of a very large one as a batch holds.
SPAN = np.dtype([("rows", "<i4"), ("opens", "?"), ("train_bytes", "<i4"), ("holdout_bytes", "<i4")])
SIGNATURE = {"exact": np.dtype(("<u8", (1,))), "near": np.dtype(("<u4", (PERMUTATIONS,)))}
SPANS_FILE, SIGNATURES_FILE = "spans.bin", "signatures.bin"

# With 128 values in bands of 8, documents that share 80% of their phrases meet 95% of the time, and at 90% always.
BAND_WIDTH = 8
MIN_SIMILARITY = 0.8
COMPARED_AT_ONCE = 50_000
# A document under the key of one of its bands.
ENTRY = np.dtype([("key", "<u8"), ("document", "<i8")])
SORTED_AT_ONCE = 1 << 22

READ_AT_ONCE = 1 << 16


@stage("signatures-shard", version=2)
def sign_shard(part: Part, kind: str, needs: ColumnNeeds, *, out: Path) -> Counts:
    with (out / SPANS_FILE).open("wb") as spans, (out / SIGNATURES_FILE).open("wb") as signatures:
        for batch in part.batches():
            starts = document_starts(batch)
            spans.write(_spans(batch, starts).tobytes())
            for some in _signatures(batch, starts, kind, needs):
                signatures.write(some.tobytes())
            batch_done(len(bytes_of(batch["text"])))
    return {}


def _signatures(batch: pa.RecordBatch, starts: np.ndarray, kind: str, needs: ColumnNeeds) -> Iterator[np.ndarray]:
    # A long system message would make all chats look alike. So it must be equal, as must the tools and a verdict.
    by_system = kind == "near" and MESSAGES in batch.schema.names
    texts = batch["text"] if by_system else join_runs(content_of(batch, needs), starts)
    # In small portions: a word takes many times its own bytes while it is hashed.
    for some in slices_of(lengths_of(texts) + PERMUTATIONS, 2 << 20):
        signatures = (content_hashes if kind == "exact" else _minhashes)(texts[some])
        if by_system:
            equal = join_rows(contents_of(batch[MESSAGES][some], "system", "tools"), verdicts(batch[some]))
            signatures ^= content_hashes(equal).astype(np.uint32)[:, None]
        yield signatures


def _spans(batch: pa.RecordBatch, starts: np.ndarray) -> np.ndarray:
    spans = np.zeros(len(starts), SPAN)
    spans["rows"] = np.diff(starts, append=len(batch))
    spans["opens"] = as_numpy(batch["opens"])[starts]
    for split_name in SPLITS:
        spans[f"{split_name}_bytes"] = np.add.reduceat(lengths_of(batch["text"]) * in_split(batch, split_name), starts)
    return spans


def _minhashes(texts: pa.Array) -> np.ndarray:
    from rensa import RMinHash

    phrases, offsets = _phrase_hashes(texts)
    digests = RMinHash.digest_matrix_from_flat_token_hashes(phrases, offsets.astype(np.uint64), PERMUTATIONS, seed=0)
    return np.array(digests.to_rows(), np.uint32)


def _phrase_hashes(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """For each word, a hash of the phrase that begins with it, whatever its case and spacing."""
    spaced = pc.replace_substring_regex(pc.utf8_lower(texts), UNSPACED, r" \1 ")
    word_lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced))
    words, offsets = word_lists.flatten().dictionary_encode(), as_numpy(word_lists.offsets)
    hashes = content_hashes(words.dictionary)[as_numpy(words.indices)]
    last_words, positions = np.repeat(offsets[1:] - 1, np.diff(offsets)), np.arange(len(hashes))
    phrases = hashes
    for distance in range(1, PHRASE_WORDS):
        phrases = scramble(phrases) + hashes[np.minimum(positions + distance, last_words)]
    return phrases, offsets


def find_duplicates(signatures: np.ndarray, trains: np.ndarray, scratch: Path) -> np.ndarray:
    """Documents that agree on a band are compared with the first that has it; the training split comes first."""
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
        for documents in _training_split_first(trains, SORTED_AT_ONCE // bands):
            entries = _entries(signatures[documents], documents)
            # Small integers are sorted in linear time.
            places = (entries["key"] % len(piles)).astype(np.min_scalar_type(len(piles)))
            dealt = np.split(entries[np.argsort(places, kind="stable")], np.bincount(places).cumsum()[:-1])
            for pile, some in zip(piles, dealt, strict=False):
                with pile.open("ab") as file:
                    file.write(some.data)
            work.advance(len(documents))
    return [pile for pile in piles if pile.exists()]


def _training_split_first(trains: np.ndarray, step: int) -> Iterator[np.ndarray]:
    for split_name in (True, False):
        for start in range(0, len(trains), step):
            if len(documents := start + np.flatnonzero(trains[start : start + step] == split_name)):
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


def drop_duplicates(
    shards: Sequence[Artifact], kind: str, needs: ColumnNeeds, out: Path, earlier: Sequence[Artifact] = ()
) -> Counts:
    """Of each set, keep the first on the training split, else the first. What that takes away is counted negative.

    The `earlier` shards are compared too, and lose nothing.
    """
    signed = map_shards(sign_shard, [(Part(shard), kind, needs) for shard in (*earlier, *shards)], "Comparing")
    before, documents = (sum(shard.counts["sides"].get("documents", 0) for shard in some) for some in (earlier, shards))
    if not documents:
        return {}
    with TemporaryDirectory(dir=out) as scratch:
        signatures, trains = _write_signatures(signed, kind, before + documents, Path(scratch) / SIGNATURES_FILE)
        is_duplicate = find_duplicates(signatures, trains, Path(scratch))[before:]
    if not is_duplicate.any():
        return {}
    counts, examples = _mark_rows(shards, signed[len(earlier) :], is_duplicate, out / DROPPED_FILE)
    return counts | {"dropped": {f"{kind} duplicate": {"count": -counts["documents"], "examples": examples}}}


def count_shared(shards: Sequence[Artifact]) -> int:
    """How many documents of a user's own holdout are on the training split too."""
    held, copies = np.unique(
        np.concatenate([np.empty(0, np.uint64), *_hashes_on(shards, "holdout")]), return_counts=True
    )
    shared = np.zeros(len(held), bool)
    for hashes in _hashes_on(shards, "train") if len(held) else ():
        places = np.searchsorted(held, hashes).clip(max=len(held) - 1)
        shared[places[held[places] == hashes]] = True
    return int(copies[shared].sum())


def _hashes_on(shards: Sequence[Artifact], split_name: SplitName) -> Iterator[np.ndarray]:
    for shard in (shard for shard in shards if shard.counts["sides"].get(f"{split_name}_bytes")):
        for batch in Part(shard).batches(["hash", "holdout"]):
            yield as_numpy(batch["hash"])[in_split(batch, split_name)]


def _write_signatures(signed: list[Artifact], kind: str, documents: int, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """One row for each document, on disk; and whether any of it is on the training split."""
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
            lost = {f"{split_name}_bytes": -spans[f"{split_name}_bytes"][dropped].sum() for split_name in SPLITS}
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
