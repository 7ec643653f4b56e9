"""Turns text into the ids that a tokenizer.json gives it, with spelled special tokens as text."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from lmkiln.store.checksums import read_checksum
from lmkiln.tokenizer.columns import Marked, Rows, lengths_to_offsets, replace_rows, string_buffers
from lmkiln.tokenizer.definition import CONFIG_FILE, TOKENIZER_FILE, Definition
from lmkiln.tokenizer.fast_engine import FastEngine, is_supported
from lmkiln.tokenizer.reference_engine import ReferenceEngine
from lmkiln.tokenizer.spellings import Spellings
from lmkiln.tokenizer.sweep import shared_sweep

if TYPE_CHECKING:
    from lmkiln.tokenizer.chat_template import ChatTemplate

# A str is part of the template, and may spell special tokens. An array has a value for each row, which stays text.
Parts = Sequence[str | pa.Array]


class Encoder:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self.vocab_size = definition.vocab_size
        self.dtype = np.dtype(np.uint16 if self.vocab_size <= 2**16 else np.uint32)
        self.special_ids = definition.special_ids
        self.unknown_id = definition.unknown_id
        self.start_id = next(iter(definition.frame()[0]), None)
        self.spellings = Spellings(definition)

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
        return shared_sweep().doubtful_rows(*string_buffers(texts)) if self._fast else np.empty(0, np.int64)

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
