"""From cleaned texts to the rows that are stored: cut into passages, hashed, and each given a split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from lmkiln.data.arrays import as_labels, as_numpy, join_rows, join_runs, keep_rows, lengths_of, offsets_of
from lmkiln.data.chats import LABEL, MESSAGES, REJECTED, feedback_of, prompts, transcripts, verdicts
from lmkiln.data.cleaning import Cleaned
from lmkiln.data.documents import column_field, run_starts
from lmkiln.data.split_rule import SplitName, content_hashes, cut_passages, holdout_draws
from lmkiln.data.templates import UNSEEN, category_indices
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt, listed

# How much of an unfinished document waits for the next rows, at most.
MAX_CARRIED_BYTES = 2 << 20


class AllHeldOut(KilnError):
    """Nothing is left to train on."""


@dataclass(frozen=True)
class SplitRule:
    fraction: float
    seed: int
    group_by: str | None


@dataclass(frozen=True)
class ColumnNeeds:
    """What a prompt needs of the data. Its wording is no part of this, so a new wording reads nothing again."""

    prompted: bool = False
    columns: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    categories: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Each column with the values that it may have; with none, any will do."""

    @property
    def all_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.scores, *(column for column, _ in self.categories)]))


def split_rows(
    cleaned: Iterable[Cleaned], split: SplitRule | SplitName, needs: ColumnNeeds, marked: bool = False
) -> Iterator[pa.RecordBatch]:
    """`split` is a split where the user has brought a holdout. Chats keep their labels if the corpus is `marked`."""
    cleaned = (left for left in cleaned if len(left.text))
    if (first := next(cleaned, None)) is None:
        return iter(())
    cleaned = chain([first], cleaned)
    if isinstance(split, SplitRule) and not split.group_by and not needs.prompted and first.rows.chats is None:
        return _passage_batches(cleaned, split)
    return (_document_batch(left, split, needs, marked) for left in cut_before_whitespace(cleaned))


def cut_before_whitespace(cleaned: Iterable[Cleaned]) -> Iterator[Cleaned]:
    """Move a piece's last line ends to the next piece. Byte-level tokenizers split there anyway, and not after them."""
    waiting = None
    for left in cleaned:
        if waiting:
            _move_whitespace(waiting, left)
            yield waiting
        waiting = None if left.closes[-1] else left
        if not waiting:
            yield left
    if waiting:
        yield waiting


def content_of(batch: pa.RecordBatch, needs: ColumnNeeds) -> pa.Array:
    """What makes an example the same as another: "yes" to two questions is two examples."""
    if MESSAGES in batch.schema.names:
        return join_rows(transcripts(batch[MESSAGES], "\x1f"), verdicts(batch))
    values = [batch[column_field(name)].cast(pa.large_string()) for name in needs.columns]
    return (
        join_rows(*(part for value in values for part in (value, "\x1f")), batch["text"]) if values else batch["text"]
    )


def _move_whitespace(earlier: Cleaned, later: Cleaned) -> None:
    piece = earlier.text[-1].as_py()
    if worded := piece.rstrip():
        earlier.text = pa.concat_arrays([earlier.text[:-1], pa.array([worded], earlier.text.type)])
        later.text = pa.concat_arrays([join_rows(piece[len(worded) :], later.text[:1]), later.text[1:]])


def _document_batch(left: Cleaned, split: SplitRule | SplitName, needs: ColumnNeeds, marked: bool) -> pa.RecordBatch:
    if needs.prompted and left.rows.chats is not None:
        raise KilnError(
            f"{left.place(0)} is a chat, which takes the tokenizer's chat template and no prompt. "
            "Set prompt=null, or put the row's question into prompt.template."
        )
    if needs.prompted and left.is_piece.any():
        raise KilnError(
            f"{left.place(int(left.is_piece.argmax()))} is far too long for an example with a prompt. "
            "Cut the file into documents with data.document=line or data.separator."
        )
    columns = {name: _column(left, name, needs) for name in sorted(needs.all_columns)}
    for name, levels in needs.categories:
        _check_category(left, name, columns[name], levels)
    batch = pa.record_batch({"text": left.text, **{column_field(name): values for name, values in columns.items()}})
    of_chats = {MESSAGES: left.rows.chats, REJECTED: left.rows.rejected, LABEL: left.rows.labels if marked else None}
    for name, column in of_chats.items():
        batch = batch if column is None else batch.append_column(name, column.take(left.indices))
    hashes = content_hashes(content_of(batch, needs))
    if isinstance(split, SplitRule):
        if split.group_by:
            deciding = content_hashes(_groups(left, split.group_by))
        else:
            # The answers to one prompt stay together.
            deciding = hashes if feedback_of(batch) == "none" else content_hashes(prompts(batch[MESSAGES]))
        holdout = holdout_draws(deciding, split.seed) < split.fraction
    else:
        holdout = np.full(len(batch), split == "holdout")
    return _with_marks(batch, hashes, holdout, left.opens, left.closes)


