"""What deduplication compares documents by: a hash of the whole, or a MinHash of its phrases."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.corpus.arrays import as_numpy, bytes_of, join_runs, lengths_of, slices_of
from lmkiln.corpus.documents import Part, document_starts, on_side
from lmkiln.corpus.fan_out import batch_done
from lmkiln.corpus.holdout import SIDES, content_hashes, scramble
from lmkiln.corpus.messages import MESSAGES, system_messages
from lmkiln.corpus.splitting import Needs, content_of
from lmkiln.store.artifact import Counts
from lmkiln.store.stage import stage

PERMUTATIONS = 128
PHRASE_WORDS = 5
# These scripts put no spaces between words, so each character stands for one.
UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])"
# A document, or as much of a very large one as a batch holds.
SPAN = np.dtype([("rows", "<i4"), ("opens", "?"), ("train_bytes", "<i4"), ("holdout_bytes", "<i4")])
SIGNATURE = {"exact": np.dtype(("<u8", (1,))), "near": np.dtype(("<u4", (PERMUTATIONS,)))}
SPANS_FILE, SIGNATURES_FILE = "spans.bin", "signatures.bin"


@stage("signatures-shard", version=2)
def sign_shard(part: Part, kind: str, needs: Needs, *, out: Path) -> Counts:
    with (out / SPANS_FILE).open("wb") as spans, (out / SIGNATURES_FILE).open("wb") as signatures:
        for batch in part.batches():
            starts = document_starts(batch)
            spans.write(_spans(batch, starts).tobytes())
            for some in _signatures(batch, starts, kind, needs):
                signatures.write(some.tobytes())
            batch_done(len(bytes_of(batch["text"])))
    return {}


def _signatures(batch: pa.RecordBatch, starts: np.ndarray, kind: str, needs: Needs) -> Iterator[np.ndarray]:
    # A long system message would make all chats look alike. So it must be equal, and only the rest is compared.
    by_system = kind == "near" and MESSAGES in batch.schema.names
    texts = batch["text"] if by_system else join_runs(content_of(batch, needs), starts)
    # In small portions: a word takes many times its own bytes while it is hashed.
    for some in slices_of(lengths_of(texts) + PERMUTATIONS, 2 << 20):
        signatures = (content_hashes if kind == "exact" else _minhashes)(texts[some])
        if by_system:
            signatures ^= content_hashes(system_messages(batch[MESSAGES][some])).astype(np.uint32)[:, None]
        yield signatures


def _spans(batch: pa.RecordBatch, starts: np.ndarray) -> np.ndarray:
    spans = np.zeros(len(starts), SPAN)
    spans["rows"] = np.diff(starts, append=len(batch))
    spans["opens"] = as_numpy(batch["opens"])[starts]
    for side in SIDES:
        spans[f"{side}_bytes"] = np.add.reduceat(lengths_of(batch["text"]) * on_side(batch, side), starts)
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
