"""Encodes a byte-level BPE with gigatoken, and finds the characters at which it would differ from `tokenizers`."""

import json
from functools import cache, cached_property
from itertools import product

import numpy as np
import pyarrow as pa

from lmkiln.tokenizer.byte_level import BYTE_CHARACTERS, byte_level_bpe, spell
from lmkiln.tokenizer.definition import Definition, Json
from lmkiln.tokenizer.ragged import Marked, Rows, lengths_to_offsets, second_pieces, string_buffers

UNSUPPORTED_OPTIONS = ("dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")

# The pattern knows letters, digits, white space and the rest, and treats the space and the apostrophe apart.
NEIGHBOURS = "a1\n! '"
PROBE = "a{0}a 1{0}1 !{0}!\n{0}\n\n. {0} x'{0}s {0}{0}"
UNSWEPT, SAME, DIFFERENT = 0, 1, 2


def is_supported(definition: Definition) -> bool:
    """Only GPT-2's own pipeline: gigatoken accepts more, but passes over the settings that it does not know."""
    model, splitter = definition.spec["model"], definition.spec["pre_tokenizer"] or {}
    return (
        model["type"] == "BPE"
        and not any(model.get(option) for option in UNSUPPORTED_OPTIONS)
        and definition.spec["normalizer"] is None
        and (splitter.get("type"), splitter.get("add_prefix_space"), splitter.get("use_regex"))
        == ("ByteLevel", False, True)
        and all(_is_plain_special(token) for token in definition.added_tokens)
        and _is_plain_vocabulary(model)
    )


class FastEngine:
    def __init__(self, definition: Definition, stand_ins: list[Json]) -> None:
        import gigatoken

        # gigatoken matches every added token that it is told of, so it is told only of the stand-ins.
        self._tokenizer = gigatoken.Tokenizer.from_json(json.dumps(definition.spec | {"added_tokens": stand_ins}))
        self._definition, self._stand_ins = definition, stand_ins

    def encode(self, texts: pa.Array) -> Rows:
        return self.encode_bytes(*string_buffers(texts))

    def encode_bytes(self, data: np.ndarray, offsets: np.ndarray) -> Rows:
        import awkward as ak

        characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
        strings = ak.contents.ListOffsetArray(ak.index.Index64(offsets), characters, parameters={"__array__": "string"})
        encoded = self._tokenizer.encode_batch(ak.Array(strings)).layout
        return np.asarray(encoded.content.data), np.asarray(encoded.offsets.data)

    def encode_marking(self, rows: pa.Array, heads: pa.Array, texts: pa.Array) -> Marked:
        """Each row begins with its head and its text. Also marks the tokens that hold any of the text."""
        ids, offsets = self.encode(rows)
        # The tokens' bytes, end to end, are the rows' bytes.
        borders = lengths_to_offsets(self._token_sizes[ids])
        starts = borders[offsets[:-1]] + np.diff(string_buffers(heads)[1])
        sizes = np.diff(string_buffers(texts)[1])
        return ids, offsets, _touching(borders, starts[sizes > 0], (starts + sizes)[sizes > 0])

    def encode_pieces(self, rows: pa.Array, pieces: pa.Array) -> Marked:
        """Each row is its pieces joined. Also marks the tokens that hold any of every second piece."""
        ids, offsets = self.encode(rows)
        spans = second_pieces(pieces, np.diff(string_buffers(pieces.flatten())[1]))
        return ids, offsets, _touching(lengths_to_offsets(self._token_sizes[ids]), *spans)

    @cached_property
    def _token_sizes(self) -> np.ndarray:
        sizes = np.zeros(self._definition.vocab_size, np.int32)
        for ids in (self._definition.model_ids, {token["content"]: token["id"] for token in self._stand_ins}):
            sizes[list(ids.values())] = list(map(len, ids))
        return sizes


def _touching(borders: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Which tokens hold a byte of a span. No token may lie in two."""
    steps = np.zeros(len(borders), np.int8)
    steps[np.searchsorted(borders, starts, "right") - 1] += 1
    steps[np.searchsorted(borders, stops)] -= 1
    return np.cumsum(steps[:-1], dtype=np.int8).view(bool)


def _is_plain_special(token: Json) -> bool:
    return token["special"] and not (token["lstrip"] or token["rstrip"] or token["single_word"])


def _is_plain_vocabulary(model: Json) -> bool:
    """The engines may differ on a missing byte, a token not written in bytes, and two merges that give one token."""
    merged = {"".join(merge).replace(" ", "") for merge in model["merges"]}
    alphabet = set(BYTE_CHARACTERS)
    return (
        len(merged) == len(model["merges"])
        and alphabet <= model["vocab"].keys()
        and alphabet.issuperset("".join(model["vocab"]))
    )


class Sweep:
    def __init__(self) -> None:
        # A real vocabulary hides most wrong splits. This one merges each neighbour with any byte on either split.
        neighbours = spell(NEIGHBOURS.encode())
        merges = dict.fromkeys([*product(neighbours, BYTE_CHARACTERS), *product(BYTE_CHARACTERS, neighbours)])
        tokens = [*BYTE_CHARACTERS, *map("".join, merges)]
        revealing = byte_level_bpe({token: index for index, token in enumerate(tokens)}, merges)
        self._fast, self._reference = FastEngine(revealing, []), revealing.build()
        self._verdicts = np.full(0x110000, UNSWEPT, np.uint8)
        self.agrees_on_ascii = not self.differing(np.arange(128)).any()

    def differing(self, code_points: np.ndarray) -> np.ndarray:
        verdicts = self._verdicts[code_points]
        if verdicts.all():
            return verdicts == DIFFERENT
        is_new = np.zeros(len(self._verdicts), bool)
        is_new[code_points[verdicts == UNSWEPT]] = True
        self._sweep(np.flatnonzero(is_new))
        return self._verdicts[code_points] == DIFFERENT

    def doubtful_rows(self, data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The rows of UTF-8 that hold a character on which the engines differ."""
        beyond_ascii = data[data >= 0x80].tobytes().decode()
        differs = self.differing(np.frombuffer(beyond_ascii.encode("utf-32-le"), np.uint32))
        if not differs.any():
            return np.empty(0, np.int64)
        first_bytes = np.flatnonzero(data >= 0xC0)
        return np.unique(np.searchsorted(offsets, first_bytes[differs], "right") - 1)

    def _sweep(self, code_points: np.ndarray) -> None:
        probes = [PROBE.format(chr(code_point)) for code_point in code_points.tolist()]
        encoded = [probe.encode() for probe in probes]
        data, offsets = np.frombuffer(b"".join(encoded), np.uint8), lengths_to_offsets(list(map(len, encoded)))
        ids, borders = (array.tolist() for array in self._fast.encode_bytes(data, offsets))
        self._verdicts[code_points] = [
            SAME if ids[borders[row] : borders[row + 1]] == expected.ids else DIFFERENT
            for row, expected in enumerate(self._reference.encode_batch_fast(probes))
        ]


@cache
def shared_sweep() -> Sweep:
    return Sweep()
