"""Runs the cleaners and filters over rows as they are read, and accounts for each document that they drop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, bytes_of, join_rows, keep_rows, lengths_of
from lmkiln.data.chats import chats_from, count_by_chat, dialogues, turns_of
from lmkiln.data.cleaners import CLEANERS, OwnCleaner, TextFunction, describe_failure, find_own_cleaner
from lmkiln.data.counts import add_counts, drop_counts
from lmkiln.data.readers.reading import Rows
from lmkiln.recipe.data import Preparation
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt
from lmkiln.store.artifact import Counts


@dataclass(frozen=True)
class Cleaning:
    cleaners: tuple[str | OwnCleaner, ...] = ()
    min_chars: int = 0
    max_chars: int | None = None

    @property
    def runs_python(self) -> bool:
        """Whether it holds the interpreter's lock, so that only more processes make it faster."""
        return any(cleaner == "ftfy" or isinstance(cleaner, OwnCleaner) for cleaner in self.cleaners)


def resolve_cleaning(settings: Preparation) -> Cleaning:
    cleaners = tuple(name if name in CLEANERS else find_own_cleaner(name) for name in settings.clean)
    return Cleaning(cleaners, settings.min_chars, settings.max_chars)


@dataclass
class Cleaned:
    """What is left of some rows. Where a text does not both open and close its document, it is a piece of one."""

    rows: Rows
    text: pa.Array
    indices: np.ndarray
    counts: Counts

    @property
    def opens(self) -> np.ndarray:
        return ~((self.indices == 0) & self.rows.continued)

    @property
    def closes(self) -> np.ndarray:
        return ~((self.indices == len(self.rows.text) - 1) & self.rows.continues)

    @property
    def is_piece(self) -> np.ndarray:
        return ~(self.opens & self.closes)

    def place(self, index: int) -> str:
        return self.rows.place(int(self.indices[index]))

    def drop(self, unwanted: np.ndarray, reason: str) -> None:
        def describe(index: int) -> str:
            return f"{self.place(index)}: {excerpt(self.rows.text[self.indices[index]].as_py() or '')}"

        add_counts(self.counts, drop_counts(reason, np.flatnonzero(unwanted & self.opens), describe))
        self.text, self.indices = keep_rows(self.text, ~unwanted), self.indices[~unwanted]


class RowCleaner:
    def __init__(self, cleaning: Cleaning) -> None:
        self._cleaning = cleaning
        self._own = {cleaner: cleaner.load() for cleaner in cleaning.cleaners if isinstance(cleaner, OwnCleaner)}

    def clean(self, rows: Rows, counts: Counts) -> Cleaned:
        text = rows.text.fill_null("") if rows.text.null_count else rows.text
        left = Cleaned(rows, text, np.arange(len(text)), counts)
        add_counts(counts, {"documents_in": left.opens.sum()})
        if rows.chats is None:
            self._clean_texts(left)
        else:
            add_counts(counts, {"chats": len(text)})
            self._clean_chats(left, *turns_of(rows.chats))
        if is_mixture(counts):
            refuse_mixture([f"The kind changes at {rows.place(0)}."])
        _drop_by_length(left, self._cleaning)
        return left

    def _clean_texts(self, left: Cleaned) -> None:
        _drop_blank(left, "empty")
        _keep_pieces_apart(left)
        for cleaner in self._cleaning.cleaners:
            left.text = self._apply(cleaner, left)
            if isinstance(cleaner, OwnCleaner):
                left.drop(as_numpy(left.text.is_null()), f"refused by {cleaner.function}")
            _keep_pieces_apart(left)
        _drop_blank(left, "empty after cleaning")

    def _clean_chats(self, left: Cleaned, roles: pa.Array, contents: pa.Array, lengths: np.ndarray) -> None:
        """Each message is cleaned on its own, but a chat stays or goes as a whole."""

        def drop_chats(is_unwanted: np.ndarray, reason: str) -> None:
            left.drop(count_by_chat(is_unwanted, lengths)[left.indices] > 0, reason)

        owners, is_answer = np.repeat(left.indices, lengths), as_numpy(pc.equal(roles, "assistant"))
        turns = Cleaned(Rows(contents, lambda turn: left.rows.place(owners[turn])), contents, np.arange(len(roles)), {})
        drop_chats(_is_blank(contents) & is_answer, "an empty answer")
        for cleaner in self._cleaning.cleaners:
            results = self._apply(cleaner, turns)
            if isinstance(cleaner, OwnCleaner):
                drop_chats(as_numpy(results.is_null()), f"refused by {cleaner.function}")
            turns.text = results.fill_null("")
        drop_chats(_is_blank(turns.text) & is_answer, "an empty answer after cleaning")
        left.rows = replace(left.rows, chats=chats_from(roles, turns.text, lengths))
        left.text = dialogues(left.rows.chats).take(left.indices)

    def _apply(self, cleaner: str | OwnCleaner, left: Cleaned) -> pa.Array:
        if isinstance(cleaner, OwnCleaner):
            return _apply_own(left, self._own[cleaner], cleaner.function)
        return CLEANERS[cleaner](left.text)


