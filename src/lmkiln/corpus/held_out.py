"""The held-out text that models are scored on. It depends on no model and no tokenizer, so scores on it compare."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.corpus.arrays import as_numpy, join_runs, lengths_of, offsets_of
from lmkiln.corpus.documents import holds_chats, on_side, read_documents
from lmkiln.corpus.examples import varied_rows
from lmkiln.corpus.framing import Framing, split_trailing_space
from lmkiln.corpus.holdout import NO_HOLDOUT, Side, content_hashes
from lmkiln.corpus.messages import MESSAGES, turns_of
from lmkiln.corpus.passages import cut_passages
from lmkiln.errors import KilnError
from lmkiln.recipe.prompt import Prompt
from lmkiln.store.artifact import Artifact
from lmkiln.store.checksums import value_checksum
from lmkiln.tokenizer.encoder import load_encoder

SCORED_BYTES = 2**17
# One-word texts would else bring a hundred thousand prompts along.
MOST_ROWS = 4096
# Neighbouring passages are scored as one text, so that a long context counts, but no book fills the sample alone.
JOINED_BYTES = 8192
MOST_CHARACTERS = 2 * JOINED_BYTES
# Of a passage: one more than that of the passage before it, if nothing lies between them.
PLACE = "place"


@dataclass(frozen=True)
class HeldOut:
    documents: Artifact
    prompt: Prompt | None
    min_unique_tokens: int = 0
    tokenizer: Artifact | None = None
    """Needed only to count those tokens."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        batches = read_documents(self.documents)
        if self.min_unique_tokens and self.tokenizer:
            encoder, framing = load_encoder(self.tokenizer.path), Framing(is_chat=holds_chats(self.documents))
            batches = (varied_rows(batch, encoder, framing, self.min_unique_tokens) for batch in batches)
        return rows_on("holdout", batches, prompted=bool(self.prompt))

    def scored_rows(self) -> pa.RecordBatch:
        if (rows := lowest_hashes(self.batches())) is None:
            raise KilnError(NO_HOLDOUT)
        return rows

    def sizes(self, rows: pa.RecordBatch) -> np.ndarray:
        """The bytes of each row that carry loss under this recipe."""
        if MESSAGES in rows.schema.names:
            return np.array([len(answers.encode()) for answers in predicted_texts(rows)])
        before, _ = Framing(self.prompt.template if self.prompt else None).around_text({})
        return lengths_of(rows["text"]) + len(split_trailing_space(before)[1])


def rows_on(side: Side, batches: Iterable[pa.RecordBatch], prompted: bool) -> Iterator[pa.RecordBatch]:
    """Plain text comes in passages whatever the holdout rule, so that what two rules hold out can be matched."""
    for batch in batches:
        if len(places := np.flatnonzero(on_side(batch, side))):
            rows = batch.take(places)
            yield rows if prompted or MESSAGES in rows.schema.names else _passages(rows, places)


def lowest_hashes(batches: Iterable[pa.RecordBatch]) -> pa.RecordBatch | None:
    """A sample of bounded size, in the order of its hashes. None if there are no rows."""
    lowest = None
    for batch in filter(len, batches):
        rows = _joined(batch) if PLACE in batch.schema.names else batch
        rows = _first_rows(rows if lowest is None else pa.concat_batches([lowest, rows]), MOST_ROWS)
        rows = _shortened(rows)
        sizes = sum(lengths_of(column) for column in rows.columns if pa.types.is_large_string(column.type))
        lowest = rows.filter(np.cumsum(sizes) - sizes < SCORED_BYTES)
    return lowest


def rows_checksum(rows: pa.RecordBatch) -> str:
    return value_checksum(rows.to_pydict())


def predicted_texts(rows: pa.RecordBatch) -> list[str]:
    """What a model has to write: the text, or a chat's answers."""
    if MESSAGES not in rows.schema.names:
        return rows["text"].to_pylist()
    roles, contents, lengths = turns_of(rows[MESSAGES])
    answers = pc.if_else(pc.equal(roles, "assistant"), pc.utf8_trim_whitespace(contents), "").to_pylist()
    return ["".join(answers[stop - length : stop]) for stop, length in zip(lengths.cumsum(), lengths, strict=True)]


def _passages(rows: pa.RecordBatch, places: np.ndarray) -> pa.RecordBatch:
    opens, closes = as_numpy(rows["opens"]), as_numpy(rows["closes"])
    passages, owners = cut_passages(rows["text"], is_piece=~(opens & closes))
    is_border = np.diff(owners, prepend=-1, append=-1) != 0
    marks = {"opens": opens[owners] & is_border[:-1], "closes": closes[owners] & is_border[1:]}
    place = np.arange(len(passages)) + places[owners] - owners
    return pa.record_batch({"text": passages, "hash": content_hashes(passages), **marks, PLACE: place})


def _joined(passages: pa.RecordBatch) -> pa.RecordBatch:
    offsets = offsets_of(passages["text"])[:-1]
    begins_run = as_numpy(passages["opens"]) | (np.diff(as_numpy(passages[PLACE]), prepend=-2) != 1)
    stretch = (offsets - np.maximum.accumulate(np.where(begins_run, offsets, 0))) // JOINED_BYTES
    starts = np.flatnonzero(begins_run | (np.diff(stretch, prepend=-1) != 0))
    firsts, lasts = passages.take(starts), passages.take(np.append(starts[1:], len(passages)) - 1)
    texts = join_runs(passages["text"], starts)
    return pa.record_batch({"text": texts, "hash": firsts["hash"], "opens": firsts["opens"], "closes": lasts["closes"]})


def _first_rows(rows: pa.RecordBatch, count: int) -> pa.RecordBatch:
    return rows.take(np.argsort(as_numpy(rows["hash"]), kind="stable")[:count])


def _shortened(rows: pa.RecordBatch) -> pa.RecordBatch:
    texts = pc.utf8_slice_codeunits(rows["text"], 0, MOST_CHARACTERS)
    closes = as_numpy(rows["closes"]) & (lengths_of(texts) == lengths_of(rows["text"]))
    return pa.record_batch(dict(zip(rows.schema.names, rows.columns, strict=True)) | {"text": texts, "closes": closes})
