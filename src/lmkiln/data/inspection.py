"""Documents one by one, as the model will see them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.data.arrays import as_numpy, lengths_of, slices_of
from lmkiln.data.chats import feedback_of
from lmkiln.data.documents import Documents, Part, document_starts, parts_of, run_starts
from lmkiln.data.examples import Examples, chat_examples, encode_examples, varied_rows
from lmkiln.data.templates import PromptFormat, fit_prompt_format
from lmkiln.data.tokenizing import naming_places
from lmkiln.recipe.prompt import Prompt
from lmkiln.tokenizer.encoder import Encoder

View = dict[str, Any]
# Little enough that the first documents appear at once, with any tokenizer.
BYTES_AT_ONCE = 256 << 10


@dataclass(frozen=True)
class KeptDocuments:
    """Those that the tokenize stage keeps. The encoder is needed for chats, and for the distinct-token filter."""

    documents: Documents
    prompt: Prompt | None
    encoder: Encoder | None
    min_unique_tokens: int = 0

    @cached_property
    def prompt_format(self) -> PromptFormat:
        return fit_prompt_format(self.documents, self.prompt)

    def batches(self) -> Iterator[tuple[Part, pa.RecordBatch]]:
        """Small ones, of whole documents in source order."""
        for part in parts_of(self.documents.parts, self.documents.path):
            for batch in part.batches():
                starts = np.append(document_starts(batch), len(batch))
                for some in slices_of(np.add.reduceat(lengths_of(batch["text"]), starts[:-1]), BYTES_AT_ONCE):
                    rows = batch[starts[some.start] : starts[some.stop]]
                    if self.encoder:
                        rows = varied_rows(rows, self.encoder, self.prompt_format, self.min_unique_tokens)
                    if len(rows):
                        yield part, rows


def view_documents(kept: KeptDocuments, with_tokens: bool) -> Iterator[View]:
    """Each document, or passage of a long one, in source order."""
    prompt_format, encoder = kept.prompt_format, kept.encoder
    for part, batch in kept.batches():
        if encoder and prompt_format.is_chat:
            with naming_places(part, batch):
                yield from _view_chats(batch, prompt_format, encoder, with_tokens)
        elif encoder and with_tokens:
            yield from _view_tokens(batch, prompt_format, encoder)
        else:
            yield from _view_texts(batch, prompt_format)


def _view_texts(batch: pa.RecordBatch, prompt_format: PromptFormat) -> list[View]:
    texts = prompt_format.render(batch).to_pylist()
    return [{"text": text, "split": split_name} for text, split_name in zip(texts, _splits(batch), strict=True)]


def _view_chats(
    batch: pa.RecordBatch, prompt_format: PromptFormat, encoder: Encoder, with_tokens: bool
) -> Iterator[View]:
    """One for each example."""
    examples, splits = chat_examples(batch, encoder, prompt_format), _splits(batch)
    each = zip(
        examples.first_rows, examples.texts(encoder), examples.desirable.tolist(), _each_example(examples), strict=True
    )
    for row, text, desirable, (ids, mask) in each:
        verdict = {} if feedback_of(batch) == "none" else {"desirable": desirable}
        yield {
            "text": text,
            "split": splits[row],
            **verdict,
            **({"ids": ids, "loss_mask": mask} if with_tokens else {}),
        }


def _splits(batch: pa.RecordBatch) -> list[str]:
    return np.where(as_numpy(batch["holdout"]), "holdout", "train").tolist()


def _view_tokens(batch: pa.RecordBatch, prompt_format: PromptFormat, encoder: Encoder) -> Iterator[View]:
    """The ids are always those of training. Where a token spans two passages, they are shown as one."""
    starts, texts = run_starts(batch), _view_texts(batch, prompt_format)
    runs = _each_example(encode_examples(batch, starts, encoder, prompt_format))
    passages = _each_example(encode_examples(batch, np.arange(len(batch)), encoder, prompt_format))
    for (ids, mask), (first, stop) in zip(runs, pairwise([*starts, len(batch)]), strict=True):
        for row, end, span in _alignment(ids, [passage for passage, _ in passages[first:stop]]):
            text = "".join(view["text"] for view in texts[first + row : first + end])
            yield {**texts[first], "text": text, "ids": ids[span], "loss_mask": mask[span]}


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
