"""The filters by name, and how they meet documents, passages of very long ones, and chats."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import (
    as_numpy,
    bytes_of,
    join_rows,
    join_runs,
    keep_rows,
    lengths_of,
    offsets_of,
    slices_of,
    strings_from,
)
from lmkiln.data.chats import HOLDING_JSON, chats_from, count_by_chat, dialogues, has_role, turns_of
from lmkiln.data.counts import EXAMPLES_KEPT, add_counts, describe_drops, describe_edits
from lmkiln.data.filter_language import check_languages, is_not_in
from lmkiln.data.filter_pii import mask_json, mask_texts, masked_excerpt, masked_quotation
from lmkiln.data.filter_rules import Faults, Verdict, c4, gopher, loops
from lmkiln.data.readers.interface import ReadCounts
from lmkiln.data.split_rule import content_hashes
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt
from lmkiln.store.artifact import Counts

if TYPE_CHECKING:
    from lmkiln.data.cleaning import Cleaned

# About the 100,000 words at which Gopher's rules end. A longer document is judged in passages like web pages.
LONGEST_WHOLE_BYTES = 600_000
PASSAGE_BYTES = 8192
SHORTEST_PASSAGE_BYTES = 2048
BYTES_AT_ONCE = 4 << 20
MASKING = "pii"


@dataclass(frozen=True)
class Filter:
    on_documents: Callable[[pa.Array], Verdict]
    on_chats: Callable[[pa.Array, np.ndarray], Faults] | None = None
    """Is also told which chats are examples of what not to say."""


def _looping_answers(chats: pa.Array, is_undesirable: np.ndarray) -> Faults:
    """A short answer, or one of numbers or code, is no fault."""
    roles, contents, lengths = turns_of(chats)
    is_faulty = has_role(roles, ["assistant"])
    is_faulty[is_faulty] = loops(contents.filter(is_faulty))
    return {"an answer that repeats itself": (count_by_chat(is_faulty, lengths) > 0) & ~is_undesirable}


def _language(*codes: str) -> Filter:
    check_languages(codes)
    reason = f"not {' or '.join(codes)}"
    return Filter(
        lambda texts: Verdict({reason: is_not_in(codes, texts)}),
        # Code and numbers leave the model in doubt about many a good chat.
        lambda chats, _: {reason: is_not_in(codes, dialogues(chats), needs_proof=True)},
    )


# Each is given what follows the colon in its name. `pii` drops nothing, and masks what the others have left.
FILTERS: dict[str, Callable[..., Filter]] = {
    "gopher": partial(Filter, gopher, _looping_answers),
    "c4": partial(Filter, c4),
    "language": _language,
}


class RowFilter:
    def __init__(self, names: Sequence[str], columns: Sequence[str] = ()) -> None:
        parsed = (name.replace(":", "+").split("+") for name in names if name != MASKING)
        self._filters = [(name, FILTERS[name](*arguments)) for name, *arguments in parsed]
        self._columns, self._masks = columns, MASKING in names
        self.excerpt = masked_excerpt if self._masks else excerpt

    def apply(self, left: "Cleaned") -> None:
        for name, each in self._filters:
            before = lengths_of(left.text).sum()
            if left.rows.chats is not None:
                _filter_chats(left, name, each)
            elif len(left.text):
                _filter_documents(left, name, each)
            add_counts(left.counts, {"filter_bytes": {name: {"in": before, "out": lengths_of(left.text).sum()}}})
        if self._masks:
            _mask(left, self._columns)

    def screened(self, reading: ReadCounts) -> ReadCounts:
        """The readers quote what they pass over, such as the title above a table."""
        for tally in reading.get("passed_over", {}).values() if self._masks else ():
            tally["examples"] = list(map(masked_quotation, tally["examples"]))
        return reading


def refuse_emptying(counts: Counts, source: str) -> None:
    for name, sizes in counts.get("filter_bytes", {}).items():
        if sizes["in"] and not sizes["out"]:
            problem = f"The filter {name} left nothing of {source}. Take it out of data.filters, or check the data."
            raise KilnError("\n".join([problem, *describe_drops(counts), *describe_edits(counts)]))


def _filter_chats(left: "Cleaned", name: str, rules: Filter) -> None:
    """A pair is judged by its chosen side, since the other is meant to be bad."""
    if not rules.on_chats:
        _note(left, f"{name} is for web pages, and passed over chats", len(left.text), iter(()))
        return
    assert left.rows.chats is not None and left.rows.labels is not None
    is_undesirable = ~as_numpy(left.rows.labels.fill_null(True))[left.indices]
    _drop(left, name, rules.on_chats(left.rows.chats.take(left.indices), is_undesirable))


def _filter_documents(left: "Cleaned", name: str, rules: Filter) -> None:
    is_long = left.is_piece | (lengths_of(left.text) > LONGEST_WHOLE_BYTES)
    texts, owners = _passages(left.text, is_long)
    faults: Faults = {}
    kept = []
    for some in slices_of(lengths_of(texts), BYTES_AT_ONCE):
        verdict, is_kept = rules.on_documents(texts[some]), np.ones(some.stop - some.start, bool)
        for reason, applies in verdict.faults.items():
            faults.setdefault(reason, np.zeros(len(texts), bool))[some] = applies & is_kept
            is_kept &= ~applies
        for reason, (indices, lines) in verdict.removed.items():
            # What a dropped text would have lost is of no interest, unless none is left.
            shown = is_kept[indices] | ~is_kept.any()
            _note_removed(left, f"{name} removed lines ({reason})", owners[some][indices[shown]], lines.filter(shown))
        kept.append(
            texts[some] if verdict.texts is None else _with_line_ends(verdict.texts, texts[some], is_long[owners[some]])
        )
    texts = pa.concat_arrays(kept)
    for reason, applies in faults.items():
        if (is_removed := applies & is_long[owners]).any():
            _note_removed(left, f"{name} removed passages ({reason})", owners[is_removed], texts.filter(is_removed))
            texts = pc.if_else(is_removed, pa.scalar("", texts.type), texts)
    starts = np.searchsorted(owners, np.arange(len(is_long)))
    left.text = join_runs(texts, starts)
    whole = {reason: applies[starts] & ~is_long for reason, applies in faults.items()}
    _drop(left, name, whole | {"all its passages": (lengths_of(left.text) == 0) & ~left.is_piece})


def _passages(texts: pa.Array, is_long: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """And the index of each one's text. A line's content says if a passage ends there, so an edit moves no other."""
    data, borders = bytes_of(texts), offsets_of(texts)
    starts = [[start] for start in borders[:-1].tolist()]
    for index in np.flatnonzero(is_long):
        start, stop = borders[index : index + 2]
        ends = np.append(start, np.flatnonzero(data[start:stop] == ord("\n")) + start + 1)
        is_cut = (content_hashes(strings_from(data, ends)) % PASSAGE_BYTES).astype(np.int64) < np.diff(ends)
        for cut in ends[1:][is_cut].tolist():
            if min(cut - starts[index][-1], stop - cut) >= SHORTEST_PASSAGE_BYTES:
                starts[index].append(cut)
    offsets = np.array([*(start for own in starts for start in own), borders[-1]])
    return strings_from(data, offsets), np.repeat(np.arange(len(texts)), list(map(len, starts)))


def _with_line_ends(edited: pa.Array, texts: pa.Array, is_passage: np.ndarray) -> pa.Array:
    """A passage that was trimmed must not run into the next."""
    ended = is_passage & as_numpy(pc.ends_with(texts, "\n"))
    return pc.if_else(ended, join_rows(edited, "\n"), edited) if ended.any() else edited


def _drop(left: "Cleaned", name: str, faults: Faults) -> None:
    remaining = np.arange(len(left.text))
    for reason, applies in faults.items():
        left.drop(applies[remaining], f"{name}: {reason}")
        remaining = remaining[~applies[remaining]]


def _note_removed(left: "Cleaned", what: str, indices: np.ndarray, texts: pa.Array) -> None:
    found = zip(indices, texts, strict=True)
    examples = (f"{left.excerpt(text.as_py())} in the document at {left.place(index)}" for index, text in found)
    _note(left, what, len(indices), examples)


def _note(left: "Cleaned", what: str, count: int, examples: Iterator[str]) -> None:
    if count:
        wanted = EXAMPLES_KEPT - len(left.counts.get("edited", {}).get(what, {}).get("examples", ()))
        add_counts(left.counts, {"edited": {what: {"count": count, "examples": list(islice(examples, wanted))}}})


def _mask(left: "Cleaned", columns: Sequence[str]) -> None:
    def masked(
        texts: pa.Array, rows: np.ndarray, is_chosen: np.ndarray, mask: Callable[..., pa.Array] = mask_texts
    ) -> pa.Array:
        """`rows` holds the row of each text."""
        chosen = np.flatnonzero(is_chosen := is_chosen & np.isin(rows, left.indices))

        def tell(kind: str, index: int, count: int, line: str) -> None:
            examples = (f"{left.rows.place(rows[chosen[index]])}: {left.excerpt(each)}" for each in [line])
            _note(left, f"{MASKING} masked {kind}", count, examples)

        result = mask(keep_rows(texts, is_chosen), tell)
        return result if is_chosen.all() else pc.replace_with_mask(texts, is_chosen, result)

    def masked_chats(chats: pa.Array) -> pa.Array:
        roles, contents, lengths = turns_of(chats)
        rows, is_json = np.repeat(np.arange(len(chats)), lengths), has_role(roles, HOLDING_JSON)
        contents = masked(contents, rows, is_json & ~has_role(roles, ["links"]), mask_json)
        return chats_from(roles, masked(contents, rows, ~is_json), lengths)

    if left.rows.chats is not None:
        chats, rejected = masked_chats(left.rows.chats), left.rows.rejected
        rejected = None if rejected is None else masked_chats(rejected)
        left.rows = replace(left.rows, chats=chats, rejected=rejected)
        left.text = dialogues(chats, rejected).take(left.indices)
        return
    left.text, rows = masked(left.text, left.indices, np.ones(len(left.text), bool)), np.arange(len(left.rows.text))
    cells = {name: masked(left.rows.columns[name].cast(pa.large_string()), rows, rows >= 0) for name in columns}
    left.rows = replace(left.rows, columns=left.rows.columns | cells)
