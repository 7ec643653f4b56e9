"""Encodes a byte-level BPE with gigatoken, and finds the characters at which it would differ from `tokenizers`."""

import json
from functools import cache, cached_property
from itertools import compress, count, product

import numpy as np
import pyarrow as pa
from tokenizers.pre_tokenizers import Digits

from lmkiln.tokenizer.byte_level import BYTE_CHARACTERS, byte_level_bpe, spell
from lmkiln.tokenizer.definition import Definition, Json
from lmkiln.tokenizer.ragged import Marked, Rows, lengths_to_offsets, second_pieces, string_buffers

UNSUPPORTED_OPTIONS = ("dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")

# The pattern knows letters, digits, white space and the rest, and treats the space and the apostrophe apart.
NEIGHBOURS = "a1\n! '"
PROBE = "a{0}a 1{0}1 !{0}!\n{0}\n\n. {0} x'{0}s {0}{0}"
EACH_DIGIT = {"type": "Digits", "individual_digits": True}
UNSWEPT, SAME, DIFFERENT = 0, 1, 2


def is_supported(definition: Definition) -> bool:
    """GPT-2's own pipeline, perhaps after a cut at each digit. gigatoken passes over settings that it does not know."""
    model, (splitter, _) = definition.spec["model"], _splitter(definition)
    return (
        model["type"] == "BPE"
        and not any(model.get(option) for option in UNSUPPORTED_OPTIONS)
        and definition.spec["normalizer"] is None
        and (splitter.get("type"), splitter.get("add_prefix_space"), splitter.get("use_regex"))
        == ("ByteLevel", False, True)
        and all(_is_plain_special(token) for token in definition.added_tokens)
        and _is_plain_vocabulary(model)
    )


def _splitter(definition: Definition) -> tuple[Json, bool]:
    """And whether each digit is set apart before it runs, as for SmolLM and StarCoder."""
    splitter = definition.spec["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [])
    return (steps[1], True) if len(steps) == 2 and steps[0] == EACH_DIGIT else (splitter, False)


class FastEngine:
    def __init__(self, definition: Definition, stand_ins: list[Json]) -> None:
        import gigatoken

        splitter, self._cuts_digits = _splitter(definition)
        model = definition.spec["model"]
        # gigatoken needs every byte. The ids of those that the vocabulary lacks occur only in unsupported rows.
        self._lacks_byte = np.array([character not in model["vocab"] for character in BYTE_CHARACTERS])
        lacking = compress(BYTE_CHARACTERS, self._lacks_byte)
        model = model | {"vocab": model["vocab"] | dict(zip(lacking, count(definition.vocab_size)))}
        # gigatoken matches every added token that it is told of, so it is told only of the stand-ins.
        spec = definition.spec | {"added_tokens": stand_ins, "pre_tokenizer": splitter, "model": model}
        self._tokenizer = gigatoken.Tokenizer.from_json(json.dumps(spec))
        self._definition, self._stand_ins = definition, stand_ins

    def unsupported_rows(self, data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The rows of UTF-8 with a byte that the vocabulary lacks, or with a digit beyond ASCII to be cut at."""
        places = [np.flatnonzero(self._lacks_byte[data]) if self._lacks_byte.any() else np.empty(0, np.int64)]
        if self._cuts_digits:
            code_points = _beyond_ascii(data)
            if digits := list(filter(_is_digit, np.unique(code_points).tolist())):
                places.append(np.flatnonzero(data >= 0xC0)[np.isin(code_points, digits)])
        return np.searchsorted(offsets, np.concatenate(places), "right") - 1

    def encode(self, texts: pa.Array) -> Rows:
        data, offsets = string_buffers(texts)
        if not self._cuts_digits:
            return self.encode_bytes(data, offsets)
        digits = np.flatnonzero((data >= ord("0")) & (data <= ord("9")))
        cuts = np.sort(np.concatenate([offsets, digits, digits + 1]), kind="stable")
        ids, borders = self.encode_bytes(data, cuts)
        return ids, borders[np.searchsorted(cuts, offsets)]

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
        sizes = np.ones(self._definition.vocab_size + len(BYTE_CHARACTERS), np.int32)
        for ids in (self._definition.model_ids, {token["content"]: token["id"] for token in self._stand_ins}):
            sizes[list(ids.values())] = list(map(len, ids))
        return sizes


def _beyond_ascii(data: np.ndarray) -> np.ndarray:
    """As code points."""
    return np.frombuffer(data[data >= 0x80].tobytes().decode().encode("utf-32-le"), np.uint32)


@cache
def _is_digit(code_point: int) -> bool:
    return len(Digits(individual_digits=True).pre_tokenize_str(f"a{chr(code_point)}")) > 1


def _touching(borders: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Which tokens hold a byte of a span. No token may lie in two."""
    steps = np.zeros(len(borders), np.int8)
    steps[np.searchsorted(borders, starts, "right") - 1] += 1
    steps[np.searchsorted(borders, stops)] -= 1
    return np.cumsum(steps[:-1], dtype=np.int8).view(bool)


def _is_plain_special(token: Json) -> bool:
    return token["special"] and not (token["lstrip"] or token["rstrip"] or token["single_word"])


def _is_plain_vocabulary(model: Json) -> bool:
    """The engines may differ on a token not written in bytes, and on two merges that give one token."""
    merged = {"".join(merge).replace(" ", "") for merge in model["merges"]}
    return len(merged) == len(model["merges"]) and set(BYTE_CHARACTERS).issuperset("".join(model["vocab"]))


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
        differs = self.differing(_beyond_ascii(data))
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
