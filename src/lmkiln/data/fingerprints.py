"""Which texts a corpus holds, as hashes of their phrases: blind to white space, letter case and punctuation.

A text has three kinds of phrase: the whole of it, its longer lines, and windows that start where its own bytes say so.
So it is found again alone, as lines of a larger file, and with other line breaks. A large corpus keeps only the hashes
under a ceiling, which is a fair sample.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view
from xxhash import xxh3_128_hexdigest

from lmkiln.data.arrays import bytes_of, join_rows, offsets_of, strings_from
from lmkiln.data.chats import MESSAGES, first_questions, predicted_texts
from lmkiln.data.documents import Documents, Part, column_field, holds_chats, in_split, parts_of
from lmkiln.data.executor import batch_done, map_shards
from lmkiln.data.split_rule import SPLITS, SplitName, content_hashes, scramble
from lmkiln.store.artifact import Composite, Counts
from lmkiln.store.checksums import value_checksum
from lmkiln.store.stage import stage

VERSION = 1
# Some fifty words, or ten notes of a chorale. Shorter windows match by chance in text with a small vocabulary.
WINDOW_BYTES = 256
# A window starts at one byte in 64, but never just after another.
START_BITS, LEAST_GAP = 6, 16
SHORTEST_LINE = 24
# Each doubling of the corpus past this halves the ceiling, so a fingerprint stays under about 20 MB.
WHOLE_UP_TO_BYTES = 64 << 20
MOST_HASHES = 1 << 22
MOSTLY = 0.5

_IS_KEPT = np.isin(np.arange(256), list(b" \t\n\r\v\f.,;:!?'\"-"), invert=True)
_WIDE_SPACES_AND_QUOTES = r"[\x{85}\x{a0}\x{2000}-\x{200b}\x{2010}-\x{201f}\x{2026}-\x{2029}\x{202f}\x{3000}\x{feff}]"
_FACTORS = scramble(np.arange(1, WINDOW_BYTES // 8 + 1, dtype=np.uint64)) | np.uint64(1)


@dataclass(frozen=True, eq=False)
class Fingerprint:
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """Sorted, and each once."""
    halvings: int = 0
    """Of the ceiling."""
    prompt: tuple[str, ...] = ()
    """The fields that are an example's prompt. A text matches only under its own: "yes" answers many questions."""

    @classmethod
    def of(cls, rows: pa.RecordBatch, prompt: Sequence[str] = (), halvings: int = 0) -> Self:
        hashes = [np.empty(0, np.uint64)]
        for phrases in _phrases(rows):
            # Also without the prompt, for rows that lack it.
            hashes += [phrases.hashes, *([phrases.under(_prompt_hashes(rows, prompt))] if prompt else [])]
        return cls(_distinct(hashes, halvings), halvings, tuple(prompt))

    @classmethod
    def read(cls, path: Path) -> Self:
        with np.load(path) as saved:
            return cls(saved["hashes"], int(saved["halvings"]), tuple(saved["prompt"].tolist()))

    def save(self, path: Path) -> None:
        np.savez(path, hashes=self.hashes, halvings=self.halvings, prompt=np.array(self.prompt, str))

    @cached_property
    def checksum(self) -> str:
        return value_checksum([xxh3_128_hexdigest(self.hashes.tobytes()), self.halvings, self.prompt])

    def __or__(self, other: Self) -> Self:
        if not (len(self.hashes) and len(other.hashes)):
            return self if len(self.hashes) else other
        halvings = max(self.halvings, other.halvings)
        hashes = _distinct([self.hashes, other.hashes], halvings)
        while len(hashes) > MOST_HASHES:
            hashes = _distinct([hashes], halvings := halvings + 1)
        # Plain text answers no prompt, so it does not make every "yes" a match.
        prompts = {self.prompt, other.prompt} - {()}
        return type(self)(hashes, halvings, prompts.pop() if len(prompts) == 1 else ())

    def holds(self, rows: pa.RecordBatch) -> np.ndarray:
        """Which rows mostly match."""
        return self.shares(rows) > MOSTLY

    def lacks(self, rows: pa.RecordBatch) -> np.ndarray:
        """Which rows mostly do not. One with no phrase under the ceiling is neither held nor lacked."""
        return self.shares(rows) <= MOSTLY

    def shares(self, rows: pa.RecordBatch) -> np.ndarray:
        """How much of each row matches, or NaN."""
        if not len(self.hashes):
            return np.zeros(len(rows))
        has_prompt = self.prompt and set(self.prompt) <= set(rows.schema.names)
        shares = np.full(len(rows), np.nan)
        for phrases in _phrases(rows):
            hashes = phrases.under(_prompt_hashes(rows, self.prompt)) if has_prompt else phrases.hashes
            is_known = self.hashes[np.searchsorted(self.hashes, hashes) % len(self.hashes)] == hashes
            matched, sampled, covered = (
                np.bincount(phrases.owners, phrases.weights * chosen, len(rows))
                for chosen in (is_known, hashes <= _ceiling(self.halvings), True)
            )
            shares = np.fmax(shares, covered * matched / np.where(sampled, sampled, np.nan))
        return shares


