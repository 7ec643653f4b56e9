"""From rows of documents to examples: token ids, with the start and end tokens and the span that carries loss."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from lmkiln.data.arrays import as_numpy, bytes_of, join_rows, join_runs, lengths_of, offsets_of, strings_from
from lmkiln.data.chats import LABEL, MESSAGES, REJECTED, chats_of, feedback_of
from lmkiln.data.documents import run_starts
from lmkiln.data.templates import PromptFormat, Values, lacks_opening, opening_id, split_trailing_space
from lmkiln.tokenizer.chat_template import BadChat, bad_chat
from lmkiln.tokenizer.chat_turns import Pieces
from lmkiln.tokenizer.encoder import Encoder


@dataclass(frozen=True)
class Examples:
    """Loss falls on an example's text, from `text_start` up to `text_stop`, and on its last token."""

    first_rows: np.ndarray
    """The row that each begins in. A chat's row may give several."""
    packed: pa.Array
    dtype: np.dtype
    text_start: np.ndarray
    text_stop: np.ndarray
    text_bytes: np.ndarray

    @property
    def ids(self) -> np.ndarray:
        return bytes_of(self.packed).view(self.dtype)

    @property
    def offsets(self) -> np.ndarray:
        return offsets_of(self.packed) // self.dtype.itemsize

    @property
    def text_tokens(self) -> np.ndarray:
        return self.text_stop - self.text_start

    @property
    def desirable(self) -> np.ndarray:
        """False for the rejected one of a pair, and for a label that is false."""
        return np.ones(len(self.packed), bool)

    def each(self) -> list[tuple[np.ndarray, np.ndarray]]:
        ids, mask = self.ids, self.loss_mask()
        return [(ids[start:stop], mask[start:stop]) for start, stop in pairwise(self.offsets.tolist())]

    def in_text(self) -> np.ndarray:
        spans = np.stack([self.text_start, self.text_stop - self.text_start, np.diff(self.offsets) - self.text_stop])
        return np.repeat(np.tile([False, True, False], len(self.packed)), spans.T.ravel())

    def loss_mask(self) -> np.ndarray:
        mask, offsets = self.in_text(), self.offsets
        mask[offsets[1:][np.diff(offsets) > self.text_start] - 1] = True
        return mask


@dataclass(frozen=True)
class ChatExamples(Examples):
    """Loss falls on each answer with its stop token. The first begins at `text_start`, the last ends at `text_stop`."""

    in_answer: np.ndarray
    stop_ids: list[int]
    is_desirable: np.ndarray
    pieces: list[Pieces]
    """With the special tokens that messages spell still hidden."""
    template_uses: Counter[str]

    @property
    def desirable(self) -> np.ndarray:
        return self.is_desirable

    def texts(self, encoder: Encoder) -> list[str]:
        return [encoder.spellings.reveal("".join(pieces)) for pieces in self.pieces]

    @property
    def text_tokens(self) -> np.ndarray:
        return np.add.reduceat(self.in_text(), self.offsets[:-1], dtype=np.int64)

    def in_text(self) -> np.ndarray:
        return self.in_answer & ~np.isin(self.ids, self.stop_ids)

    def loss_mask(self) -> np.ndarray:
        return self.in_answer


def encode_examples(
    batch: pa.RecordBatch, starts: np.ndarray, encoder: Encoder, prompt_format: PromptFormat, in_stream: bool = False
) -> Examples:
    """An example for each start. Its passages are tokenized as one text, so no token shows where they were cut.

    In a stream, a token that both starts and ends documents stands only once between two of them.
    """
    if prompt_format.is_chat:
        return chat_examples(batch, encoder, prompt_format)
    if prompt_format.template:
        return prompted_examples(batch, prompt_format.values_of(batch), encoder, prompt_format)
    texts = join_runs(batch["text"], starts)
    ids, offsets = encoder.encode(texts)
    has_start = encoder.start_id is not None and not (in_stream and encoder.start_id == encoder.end_id)
    opens = as_numpy(batch["opens"])[starts] & has_start
    closes = as_numpy(batch["closes"])[np.append(starts[1:], len(batch)) - 1]
    packed = pack_ids(encoder, ids, offsets, opens, closes)
    return Examples(starts, packed, ids.dtype, opens.astype(int), opens + np.diff(offsets), lengths_of(texts))


def distinct_tokens(ids: np.ndarray, owners: np.ndarray, owner_count: int) -> np.ndarray:
    """How many different ids each owner has."""
    pairs = np.sort(owners.astype(np.int64) << 32 | ids)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] >> 32, minlength=owner_count)


def prompted_examples(batch: pa.RecordBatch, values: Values, encoder: Encoder, prompt_format: PromptFormat) -> Examples:
    before, after = prompt_format.around_text(values)
    before, space = split_trailing_space(before)
    if after and isinstance(after[-1], str):
        after[-1] = after[-1].removesuffix(encoder.end_token)
    texts = join_rows(space, batch["text"])
    ids, offsets, in_text = encoder.encode_framed(before, texts, after)
    opens = lacks_opening(encoder, ids, offsets, in_text)
    text_start, text_stop = _text_spans(offsets, in_text)
    packed = pack_ids(encoder, ids, offsets, opens, np.ones_like(opens))
    return Examples(np.arange(len(batch)), packed, ids.dtype, opens + text_start, opens + text_stop, lengths_of(texts))