def is_mixture(counts: Counts) -> bool:
    return bool(0 < counts.get("chats", 0) < counts["documents_in"])


def refuse_mixture(findings: Sequence[str]) -> NoReturn:
    problem = "The data mixes chats and plain text. Narrow the source to files of one kind, as with *.jsonl."
    raise KilnError("\n".join([problem, *findings]))


def _is_blank(texts: pa.Array) -> np.ndarray:
    return (lengths_of(texts) == 0) | as_numpy(pc.utf8_is_space(texts))


def _drop_blank(left: Cleaned, reason: str) -> None:
    left.drop(_is_blank(left.text) & ~left.is_piece, reason)


def _drop_by_length(left: Cleaned, cleaning: Cleaning) -> None:
    if cleaning.min_chars:
        too_short = as_numpy(pc.utf8_length(left.text)) < cleaning.min_chars
        left.drop(too_short & ~left.is_piece, "under data.min_chars")
    if cleaning.max_chars:
        too_long = as_numpy(pc.utf8_length(left.text)) > cleaning.max_chars
        left.drop(too_long | left.is_piece, "over data.max_chars")


def _keep_pieces_apart(left: Cleaned) -> None:
    """A cleaner that trims a piece's end must not glue its last word to the next piece's first, nor empty it."""
    needs_space = left.is_piece & (lengths_of(left.text) == 0)
    # A piece that was cut from text without spaces gets none.
    if not left.closes.all() and _ends_in_space(left.rows.text):
        needs_space[-1] |= not _ends_in_space(left.text)
    if needs_space.any():
        left.text = pc.if_else(needs_space, join_rows(left.text, " "), left.text)


def _ends_in_space(texts: pa.Array) -> bool:
    return bytes_of(texts)[-1:].tobytes().isspace()


def _apply_own(left: Cleaned, function: TextFunction, name: str) -> pa.Array:
    results: list[str | None] = []
    for index, (text, is_piece) in enumerate(zip(left.text.to_pylist(), left.is_piece.tolist(), strict=True)):
        try:
            results.append(function(text))
        except Exception as error:
            raise KilnError(f"{left.place(index)}: your cleaner {name} failed. {describe_failure(error)}") from None
        if problem := _problem_with(results[-1], is_piece):
            raise KilnError(f"{left.place(index)}: your cleaner {name} {problem}")
    return pa.array(results, pa.large_string())


def _problem_with(result: object, is_piece: bool) -> str:
    if result is None and is_piece:
        return 'returned None for a piece of a very large document. Return "" to leave the piece out.'
    if not isinstance(result, str | None):
        return f"returned a {type(result).__name__}. Return the text, or None to drop the document."
    return ""
