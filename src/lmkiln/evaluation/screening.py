"""Looks at the text that is new since the champion, so that garbage is neither trained on unattended nor wins the gate.

No kind of garbage is known by name. Text is suspect by how it compares with the champion's own.
"""

import random
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
from rich.filesize import decimal

from lmkiln.data.arrays import join_rows, lengths_of
from lmkiln.data.chats import feedback_of
from lmkiln.data.documents import read_documents
from lmkiln.data.fingerprints import MOSTLY
from lmkiln.data.holdout import PLACE, bounded_sample, has_good_answer, matching
from lmkiln.data.rereading import Corpus
from lmkiln.data.split_rule import draws, scramble
from lmkiln.evaluation.comparison import CONFIDENCE, NotComparable
from lmkiln.evaluation.data_record import DataRecord
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.runtime.formatting import listed, shortened

MOST_LOST = 0.5
MOST_SUSPECT = 0.1
LOOKED_AT_BYTES = 2 << 20
# What deflate can refer back to.
CONTEXT_BYTES = 32 << 10
# In bits per character under deflate, prose takes about 3, source code 2, and a repeated banner under 1.
REPETITIVE_BITS = 1.6
REPETITIVE_SHARE = 0.5
NUMBER = re.compile(r"\d[\da-fA-F]*")
# Of what a text's letter counts alone would take. Prose takes about 0.7, and base64 or random numbers 1.
NOISE_SHARE = 0.95
# A word's neighbour tells nothing in fewer words, or where the corpus knows under this share of them.
FEWEST_WORDS, KNOWN_WORDS = 40, 0.7
# By how much more often pairs of words are known than those of the same words shuffled. Prose has about 0.2.
LEAST_USUAL_ORDER, ORDER_SHARE = 0.1, 0.3
FAR_HARDER = 1.5


@dataclass(frozen=True)
class Suspects:
    rows: pa.RecordBatch
    faults: dict[str, np.ndarray]
    """Each in words, with the rows that have it."""

    @property
    def marks(self) -> np.ndarray:
        return np.any(list(self.faults.values()), axis=0)

    @property
    def share(self) -> float:
        return float(np.average(self.marks, weights=lengths_of(self.rows["text"])))


