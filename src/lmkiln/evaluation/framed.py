"""Held-out rows as one model sees them: in its template, its tokens and its context."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lmkiln.batching.examples import Example
from lmkiln.corpus.arrays import as_numpy
from lmkiln.corpus.examples import encode_examples
from lmkiln.corpus.framing import Framing, opening_id
from lmkiln.corpus.messages import MESSAGES, predicted_texts
from lmkiln.evaluation.holdout import windows
from lmkiln.tokenizer.encoder import Encoder


def framed_rows(
    rows: pa.RecordBatch, encoder: Encoder, framing: Framing, context_length: int
) -> tuple[list[list[Example]], list[int]]:
    """Each row's windows, and the bytes that its tokens do not give back.

    Every token is predicted once whatever the context, so that a short one cannot win by being asked less.
    """
    framing = replace(framing, is_chat=MESSAGES in rows.schema.names)
    encoded = encode_examples(rows, np.arange(len(rows)), encoder, framing)
    examples = encoded.each()
    in_text = np.split(encoded.in_text(), encoded.offsets[1:-1])
    texts = [ids[marks] for (ids, _), marks in zip(examples, in_text, strict=True)]
    if framing.template and not framing.is_chat:
        examples = list(map(_ended_if, examples, as_numpy(rows["closes"])))
    lost = [_lost_bytes(text, ids, encoder) for text, ids in zip(predicted_texts(rows).to_pylist(), texts, strict=True)]
    return [list(windows(*example, opening_id(encoder), context_length)) for example in examples], lost


def _ended_if(example: Example, closes: bool) -> Example:
    """A template always adds the end token, but a passage from within a document has none to predict."""
    ids, loss_mask = example
    return example if closes else (ids[:-1], loss_mask[:-1])


def _lost_bytes(text: str, ids: np.ndarray, encoder: Encoder) -> int:
    """Whatever the cause: an unknown token, a dropped character, or one that a normalizer changed."""
    decoded = encoder.decode(ids[ids != encoder.unknown_id])
    if text in decoded:
        return 0
    missing = Counter(text.strip()) - Counter(decoded)
    return sum(len(character.encode()) * count for character, count in missing.items())
