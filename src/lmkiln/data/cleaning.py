"""Runs the cleaners and filters over rows as they are read, and accounts for each document that they drop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, bytes_of, join_rows, keep_rows, lengths_of
from lmkiln.data.chats import (
    HOLDING_JSON,
    LEARNED,
    PLAIN,
    chats_from,
    count_by_chat,
    dialogues,
    has_role,
    transcripts,
    turns_of,
)
from lmkiln.data.cleaners import CLEANERS, OwnFunction, TextFunction, describe_failure, find_own_function
from lmkiln.data.counts import add_counts, drop_counts
from lmkiln.data.filters import RowFilter
from lmkiln.data.readers.interface import RowFunction, Rows
from lmkiln.recipe.data import Preparation
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt
from lmkiln.store.artifact import Counts
from lmkiln.store.stage import KEYED_IF_SET


@dataclass(frozen=True)
class Cleaning:
    cleaners: tuple[str | OwnFunction, ...] = ()
    min_chars: int = 0
    max_chars: int | None = None
    map: OwnFunction | None = field(default=None, metadata=KEYED_IF_SET)
    filters: tuple[str, ...] = field(default=(), metadata=KEYED_IF_SET)

    def load_map(self) -> RowFunction | None:
        return self.map.load() if self.map else None

    @property
    def runs_python(self) -> bool:
        """Whether it holds the interpreter's lock, so that only more processes make it faster."""
        steps = (*self.cleaners, self.map)
        return bool(self.filters) or any(each == "ftfy" or isinstance(each, OwnFunction) for each in steps)


def resolve_cleaning(settings: Preparation) -> Cleaning:
    cleaners = tuple(name if name in CLEANERS else find_own_function("data.clean", name) for name in settings.clean)
    own_map = find_own_function("data.map", settings.map) if settings.map else None
    return Cleaning(cleaners, settings.min_chars, settings.max_chars, own_map, tuple(settings.filters))


@dataclass
class Cleaned:
    """What is left of some rows. Where a text does not both open and close its document, it is a piece of one."""

    rows: Rows
    text: pa.Array
    indices: np.ndarray
    counts: Counts
    excerpt: Callable[[str], str] = excerpt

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
            return f"{self.place(index)}: {self.excerpt(self.rows.text[self.indices[index]].as_py() or '')}"

        add_counts(self.counts, drop_counts(reason, np.flatnonzero(unwanted & self.opens), describe))
        self.text, self.indices = keep_rows(self.text, ~unwanted), self.indices[~unwanted]


