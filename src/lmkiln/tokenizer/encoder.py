"""Turns text into the ids that a tokenizer.json gives it, with spelled special tokens as text."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from lmkiln.store.checksums import read_checksum
from lmkiln.tokenizer.definition import CONFIG_FILE, TOKENIZER_FILE, Definition, Json
from lmkiln.tokenizer.fast_engine import FastEngine, is_supported, shared_sweep
from lmkiln.tokenizer.ragged import Marked, Rows, lengths_to_offsets, replace_rows, second_pieces, string_buffers
from lmkiln.tokenizer.special_tokens import add_tokens
from lmkiln.tokenizer.spellings import Spellings

if TYPE_CHECKING:
    from lmkiln.tokenizer.chat_template import ChatTemplate


# The library's results take some 40 times the memory of their text.
BYTES_PER_CALL = 2**21

# A str is part of the template, and may spell special tokens. An array has a value for each row, which stays text.
Parts = Sequence[str | pa.Array]


class ReferenceEngine:
    def __init__(self, definition: Definition, stand_ins: list[Json]) -> None:
        # A post-processor adds nothing here, but may trim spaces off the offsets.
        extended = Definition(definition.spec | {"post_processor": None, "model": dict(definition.spec["model"])})
        first = definition.vocab_size
        add_tokens(extended, [token | {"id": index, "special": False} for index, token in enumerate(stand_ins, first)])
        self._tokenizer = extended.build()
        self._real_ids = np.array([*range(first), *(token["id"] for token in stand_ins)], np.uint32)

    def encode(self, texts: pa.Array) -> Rows:
        ids = [np.empty(0, np.uint32)]
        lengths: list[int] = []
        for batch in _batches(texts):
            encodings = self._tokenizer.encode_batch_fast(batch)
            ids.append(np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32))
            lengths += map(len, encodings)
        return np.concatenate(ids), lengths_to_offsets(lengths)

    def encode_marking(self, rows: pa.Array, heads: pa.Array, texts: pa.Array) -> Marked:
        """Each row begins with its head and its text. Also marks the tokens that hold any of the text."""
        ids, offsets, starts, stops = self._locate(rows)
        first, size = (np.repeat(_characters(part), np.diff(offsets)) for part in (heads, texts))
        return ids, offsets, np.maximum(starts, first) < np.minimum(stops, first + size)

    def encode_pieces(self, rows: pa.Array, pieces: pa.Array) -> Marked:
        """Each row is its pieces joined. Also marks the tokens that hold any of every second piece."""
        ids, offsets, starts, stops = self._locate(rows)
        passed = np.repeat(lengths_to_offsets(_characters(rows))[:-1], np.diff(offsets))
        span_starts, span_stops = second_pieces(pieces, _characters(pieces.flatten()))
        begun, ended = (
            np.searchsorted(span_starts, passed + stops),
            np.searchsorted(span_stops, passed + starts, "right"),
        )
        return ids, offsets, begun > ended

    def _locate(self, rows: pa.Array) -> tuple[np.ndarray, ...]:
        """Also the characters of its row at which each token starts and stops."""
        ids, spans = [np.empty(0, np.uint32)], [np.empty(0, np.int64)]
        lengths: list[int] = []
        for batch in _batches(rows):
            encodings = self._tokenizer.encode_batch(batch)
            ids.append(np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32))
            offsets = chain.from_iterable(encoding.offsets for encoding in encodings)
            spans.append(np.fromiter(chain.from_iterable(offsets), np.int64))
            lengths += map(len, encodings)
        starts, stops = np.concatenate(spans).reshape(-1, 2).T
        return self._real_ids[np.concatenate(ids)], lengths_to_offsets(lengths), starts, stops


def _characters(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.utf8_length(texts))


def _batches(texts: pa.Array) -> Iterator[list[str]]:
    _, offsets = string_buffers(texts)
    starts = np.flatnonzero(np.diff(offsets[:-1] // BYTES_PER_CALL, prepend=-1))
    for start, stop in pairwise([*starts, len(texts)]):
        yield texts[start:stop].to_pylist()


class Encoder:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self.vocab_size = definition.vocab_size
        self.dtype = np.dtype(np.uint16 if self.vocab_size <= 2**16 else np.uint32)
        self.special_ids = definition.special_ids
        self.unknown_id = definition.unknown_id
        self.start_id = next(iter(definition.frame()[0]), None)
        self.spellings = Spellings(definition.added_tokens)

    @property
    def end_token(self) -> str:
        return self._definition.config["eos_token"]

    @property
    def end_id(self) -> int:
        return self.special_ids[self.end_token]

    @cached_property
    def chat_template(self) -> "ChatTemplate":
        from lmkiln.tokenizer.chat_template import ChatTemplate

        return ChatTemplate(self._definition.config, self.spellings)

    def encode(self, texts: pa.Array) -> Rows:
        """The ids of all texts end to end, and the offsets between them. No start or end token is added."""
        ids, offsets = (self._fast or self._reference).encode(texts)
        if len(doubtful := self._doubtful_rows(texts)):
            ids, offsets = replace_rows((ids, offsets), doubtful, self._reference.encode(texts.take(doubtful)))
        return ids.astype(self.dtype, copy=False), offsets

    def encode_framed(self, before: Parts, text: pa.Array, after: Parts = ()) -> Marked:
        """Encode each row's parts as one string. The third array marks the tokens that hold a byte of `text`."""
        heads = self._join(before, len(text))
        return self._marked("encode_marking", self._join([heads, text, *after], len(text)), heads, text)

    def encode_pieces(self, rows: Sequence[Sequence[str]]) -> Marked:
        """Encode each row of a chat template's pieces as one string, marking the tokens of every second piece."""
        spelled = [self.spellings.reveal(self.spellings.with_stand_ins(piece)) for row in rows for piece in row]
        borders = lengths_to_offsets([len(row) for row in rows])
        pieces = pa.LargeListArray.from_arrays(borders, pa.array(spelled, pa.large_string()))
        return self._marked("encode_pieces", pc.binary_join(pieces, pa.scalar("", pa.large_string())), pieces)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self._decoder.decode(np.asarray(ids).tolist(), skip_special_tokens=False)

    def token_text(self, token_id: int) -> str:
        """The token as it reads within a text. Part of a character is shown as the vocabulary spells it."""
        # Decoders drop the space that begins a text, so the token is decoded after a copy of itself.
        text = self.decode([token_id, token_id])[len(self.decode([token_id])) :]
        return str(self._decoder.id_to_token(int(token_id))) if "\N{REPLACEMENT CHARACTER}" in text else text

    @cached_property
    def _fast(self) -> FastEngine | None:
        if is_supported(self._definition) and shared_sweep().agrees_on_ascii:
            return FastEngine(self._definition, list(self.spellings.stand_ins.values()))
        return None

    @cached_property
    def _reference(self) -> ReferenceEngine:
        return ReferenceEngine(self._definition, list(self.spellings.stand_ins.values()))

    @cached_property
    def _decoder(self) -> Tokenizer:
        return self._definition.build()

    def _marked(self, method: str, rows: pa.Array, *parts: pa.Array) -> Marked:
        ids, offsets, marks = getattr(self._fast or self._reference, method)(rows, *parts)
        if len(doubtful := self._doubtful_rows(rows)):
            again = (column.take(doubtful) for column in (rows, *parts))
            new_ids, new_offsets, new_marks = getattr(self._reference, method)(*again)
            marks, _ = replace_rows((marks, offsets), doubtful, (new_marks, new_offsets))
            ids, offsets = replace_rows((ids, offsets), doubtful, (new_ids, new_offsets))
        return ids.astype(self.dtype, copy=False), offsets, marks

    def _doubtful_rows(self, texts: pa.Array) -> np.ndarray:
        if not self._fast:
            return np.empty(0, np.int64)
        buffers = string_buffers(texts)
        return np.union1d(shared_sweep().doubtful_rows(*buffers), self._fast.unsupported_rows(*buffers))

    def _join(self, parts: Parts, count: int) -> pa.Array:
        kind = pa.large_string()
        columns = [
            pa.scalar(self.spellings.with_stand_ins(part), kind) if isinstance(part, str) else part.cast(kind)
            for part in parts
        ]
        nothing = pa.scalar("", kind)
        return pc.binary_join_element_wise(pa.repeat(nothing, count), *columns, nothing)


def load_encoder(folder: Path) -> Encoder:
    """For a tokenizer artifact or an exported model."""
    return _load(folder, *(read_checksum(folder / name) for name in (TOKENIZER_FILE, CONFIG_FILE)))


@lru_cache(maxsize=2)
def _load(folder: Path, *checksums: str) -> Encoder:
    return Encoder(Definition.read(folder))
