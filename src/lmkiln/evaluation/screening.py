"""Looks at the text that is new since the champion, so that garbage is neither trained on unattended nor wins the gate.

No kind of garbage is known by name. Text is suspect by how it compares with the champion's own held-out text.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from rich.filesize import decimal

from lmkiln.corpus.arrays import as_numpy, join_rows, lengths_of
from lmkiln.corpus.documents import read_documents
from lmkiln.corpus.held_out import PLACE, held_by_any, lacked, lowest_hashes
from lmkiln.corpus.holdout import draws, scramble
from lmkiln.corpus.rereading import Corpus
from lmkiln.evaluation.contender import Contender
from lmkiln.evaluation.data_record import DataRecord
from lmkiln.evaluation.scores import NotComparable
from lmkiln.wording import listed

MOST_LOST = 0.5
MOST_SUSPECT = 0.1
LOOKED_AT_BYTES = 4 << 20
# What deflate can refer back to.
CONTEXT_BYTES = 32 << 10
# In bits per character under deflate, prose takes 3, source code 2, logs 1.2 and a repeated banner 0.5.
REPETITIVE_BITS = 1.6
REPETITIVE_SHARE = 0.5
# Of what a text's letter counts alone would take. Prose takes 0.7, and base64 or random numbers 1.
NOISE_SHARE = 0.95
FAR_HARDER = 1.5
REPETITIVE, NOISE, HARD = "repeats itself", "is noise", "is far harder for the champion than its own text"


@dataclass(frozen=True)
class NewText:
    share: float
    """Of the corpus."""
    rows: pa.RecordBatch | None
    """A sample of both sides, in which a text stands as often as its copies make it likely."""


def new_text(corpus: Corpus, champion: DataRecord) -> NewText:
    chance, passed, old, new, sample = LOOKED_AT_BYTES / corpus.text_bytes, 0, 0, 0, None
    for batch in read_documents(corpus.held_out.documents):
        numbers = np.arange(passed, passed := passed + len(batch), dtype=np.uint64)
        if len(places := np.flatnonzero(draws(numbers, 0, "screening") < chance)):
            rows = corpus.held_out.as_scored(batch, places)
            rows = rows.drop_columns([PLACE] * (PLACE in rows.schema.names))
            by_place = scramble(scramble(numbers[:1] + 1) + np.arange(len(rows), dtype=np.uint64))
            rows = rows.set_column(rows.schema.get_field_index("hash"), "hash", pa.array(by_place))
            unknown = lacked(rows, [champion.trained, champion.held_out])
            new += int(lengths_of(unknown["text"]).sum())
            old += int(lengths_of(rows["text"])[held_by_any(rows, [champion.trained, champion.held_out])].sum())
            sample = lowest_hashes(filter(None, [sample, unknown]))
    return NewText(new / max(old + new, 1), sample)


def junk_in(rows: pa.RecordBatch, beside: pa.RecordBatch | None, usual: pa.RecordBatch) -> dict[str, np.ndarray]:
    """Which rows repeat themselves, each other or those `beside` them, and which are noise, where `usual` is not so."""
    texts = [*_whole_texts(rows), *(_whole_texts(beside) if beside else ())]
    bits, characters, by_letters = _deflated(texts)[:, : len(rows)]
    usual_bits, usual_characters, usual_by_letters = _deflated(_whole_texts(usual)).sum(axis=1)
    few_bits = min(REPETITIVE_BITS, REPETITIVE_SHARE * usual_bits / usual_characters)
    is_noise = (bits >= NOISE_SHARE * by_letters) & (usual_bits < NOISE_SHARE * usual_by_letters)
    return {REPETITIVE: bits < few_bits * characters, NOISE: is_noise}


def reason_to_hold(corpus: Corpus, champion: Contender, record: DataRecord, device: str) -> str | None:
    """Why a run that nobody watches should not train on this corpus."""
    if corpus.text_bytes < MOST_LOST * record.text_bytes:
        present = set(corpus.files.values())
        affected = [name for name, checksum in record.files.items() if checksum not in present] or list(corpus.files)
        change = f"from {decimal(record.text_bytes)} to {decimal(corpus.text_bytes)}"
        return f"The text has shrunk {change}. Changed or gone: {listed(affected, 5)}."
    new = new_text(corpus, record)
    if new.share <= MOST_SUSPECT or not new.rows:
        return None
    found = junk_in(new.rows, None, record.sample)
    sizes = lengths_of(new.rows["text"])

    def suspect_share() -> float:
        return new.share * sizes[np.any(list(found.values()), axis=0)].sum() / sizes.sum()

    # That much of the corpus, or most of what is new.
    most = min(MOST_SUSPECT, new.share / 2)
    if suspect_share() <= most:
        found[HARD] = _far_harder(new.rows, corpus, champion, record.sample, device)
    if suspect_share() <= most:
        return None
    fault = max(found, key=lambda fault: sizes[found[fault]].sum())
    files = corpus.files_with(new.rows.filter(found[fault]), record.files)
    return f"About {suspect_share():.0%} of the text is new and {fault}: {listed(files, 5)}."


def _far_harder(
    rows: pa.RecordBatch, corpus: Corpus, model: Contender, usual: pa.RecordBatch, device: str
) -> np.ndarray:
    try:
        bits, usual_bits = model.bits([rows, usual], corpus, device)
    except NotComparable:
        return np.zeros(len(rows), bool)
    sizes, usual_sizes = (np.maximum(corpus.held_out.sizes(some), 1) for some in (rows, usual))
    # Short texts vary so much that the hardest of the usual ones lie far above their mean.
    hardest = np.quantile(usual_bits / usual_sizes, 0.97, weights=usual_sizes, method="inverted_cdf")
    return bits / sizes > max(hardest, FAR_HARDER * usual_bits.sum() / usual_sizes.sum())


def _whole_texts(rows: pa.RecordBatch) -> list[str]:
    """With their prompts."""
    strings = [column for column in rows.columns if pa.types.is_large_string(column.type)]
    return as_numpy(join_rows(*(part for column in strings for part in (column, "\n")))).tolist()


def _deflated(texts: Sequence[str]) -> np.ndarray:
    """For each text: its bits given some of the others, its characters, and its bits by its own letter counts."""
    encoded = [text.encode() for text in texts]
    order = np.random.default_rng(0).permutation(len(texts))
    sizes = np.zeros((3, len(texts)))
    for these, others in ((order[::2], order[1::2]), (order[1::2], order[::2])):
        context = b"".join(encoded[number] for number in others)[:CONTEXT_BYTES]
        given_others = zlib.compressobj(wbits=-15, zdict=context or b" ")
        by_letters = zlib.compressobj(wbits=-15, strategy=zlib.Z_HUFFMAN_ONLY)
        for number in these:
            packers = (given_others.copy(), by_letters.copy())
            bits = [8 * len(packer.compress(encoded[number]) + packer.flush()) for packer in packers]
            sizes[:, number] = bits[0], len(texts[number]), bits[1]
    return sizes
