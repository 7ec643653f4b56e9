"""Documents one by one, as the model will see them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import as_numpy, lengths_of, slices_of
from lmkiln.corpus.documents import document_starts, read_documents, run_starts
from lmkiln.corpus.examples import Examples, encode_examples, varied_rows
from lmkiln.corpus.framing import Framing, fit_framing
from lmkiln.recipe.prompt import Prompt
from lmkiln.store.artifact import Artifact
from lmkiln.tokenizer.encoder import Encoder

View = dict[str, Any]
# Little enough that the first documents appear at once, with any tokenizer.
BYTES_AT_ONCE = 256 << 10


def view_documents(
    documents: Artifact, prompt: Prompt | None, encoder: Encoder | None, with_tokens: bool, min_unique_tokens: int = 0
) -> Iterator[View]:
    """Each document, or passage of a long one, in source order."""
    framing = fit_framing(documents, prompt)
    for batch in small_batches(documents, framing, encoder, min_unique_tokens):
        yield from (
            _view_tokens(batch, framing, encoder) if encoder and with_tokens else _view_texts(batch, framing, encoder)
        )


def _view_texts(batch: pa.RecordBatch, framing: Framing, encoder: Encoder | None) -> list[View]:
    sides = np.where(as_numpy(batch["holdout"]), "holdout", "train").tolist()
    texts = framing.render(batch, encoder).to_pylist()
    return [{"text": text, "split": side} for text, side in zip(texts, sides, strict=True)]


def _view_tokens(batch: pa.RecordBatch, framing: Framing, encoder: Encoder) -> Iterator[View]:
    """The ids are always those of training. Where a token spans two passages, they are shown as one."""
    starts, texts = run_starts(batch), _view_texts(batch, framing, encoder)
    runs = _each_example(encode_examples(batch, starts, encoder, framing))
    passages = _each_example(encode_examples(batch, np.arange(len(batch)), encoder, framing))
    for (ids, mask), (first, stop) in zip(runs, pairwise([*starts, len(batch)]), strict=True):
        for row, end, span in _alignment(ids, [passage for passage, _ in passages[first:stop]]):
            text = "".join(view["text"] for view in texts[first + row : first + end])
            yield {**texts[first], "text": text, "ids": ids[span], "loss_mask": mask[span]}


def small_batches(
    documents: Artifact, framing: Framing, encoder: Encoder | None, min_unique_tokens: int
) -> Iterator[pa.RecordBatch]:
    """Whole documents in source order. The encoder is needed only for the distinct-token filter."""
    for batch in read_documents(documents):
        starts = np.append(document_starts(batch), len(batch))
        for some in slices_of(np.add.reduceat(lengths_of(batch["text"]), starts[:-1]), BYTES_AT_ONCE):
            rows = batch[starts[some.start] : starts[some.stop]]
            if len(rows := varied_rows(rows, encoder, framing, min_unique_tokens) if encoder else rows):
                yield rows


def _each_example(examples: Examples) -> list[tuple[list[int], list[int]]]:
    return [(ids.tolist(), mask.astype(int).tolist()) for ids, mask in examples.each()]


def _alignment(run: list[int], passages: list[list[int]]) -> Iterator[tuple[int, int, slice]]:
    """Each passage with its span of the run's ids, for as long as they agree. Then all the rest as one."""
    done = 0
    for index, ids in enumerate(passages):
        if index == len(passages) - 1 or run[done : done + len(ids)] != ids:
            yield index, len(passages), slice(done, len(run))
            return
        yield index, index + 1, slice(done, done + len(ids))
        done += len(ids)
