"""Finds the characters at which the fast and the reference engine would split text differently.

Each engine has its own Unicode tables, so a new letter is a letter to one and a symbol to the other. No list is
kept: a character is swept through the two installed engines when a text first holds it.
"""

from functools import cache
from itertools import product

import numpy as np

from lmkiln.tokenizer.byte_level import BYTE_CHARACTERS, byte_level_bpe, spell
from lmkiln.tokenizer.columns import lengths_to_offsets
from lmkiln.tokenizer.fast_engine import FastEngine

# The pattern knows letters, digits, white space and the rest, and treats the space and the apostrophe apart.
NEIGHBOURS = "a1\n! '"
PROBE = "a{0}a 1{0}1 !{0}!\n{0}\n\n. {0} x'{0}s {0}{0}"
UNSWEPT, SAME, DIFFERENT = 0, 1, 2


class Sweep:
    def __init__(self) -> None:
        # A real vocabulary hides most wrong splits. This one merges each neighbour with any byte on either side.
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