def union(fingerprints: Iterable[Fingerprint]) -> Fingerprint:
    return reduce(or_, fingerprints, Fingerprint())


def fingerprint_documents(documents: Documents, columns: Sequence[str]) -> dict[SplitName, Fingerprint]:
    """`columns` are those that the template shows."""
    prompt = [MESSAGES] if holds_chats(documents) else sorted(map(column_field, columns))
    folder = _fingerprinted(documents, prompt).path
    return {split_name: Fingerprint.read(folder / f"{split_name}.npz") for split_name in SPLITS}


@stage("fingerprint", VERSION)
def _fingerprinted(documents: Documents, prompt: list[str], *, out: Path) -> Composite:
    halvings = (documents.text_bytes // WHOLE_UP_TO_BYTES).bit_length()
    calls = [(part, prompt, halvings) for part in parts_of(documents.parts, documents.path)]
    shards = map_shards(fingerprint_shard, calls, "Fingerprinting")
    for split_name in SPLITS:
        hashes = _distinct([np.load(shard.path / f"{split_name}.npy") for shard in shards], halvings)
        Fingerprint(hashes, halvings, tuple(prompt)).save(out / f"{split_name}.npz")
    return Composite({}, tuple(shards))


@stage("fingerprint-shard", VERSION)
def fingerprint_shard(part: Part, prompt: list[str], halvings: int, *, out: Path) -> Counts:
    found: dict[SplitName, list[np.ndarray]] = {split_name: [np.empty(0, np.uint64)] for split_name in SPLITS}
    for batch in part.batches():
        for split_name in SPLITS:
            found[split_name].append(Fingerprint.of(batch.filter(in_split(batch, split_name)), prompt, halvings).hashes)
        batch_done(len(bytes_of(batch["text"])))
    for split_name in SPLITS:
        np.save(out / f"{split_name}.npy", _distinct(found[split_name], halvings))
    return {}


@dataclass(frozen=True)
class _Phrases:
    hashes: np.ndarray
    owners: np.ndarray
    """The row of each."""
    weights: np.ndarray
    """The share of its row that each stands for."""

    def under(self, prompts: np.ndarray) -> np.ndarray:
        return scramble(self.hashes ^ prompts[self.owners])


def _phrases(rows: pa.RecordBatch) -> Iterator[_Phrases]:
    """Of each kind in turn."""
    if not len(rows):
        return
    data, borders, line_ends = normalized(predicted_texts(rows))
    yield _Phrases(content_hashes(strings_from(data, borders)), np.arange(len(rows)), np.ones(len(rows)))

    lines = np.sort(np.concatenate([borders, line_ends]), kind="stable")
    is_long = np.diff(lines) >= SHORTEST_LINE
    owners = np.searchsorted(borders, lines[:-1][is_long], side="right") - 1
    hashes = content_hashes(strings_from(data, lines).view(pa.large_binary()).filter(is_long))
    yield _Phrases(hashes, owners, np.diff(lines)[is_long] / np.diff(borders)[owners])

    if len(data) >= WINDOW_BYTES:
        yield _windows(data, borders)


def _windows(data: np.ndarray, borders: np.ndarray) -> _Phrases:
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    starts = np.flatnonzero((words[:-8] * _FACTORS[0] + words[8:]) * _FACTORS[1] >> (64 - START_BITS) == 1)
    starts = starts[np.diff(starts, prepend=-LEAST_GAP) >= LEAST_GAP]
    owners = np.searchsorted(borders, starts, side="right") - 1
    fits = starts + WINDOW_BYTES <= borders[owners + 1]
    starts, owners = starts[fits], owners[fits]
    windows = sliding_window_view(data, WINDOW_BYTES)[starts].view("<u8")
    hashes = scramble(((windows ^ (windows >> 32)) * _FACTORS).sum(axis=1, dtype=np.uint64))
    return _Phrases(hashes, owners, 1 / np.bincount(owners)[owners])


def normalized(texts: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bytes that count, where each text starts among them, and where each line ends."""
    if bytes_of(texts).max(initial=0) < 128:
        texts = pc.ascii_lower(texts)
    else:
        texts = pc.replace_substring_regex(pc.utf8_lower(texts), _WIDE_SPACES_AND_QUOTES, "")
    data = bytes_of(texts)
    kept = np.flatnonzero(_IS_KEPT[data])
    return data[kept], np.searchsorted(kept, offsets_of(texts)), np.searchsorted(kept, np.flatnonzero(data == 10))


def _prompt_hashes(rows: pa.RecordBatch, fields: Sequence[str]) -> np.ndarray:
    values = (
        first_questions(rows[name]) if name == MESSAGES else rows[name].cast(pa.large_string()) for name in fields
    )
    data, borders, _ = normalized(join_rows(*(part for value in values for part in (value, "\x1f"))))
    return content_hashes(strings_from(data, borders))


def _ceiling(halvings: int) -> np.uint64:
    return np.uint64((2**64 - 1) >> halvings)


def _distinct(hashes: Sequence[np.ndarray], halvings: int) -> np.ndarray:
    ordered = np.sort(np.concatenate([some[some <= _ceiling(halvings)] for some in hashes]))
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]