def _passage_batches(cleaned: Iterable[Cleaned], split: SplitRule) -> Iterator[pa.RecordBatch]:
    """An unfinished document's last rows wait for the rest, so neither a cut nor a token shows where reading paused."""
    waiting = None
    for left in cleaned:
        text, opens, closes = left.text, left.opens, left.closes
        if waiting is not None:
            text = join_runs(pa.concat_arrays([waiting["text"], text]), _all_but_first(len(waiting), len(text)))
            opens[0] = waiting["opens"][0].as_py()
        batch = _passage_batch(text, opens, closes, split)
        done = len(batch) if closes[-1] else _first_unsettled(batch)
        waiting = batch[done:] if done < len(batch) else None
        if done:
            yield batch[:done]
    if waiting is not None:
        yield waiting


def _all_but_first(waiting: int, arrived: int) -> np.ndarray:
    return np.append(0, np.arange(waiting + 1, waiting + arrived))


def _first_unsettled(batch: pa.RecordBatch) -> int:
    """The last passage may yet grow and change splits, and so join the run before it."""
    offsets, last = offsets_of(batch["text"]), len(batch) - 1
    run = last if batch["opens"][last].as_py() or not last else int(run_starts(batch[:last])[-1])
    return next(row for row in (run, last, len(batch)) if offsets[-1] - offsets[row] <= MAX_CARRIED_BYTES)


def _passage_batch(text: pa.Array, opens: np.ndarray, closes: np.ndarray, split: SplitRule) -> pa.RecordBatch:
    passages, owners = cut_passages(text, is_piece=~(opens & closes))
    hashes = content_hashes(passages)
    is_border = np.diff(owners, prepend=-1, append=-1) != 0
    return _with_marks(
        pa.record_batch({"text": passages}),
        hashes,
        holdout_draws(hashes, split.seed) < split.fraction,
        opens[owners] & is_border[:-1],
        closes[owners] & is_border[1:],
    )


def _with_marks(batch: pa.RecordBatch, *marks: np.ndarray) -> pa.RecordBatch:
    for name, values in zip(("hash", "holdout", "opens", "closes"), marks, strict=True):
        batch = batch.append_column(name, values)
    return batch


def _kept_values(left: Cleaned, name: str) -> pa.Array:
    keep = np.zeros(len(left.rows.text), bool)
    keep[left.indices] = True
    return keep_rows(left.rows.columns[name], keep)


def _column(left: Cleaned, name: str, needs: ColumnNeeds) -> pa.Array:
    values = _kept_values(left, name)
    if name not in needs.scores:
        return values.cast(pa.large_string()).fill_null("")
    _refuse(left, ~np.isfinite(as_numpy(values)), f"the score {name} is missing, NaN or infinite")
    return values


def _check_category(left: Cleaned, name: str, values: pa.Array, levels: tuple[str, ...]) -> None:
    _refuse(left, lengths_of(as_labels(values)) == 0, f"the category {name} is missing")
    if levels and len(strangers := np.flatnonzero(category_indices(values, levels) == UNSEEN)):
        raise KilnError(
            f"{left.place(strangers[0])}: {name} is {excerpt(str(values[strangers[0]]))}, but its levels are "
            f"{listed(levels, 50)}. Correct the row, or add that level."
        )


def _groups(left: Cleaned, name: str) -> pa.Array:
    groups = as_labels(_kept_values(left, name))
    _refuse(left, lengths_of(groups) == 0, f"{name} is empty, so data.holdout.group_by cannot give it a split")
    return groups


def _refuse(left: Cleaned, is_wrong: np.ndarray, cause: str) -> None:
    if is_wrong.any():
        raise KilnError(f"{left.place(int(is_wrong.argmax()))}: {cause}. Fill it in, or remove the row.")
