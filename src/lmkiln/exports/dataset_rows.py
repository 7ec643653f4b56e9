"""The rows of an exported data set: a whole document each, as far as it lies on one side of the holdout."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import as_numpy, join_rows, join_runs, keep_rows
from lmkiln.corpus.documents import column_field, on_side
from lmkiln.corpus.examples import Examples, encode_examples
from lmkiln.corpus.framing import Framing
from lmkiln.corpus.holdout import Side
from lmkiln.corpus.messages import MESSAGES
from lmkiln.corpus.tally import add_counts
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.encoder import Encoder

NO_LOSS = -100
OWN_COLUMNS = ("input_ids", "attention_mask", "labels", "prompt", "text")


@dataclass(frozen=True)
class Spans:
    """For each row, its example and the stretch of all the examples' ids that it holds."""

    owners: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


def dataset_rows(
    batch: pa.RecordBatch, side: Side, encoder: Encoder, framing: Framing, pad_to: int | None, counts: Counts
) -> pa.Table | None:
    if not (chosen := on_side(batch, side)).any():
        return None
    starts = np.flatnonzero(np.diff(np.cumsum(as_numpy(batch["opens"]))[chosen], prepend=-1))
    batch = keep_rows(batch, chosen)
    examples = encode_examples(batch, starts, encoder, framing)
    spans = _spans(examples, pad_to, framing.prompted, counts)
    texts = framing.render(batch, encoder) if framing.is_chat else join_runs(batch["text"], starts)
    return pa.table(
        _token_columns(examples, spans, pad_to, encoder.end_id)
        | {"text": texts.take(spans.owners) if framing.prompted else _row_texts(texts, examples, spans, encoder)}
        | {name: column.take(starts[spans.owners]) for name, column in _prompt_columns(batch, framing).items()}
    )


def _spans(examples: Examples, pad_to: int | None, prompted: bool, counts: Counts) -> Spans:
    starts, lengths = examples.offsets[:-1], np.diff(examples.offsets)
    if not pad_to:
        return Spans(np.arange(len(starts)), starts, lengths)
    if prompted:
        # An example is cut, and so loses its end token: it is never taught to end where it was cut.
        fits = examples.text_start < pad_to
        add_counts(counts, {"cut": (fits & (lengths > pad_to)).sum(), "without_room": (~fits).sum()})
        return Spans(np.flatnonzero(fits), starts[fits], lengths[fits].clip(max=pad_to))
    rows = -(-lengths // pad_to)
    owners = np.repeat(np.arange(len(starts)), rows)
    within = (np.arange(len(owners)) - (np.cumsum(rows) - rows)[owners]) * pad_to
    return Spans(owners, starts[owners] + within, (lengths[owners] - within).clip(max=pad_to))


def _token_columns(examples: Examples, spans: Spans, pad_to: int | None, pad_id: int) -> dict[str, pa.Array]:
    ids, has_loss, offsets = examples.ids.astype(np.int32), examples.loss_mask(), examples.offsets
    is_real = np.ones(len(ids), bool)
    if pad_to:
        is_real = (np.arange(pad_to) < spans.lengths[:, None]).ravel()
        positions = (spans.starts[:, None] + np.arange(pad_to)).ravel() * is_real
        ids, has_loss = np.where(is_real, ids[positions], pad_id), is_real & has_loss[positions]
        offsets = np.arange(len(spans.starts) + 1) * pad_to
    columns = {"input_ids": ids, "attention_mask": is_real.view(np.int8), "labels": np.where(has_loss, ids, NO_LOSS)}
    return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}


def _row_texts(texts: pa.Array, examples: Examples, spans: Spans, encoder: Encoder) -> pa.Array:
    """Where a document continues in the next row, each row's text is decoded from its tokens."""
    is_part = np.bincount(spans.owners)[spans.owners] > 1
    ids, in_text = examples.ids, examples.in_text()
    parts = map(slice, spans.starts[is_part], (spans.starts + spans.lengths)[is_part])
    decoded = pa.array([encoder.decode(ids[part][in_text[part]]) for part in parts], texts.type)
    return pa.concat_arrays([texts, decoded]).take(np.where(is_part, len(texts) + np.cumsum(is_part) - 1, spans.owners))


def _prompt_columns(batch: pa.RecordBatch, framing: Framing) -> dict[str, pa.Array]:
    """The prompt, each placeholder's value, and the scores behind the conditions. For chats, the messages."""
    if framing.is_chat:
        return {MESSAGES: batch[MESSAGES]}
    values = framing.values_of(batch)
    scores = {each.column: batch[column_field(each.column)] for each in framing.conditions.values() if each.thresholds}
    columns = values | {
        f"{name}_score" if name in framing.conditions else name: score for name, score in scores.items()
    }
    prompts = join_rows(*framing.around_text(values)[0], pa.repeat(pa.scalar("", pa.large_string()), len(batch)))
    return {"prompt": prompts} | {f"{name}_" if name in OWN_COLUMNS else name: item for name, item in columns.items()}