class Screening:
    """A corpus beside that of the champion."""

    def __init__(self, corpus: Corpus, champion: DataRecord) -> None:
        self.corpus, self.champion = corpus, champion
        # Of both splits. A text stands in it as often as its copies make likely.
        self.new: pa.RecordBatch | None = None
        self._trained: list[str] = []
        passed, old_bytes, new_bytes = 0, 0, 0
        for batch in read_documents(corpus.held_out.documents):
            numbers = np.arange(passed, passed := passed + len(batch), dtype=np.uint64)
            if len(places := np.flatnonzero(draws(numbers, 0, "screening") < LOOKED_AT_BYTES / corpus.text_bytes)):
                rows = _hashed_by_place(corpus.held_out.as_scored(batch, places), passed)
                shares, sizes = matching(rows, [champion.trained, champion.held_out]), lengths_of(rows["text"])
                new_bytes += int(sizes[shares <= MOSTLY].sum())
                old_bytes += int(sizes[shares > MOSTLY].sum())
                self.new = bounded_sample(filter(None, [self.new, rows.filter(shares <= MOSTLY)]))
                self._trained += _whole_texts(rows.filter(champion.trained.holds(rows)))
        self.new_share = new_bytes / max(old_bytes + new_bytes, 1)

    def reason_to_hold(self, model: ScoredModel, device: str) -> str | None:
        """Why a run that nobody watches should not train on this corpus. `model` is the champion."""
        before, now = self.champion.text_bytes, self.corpus.text_bytes
        if now < MOST_LOST * before:
            present = set(self.corpus.files.values())
            affected = [name for name, checksum in self.champion.files.items() if checksum not in present]
            files = listed(affected or list(self.corpus.files), 5)
            return f"The text has shrunk from {decimal(before)} to {decimal(now)}. Changed or gone: {files}."
        if self.new_share <= MOST_SUSPECT or not self.new:
            return None
        # A tenth of the corpus, or most of what is new.
        found, most = self.junk_in(self.new), min(MOST_SUSPECT / self.new_share, 0.5)
        if found.share <= most:
            found.faults["is far harder for the champion than its own text"] = self._far_harder(self.new, model, device)
        if found.share <= most:
            return None
        return f"About {self.new_share * found.share:.0%} of the text is new and {self.describe(found)}."

    def reversed_preferences(self, model: ScoredModel, base: ScoredModel, device: str) -> str | None:
        """Swapped columns or labels leave the text as it was. But the champion then ranks most rows the wrong way."""
        if feedback_of(self.champion.sample) == "none":
            return None
        new = self.new if self.new_share > MOST_SUSPECT else None
        for which, rows in (("new", new), ("held-out", self.corpus.held_out.sample())):
            found = model.preferences(rows, base, device)
            if found and found.is_above_zero(0.5 - found.right, CONFIDENCE):
                usual = model.preferences(self.champion.sample, base, device)
                if usual and usual.accuracy > 0.5:
                    files = [file.name for file in self.corpus.changed_files(self.champion.files)]
                    return (
                        f"The champion ranks {found.accuracy:.0%} of the {which} rows right, and {usual.accuracy:.0%} "
                        "of its own. Good and bad answers may have been swapped in "
                        f"{shortened(listed(files or list(self.corpus.files), 5), 500)}."
                    )
        return None

    def junk_in(
        self, rows: pa.RecordBatch, beside: pa.RecordBatch | None = None, usual: pa.RecordBatch | None = None
    ) -> Suspects:
        """Rows with a fault that `usual` text lacks, by default the champion's. They may repeat those `beside` them."""
        usual = usual or self.champion.sample
        # Each is packed among its like. More of them around would make a text seem more repetitive.
        texts = [*_whole_texts(rows), *(_whole_texts(beside) if beside else ())]
        usual_texts = [*_whole_texts(usual), *(self._trained or texts)[: 4 * len(texts)]]
        bits, _, by_letters = _deflated(texts, len(rows))
        usual_bits, _, usual_by_letters = _deflated(usual_texts, len(usual)).sum(axis=1)
        # What machines write differs mostly in its numbers.
        wording, characters, _ = _deflated([NUMBER.sub("0", text) for text in texts], len(rows))
        numberless = [NUMBER.sub("0", text) for text in usual_texts]
        usual_wording, usual_characters, _ = _deflated(numberless, len(usual)).sum(axis=1)
        order, usual_order = (
            np.ma.masked_invalid([*map(self._order, some["text"].to_pylist())]) for some in (rows, usual)
        )
        has_order = usual_order.count() and usual_order.mean() > LEAST_USUAL_ORDER
        faults = {
            "repeats itself": wording / characters
            < min(REPETITIVE_BITS, REPETITIVE_SHARE * usual_wording / usual_characters),
            "is noise": (bits >= NOISE_SHARE * by_letters) & (usual_bits < NOISE_SHARE * usual_by_letters),
            "has its words in no order": order.filled(np.inf) < (ORDER_SHARE * usual_order.mean() if has_order else -2),
        }
        # An answer that is marked as bad may well be junk: that is what it is there to show.
        return Suspects(rows, {fault: marks & has_good_answer(rows) for fault, marks in faults.items()})

    def describe(self, found: Suspects) -> str:
        """The main fault, and the files that have it."""
        fault = max(found.faults, key=lambda fault: lengths_of(found.rows["text"])[found.faults[fault]].sum())
        files = self.corpus.files_with(found.rows.filter(found.faults[fault]), self.champion.files)
        return f"{fault}: {shortened(listed(files, 5), 500)}"

    @cached_property
    def _words_and_pairs(self) -> tuple[set[str], set[tuple[str, str]]]:
        words = " ".join(self._trained).lower().split()
        return set(words), set(pairwise(words))

    def _order(self, text: str) -> float:
        """NaN where it cannot be told, as in another language."""
        words, (known_words, known_pairs) = text.lower().split(), self._words_and_pairs
        if len(words) < FEWEST_WORDS or sum(word in known_words for word in words) < KNOWN_WORDS * len(words):
            return np.nan
        orders = (words, random.Random(0).sample(words, len(words)))
        as_written, shuffled = (sum(pair in known_pairs for pair in pairwise(order)) for order in orders)
        return (as_written - shuffled) / len(words)

    def _far_harder(self, rows: pa.RecordBatch, model: ScoredModel, device: str) -> np.ndarray:
        samples = [rows, self.champion.sample]
        try:
            bits, usual_bits = model.bits(samples, self.corpus, device)
        except NotComparable:
            return np.zeros(len(rows), bool)
        sizes, usual_sizes = (np.maximum(self.corpus.held_out.sizes(some), 1) for some in samples)
        # Short texts vary so much that the hardest of the usual ones lie far above their mean.
        hardest = np.quantile(usual_bits / usual_sizes, 0.97, weights=usual_sizes, method="inverted_cdf")
        return bits / sizes > max(hardest, FAR_HARDER * usual_bits.sum() / usual_sizes.sum())


def _hashed_by_place(rows: pa.RecordBatch, salt: int) -> pa.RecordBatch:
    """By their content, all copies of a text would be sampled or none."""
    hashes = scramble(np.arange(len(rows), dtype=np.uint64) + np.uint64(salt << 24))
    rows = rows.drop_columns([PLACE] * (PLACE in rows.schema.names))
    return rows.set_column(rows.schema.get_field_index("hash"), "hash", pa.array(hashes))


def _whole_texts(rows: pa.RecordBatch) -> list[str]:
    """With their prompts."""
    strings = [column for column in rows.columns if pa.types.is_large_string(column.type)]
    return join_rows(*(part for column in strings for part in (column, "\n"))).to_pylist()


def _deflated(texts: Sequence[str], count: int) -> np.ndarray:
    """For each of the first texts: its bits given some others, its characters, and its bits by letter counts."""
    encoded = [text.encode() for text in texts]
    order = np.random.default_rng(0).permutation(len(texts))
    sizes = np.zeros((3, count))
    for these, others in ((order[::2], order[1::2]), (order[1::2], order[::2])):
        context = b"".join(encoded[number] for number in others)[:CONTEXT_BYTES]
        given_others = zlib.compressobj(wbits=-15, zdict=context or b" ")
        by_letters = zlib.compressobj(wbits=-15, strategy=zlib.Z_HUFFMAN_ONLY)
        for number in these[these < count]:
            packers = (given_others.copy(), by_letters.copy())
            bits = [8 * len(packer.compress(encoded[number]) + packer.flush()) for packer in packers]
            sizes[:, number] = bits[0], len(texts[number]), bits[1]
    return sizes