def chat_examples(batch: pa.RecordBatch, encoder: Encoder, prompt_format: PromptFormat) -> ChatExamples:
    """A pair gives two, the chosen one first. Any other chat gives several if its template rewrites earlier turns."""
    feedback, template = feedback_of(batch), encoder.chat_template
    sides = [chats_of(batch[name]) for name in (MESSAGES, REJECTED) if name in batch.schema.names]
    chats = [chat for row in zip(*sides, strict=True) for chat in row]
    try:
        found, uses = template.examples(chats)
        counts = np.fromiter(map(len, found), np.int64, len(found))
        if feedback == "pairs" and (counts > 1).any():
            cause = "its two sides differ in several answers, and the template rewrites the earlier ones"
            raise bad_chat(chats, int(counts.argmax()), cause)
    except BadChat as error:
        error.row //= len(sides)
        raise
    numbers = np.repeat(np.arange(len(chats)), counts)
    rows, pieces = numbers // len(sides), [example for examples in found for example in examples]
    desirable = as_numpy(batch[LABEL])[rows] if feedback == "marks" else numbers % len(sides) == 0
    sizes = np.array([len(text.encode()) for text in learned_texts(pieces, encoder)], np.int64)
    ids, offsets, in_answer = encoder.encode_pieces(pieces)
    # Nothing comes before a first token to predict it from.
    in_answer[offsets[:-1]] = False
    positions = np.flatnonzero(in_answer)
    seen = np.searchsorted(positions, offsets)
    starts, stops = positions[seen[:-1]] - offsets[:-1], positions[seen[1:] - 1] + 1 - offsets[:-1]
    packed = strings_from(ids, offsets * ids.itemsize, pa.large_binary())
    stop_ids = prompt_format.stop_ids(encoder)
    return ChatExamples(rows, packed, ids.dtype, starts, stops, sizes, in_answer, stop_ids, desirable, pieces, uses)


def learned_texts(examples: list[Pieces], encoder: Encoder) -> list[str]:
    """Each example's answers, without their end tokens."""
    texts = [pieces[1::2] for pieces in examples]
    for token in encoder.chat_template.stop_tokens:
        texts = [[answer.removesuffix(token) for answer in answers] for answers in texts]
    return [encoder.spellings.reveal("".join(answers)) for answers in texts]


def _text_spans(offsets: np.ndarray, in_text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    positions = np.append(np.flatnonzero(in_text), offsets[-1])
    seen = np.searchsorted(positions, offsets)
    starts = np.minimum(positions[seen[:-1]], offsets[1:]) - offsets[:-1]
    return starts, starts + np.diff(seen)


def pack_ids(encoder: Encoder, ids: np.ndarray, offsets: np.ndarray, opens: np.ndarray, closes: np.ndarray) -> pa.Array:
    """As strings of bytes, which Arrow joins and filters at the speed of a copy."""

    def as_bytes(values: np.ndarray, borders: np.ndarray) -> pa.Array:
        return strings_from(values, borders * ids.itemsize, pa.large_binary())

    def token_where(token: int, wanted: np.ndarray) -> pa.Array:
        return as_bytes(np.full(wanted.sum(), token, ids.dtype), np.append(0, np.cumsum(wanted)))

    return join_rows(
        token_where(opening_id(encoder), opens), as_bytes(ids, offsets), token_where(encoder.end_id, closes)
    )


def varied_rows(
    batch: pa.RecordBatch, encoder: Encoder, prompt_format: PromptFormat, min_unique_tokens: int
) -> pa.RecordBatch:
    """The rows that the tokenize stage keeps."""
    if not min_unique_tokens:
        return batch
    examples = encode_examples(batch, run_starts(batch), encoder, prompt_format)
    dropped = too_repetitive(batch, examples, min_unique_tokens)
    return batch.filter(np.repeat(~dropped, np.diff(examples.first_rows, append=len(batch))))


def document_openers(batch: pa.RecordBatch, examples: Examples) -> np.ndarray:
    """Which examples are the first of a document."""
    return as_numpy(batch["opens"])[examples.first_rows] & (np.diff(examples.first_rows, prepend=-1) > 0)


def too_repetitive(batch: pa.RecordBatch, examples: Examples, min_unique_tokens: int) -> np.ndarray:
    """Which examples belong to a document with too few distinct tokens. One that spans batches always stays."""
    if not min_unique_tokens:
        return np.zeros(len(examples.first_rows), bool)
    opens = document_openers(batch, examples)
    owners = np.cumsum(opens) - opens[0]
    ids = examples.ids[examples.in_text()]
    counts = distinct_tokens(ids, np.repeat(owners, examples.text_tokens), owners[-1] + 1)
    too_few = counts < min_unique_tokens
    too_few[0] &= opens[0]
    too_few[-1] &= batch["closes"][-1].as_py()
    return too_few[owners]