class RowCleaner:
    def __init__(self, cleaning: Cleaning, columns: Sequence[str] = ()) -> None:
        """`columns` are those that reach the model beside the text."""
        self._cleaning, self.filter = cleaning, RowFilter(cleaning.filters, columns)
        self._own = {cleaner: cleaner.load() for cleaner in cleaning.cleaners if isinstance(cleaner, OwnFunction)}

    def clean(self, rows: Rows, counts: Counts) -> Cleaned:
        text = rows.text.fill_null("") if rows.text.null_count else rows.text
        left = Cleaned(rows, text, np.arange(len(text)), counts, self.filter.excerpt)
        add_counts(counts, {"documents_in": left.opens.sum()})
        if rows.chats is None:
            self._clean_texts(left)
        else:
            add_counts(counts, _count_chats(rows))
            self._clean_chats(left)
        refuse_mixture(counts, [f"The kind changes at {rows.place(0)}."])
        self.filter.apply(left)
        _keep_pieces_apart(left)
        _drop_ties(left)
        _drop_by_length(left, self._cleaning)
        return left

    def _clean_texts(self, left: Cleaned) -> None:
        _drop_blank(left, "empty")
        _keep_pieces_apart(left)
        for cleaner in self._cleaning.cleaners:
            left.text = self._apply(cleaner, left)
            if isinstance(cleaner, OwnFunction):
                left.drop(as_numpy(left.text.is_null()), f"refused by {cleaner.function}")
            _keep_pieces_apart(left)
        _drop_blank(left, "empty after cleaning")

    def _clean_chats(self, left: Cleaned) -> None:
        chats = self._cleaned_side(left, left.rows.chats)
        rejected = None if left.rows.rejected is None else self._cleaned_side(left, left.rows.rejected)
        left.rows = replace(left.rows, chats=chats, rejected=rejected)
        left.text = dialogues(chats, rejected).take(left.indices)

    def _cleaned_side(self, left: Cleaned, chats: pa.Array) -> pa.Array:
        """Each message is cleaned on its own, but a row stays or goes as a whole. Tools and calls stay as they are."""
        roles, contents, lengths = turns_of(chats)

        def drop_chats(is_unwanted: np.ndarray, reason: str) -> None:
            left.drop(count_by_chat(is_unwanted, lengths)[left.indices] > 0, reason)

        left.drop(count_by_chat(has_role(roles, LEARNED), lengths)[left.indices] == 0, "no answer marked for learning")
        follows_links = np.roll(has_role(roles, ["links"]), 1)
        needs_words = has_role(roles, ["assistant"]) & ~follows_links
        drop_chats(_is_blank(contents) & needs_words, "an empty answer")
        is_text = ~has_role(roles, HOLDING_JSON) & ~(follows_links & _is_blank(contents))
        owners = np.repeat(np.arange(len(chats)), lengths)[is_text]
        for cleaner in self._cleaning.cleaners:
            texts = Rows(contents.filter(is_text), lambda turn: left.rows.place(owners[turn]))
            results = self._apply(cleaner, Cleaned(texts, texts.text, np.arange(len(owners)), {}))
            contents = pc.replace_with_mask(contents, is_text, results)
            if isinstance(cleaner, OwnFunction):
                drop_chats(as_numpy(contents.is_null()), f"refused by {cleaner.function}")
            contents = contents.fill_null("")
        drop_chats(_is_blank(contents) & needs_words, "an empty answer after cleaning")
        return chats_from(roles, contents, lengths)

    def _apply(self, cleaner: str | OwnFunction, left: Cleaned) -> pa.Array:
        if isinstance(cleaner, OwnFunction):
            return _apply_own(left, self._own[cleaner], cleaner.function)
        return CLEANERS[cleaner](left.text)


def _count_chats(rows: Rows) -> Counts:
    assert rows.chats is not None and rows.labels is not None
    roles = turns_of(rows.chats)[0].value_counts().to_pylist()
    return {
        "chats": len(rows.chats),
        "pairs": len(rows.rejected or ()),
        "labelled": len(rows.labels) - rows.labels.null_count,
        "undesirable": rows.labels.false_count,
        "entries": {each["values"]: each["counts"] for each in roles if each["values"] not in PLAIN},
    }


def refuse_mixture(counts: Counts, findings: Sequence[str]) -> None:
    """Labels that are all true say nothing, so such chats go with any others."""
    mixtures = {"chats and plain text": "chats", "pairs and single chats": "pairs"}
    if counts.get("undesirable"):
        mixtures["chats that are labelled true or false and chats without a label"] = "labelled"
    for kinds, name in mixtures.items():
        if 0 < counts.get(name, 0) < counts["documents_in"]:
            share = f"{counts[name]:,} of {counts['documents_in']:,} rows so far are of the first kind"
            problem = f"The data mixes {kinds}: {share}. Narrow the source to one kind, as with *.jsonl or data.map."
            raise KilnError("\n".join([problem, *findings]))


def _is_blank(texts: pa.Array) -> np.ndarray:
    return (lengths_of(texts) == 0) | as_numpy(pc.utf8_is_space(texts))


def _drop_blank(left: Cleaned, reason: str) -> None:
    left.drop(_is_blank(left.text) & ~left.is_piece, reason)


def _drop_ties(left: Cleaned) -> None:
    if left.rows.rejected is not None:
        is_same = as_numpy(pc.equal(transcripts(left.rows.chats, "\x1f"), transcripts(left.rows.rejected, "\x1f")))
        left.drop(is_same[left.indices], "the same answer chosen and rejected")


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
