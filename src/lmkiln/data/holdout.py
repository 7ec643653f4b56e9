"""The held-out text that models are scored on. It depends on no model and no tokenizer, so scores on it compare."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, join_runs, lengths_of, offsets_of
from lmkiln.data.chats import LABEL, MESSAGES, feedback_of, predicted_texts
from lmkiln.data.counts import add_counts
from lmkiln.data.documents import Documents, holds_chats, in_split, read_documents
from lmkiln.data.examples import varied_rows
from lmkiln.data.fingerprints import Fingerprint, fingerprint_documents
from lmkiln.data.preprocessing import prepare_documents
from lmkiln.data.sampling import lowest_hashes
from lmkiln.data.split_rule import NO_HOLDOUT, SplitName, content_hashes, cut_passages
from lmkiln.data.templates import PromptFormat, split_trailing_space
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.schema import Data
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.source import Source
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import WouldBuild, stage
from lmkiln.tokenizer.encoder import load_encoder

SCORED_BYTES = 2**17
# One-word texts would else bring a hundred thousand prompts along.
MOST_ROWS = 4096
# A pair or a label is one observation however long it is, and an accuracy needs many.
FEWEST_JUDGEMENTS = 256
# Neighbouring passages are scored as one text, so that a long context counts, but no book fills the sample alone.
JOINED_BYTES = 8192
MOST_CHARACTERS = 2 * JOINED_BYTES
# Of a passage: one more than that of the passage before it, if nothing lies between them.
PLACE = "place"
# Fewer make a poor sample.
FEW_ROWS = 32
A_COPY = 0.9
# The higher ones are for a corpus in which every text has much boilerplate.
MOST_MATCHING = (0.2, 0.5, A_COPY, 0.99)
SAMPLE_FILE = "rows.arrow"
ALL_SEEN = (
    "All of the held-out text is in the training text too, so no score could be trusted. "
    "Remove the copies, or name a data.holdout.source with other text."
)

log = logging.getLogger(__name__)

# Each holds out all that a smaller one does.
WIDER_FRACTIONS = (0.2, 0.4)


@dataclass(frozen=True)
class HeldOut:
    documents: Documents
    prompt: Prompt | None
    min_unique_tokens: int = 0
    tokenizer: Artifact | None = None
    """Needed only to count those tokens."""

    @cached_property
    def fingerprints(self) -> dict[SplitName, Fingerprint]:
        return fingerprint_documents(self.documents, self.prompt.columns if self.prompt else ())

    def batches(self) -> Iterator[pa.RecordBatch]:
        batches = read_documents(self.documents)
        if self.min_unique_tokens and self.tokenizer:
            encoder, prompt_format = (
                load_encoder(self.tokenizer.path),
                PromptFormat(is_chat=holds_chats(self.documents)),
            )
            batches = (varied_rows(batch, encoder, prompt_format, self.min_unique_tokens) for batch in batches)
        for batch in batches:
            if len(places := np.flatnonzero(in_split(batch, "holdout"))):
                yield self.as_scored(batch, places)

    def as_scored(self, batch: pa.RecordBatch, places: np.ndarray) -> pa.RecordBatch:
        """Plain text comes in passages, also where whole books are held out."""
        rows = batch.take(places)
        return rows if self.prompt or MESSAGES in rows.schema.names else _passages(rows, places)

    def sample(self, *seen: Fingerprint) -> pa.RecordBatch | None:
        """Of the text that matches them least. A row that a thinned one cannot judge is a last resort."""
        for most, unknown in product(MOST_MATCHING, [1, 0] if any(each.halvings for each in seen) else [0]):
            rows = bounded_sample(batch.filter(matching(batch, seen, unknown) <= most) for batch in self.batches())
            if len(rows or ()) >= (FEW_ROWS if unknown else 2):
                break
        return rows

    def sizes(self, rows: pa.RecordBatch) -> np.ndarray:
        """The bytes of each row that carry loss under this recipe. A bad answer has none."""
        before, _ = PromptFormat(self.prompt.template if self.prompt else None).around_text({})
        return (lengths_of(predicted_texts(rows)) + len(split_trailing_space(before)[1])) * has_good_answer(rows)


@dataclass(frozen=True, kw_only=True)
class HoldoutSample(Artifact):
    rows: int
    bytes: int
    """Of the whole holdout."""
    seen_bytes: int


@stage("holdout-sample", version=1, result=HoldoutSample)
def holdout_sample(held_out: HeldOut, ancestors: Fingerprint, *, out: Path) -> Counts:
    """What a model of this corpus is scored on. `ancestors` is what its initial weights were trained on."""
    trained, counts = held_out.fingerprints["train"], {"bytes": 0, "seen_bytes": 0}
    for batch in held_out.batches():
        sizes = lengths_of(batch["text"])
        add_counts(
            counts, {"bytes": sizes.sum(), "seen_bytes": sizes[matching(batch, [trained, ancestors]) > A_COPY].sum()}
        )
    if rows := held_out.sample(trained, ancestors):
        write_rows(rows, out / SAMPLE_FILE)
    return counts | {"rows": len(rows or ())}


def sample_rows(sample: HoldoutSample) -> pa.RecordBatch:
    if not sample.rows:
        raise KilnError(ALL_SEEN if sample.bytes else NO_HOLDOUT)
    return read_rows(sample.path / SAMPLE_FILE)


def has_good_answer(rows: pa.RecordBatch) -> np.ndarray:
    """All but the chats whose label is false."""
    return as_numpy(rows[LABEL]) if feedback_of(rows) == "marks" else np.ones(len(rows), bool)


def write_rows(rows: pa.RecordBatch, path: Path) -> None:
    with pa.ipc.new_file(str(path), rows.schema) as writer:
        writer.write_batch(rows)


def read_rows(path: Path) -> pa.RecordBatch:
    return pa.ipc.open_file(path.read_bytes()).get_batch(0)


def plain_rows(texts: Sequence[str]) -> pa.RecordBatch:
    """As passages from within a document."""
    text, no = pa.array(texts, pa.large_string()), np.zeros(len(texts), bool)
    return pa.record_batch({"text": text, "hash": content_hashes(text), "opens": no, "closes": no})


def matching(rows: pa.RecordBatch, fingerprints: Iterable[Fingerprint], unknown: float = np.nan) -> np.ndarray:
    """The largest share of each row that one of them holds."""
    shares = (np.nan_to_num(each.shares(rows), nan=unknown) for each in fingerprints)
    return np.max([np.zeros(len(rows)), *shares], axis=0)


def bounded_sample(batches: Iterable[pa.RecordBatch]) -> pa.RecordBatch | None:
    """As much as a model is scored on. None if there are no rows."""
    whole = (_joined(batch) if PLACE in batch.schema.names else batch for batch in filter(len, batches))
    return lowest_hashes(whole, MOST_ROWS, _within_budget)


def _within_budget(rows: pa.RecordBatch) -> pa.RecordBatch:
    rows = _shortened(rows)
    sizes = sum(lengths_of(column) for column in rows.columns if pa.types.is_large_string(column.type))
    fewest = 0 if feedback_of(rows) == "none" else FEWEST_JUDGEMENTS
    return rows.filter((np.cumsum(sizes) - sizes < SCORED_BYTES) | (np.arange(len(rows)) < fewest))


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


def _shortened(rows: pa.RecordBatch) -> pa.RecordBatch:
    texts = pc.utf8_slice_codeunits(rows["text"], 0, MOST_CHARACTERS)
    closes = as_numpy(rows["closes"]) & (lengths_of(texts) == lengths_of(rows["text"]))
    return pa.record_batch(dict(zip(rows.schema.names, rows.columns, strict=True)) | {"text": texts, "closes": closes})


def documents_to_score(source: Source, holdout: Source | None, data: Data, prompt: Prompt | None) -> Documents:
    """A fraction that the recipe sets stands."""
    documents = prepare_documents(source, holdout, data, prompt)
    # A dry run cannot know yet, and takes the usual case.
    with suppress(WouldBuild):
        for fraction in () if holdout or "fraction" in data.holdout.model_fields_set else WIDER_FRACTIONS:
            if _is_enough(_sampled(documents, prompt)):
                break
            log.info("A holdout of %g has too little unseen text. Taking %g.", data.holdout.fraction, fraction)
            data = data.model_copy(update={"holdout": data.holdout.model_copy(update={"fraction": fraction})})
            documents = prepare_documents(source, holdout, data, prompt)
        if documents.holdout_bytes and not _sampled(documents, prompt).rows:
            raise KilnError(ALL_SEEN)
    return documents


def _sampled(documents: Documents, prompt: Prompt | None) -> HoldoutSample:
    return holdout_sample(HeldOut(documents, prompt), Fingerprint())


def _is_enough(sample: HoldoutSample) -> bool:
    unseen = sample.bytes - sample.seen_bytes
    return unseen > min(sample.seen_bytes, SCORED_BYTES / 8)
