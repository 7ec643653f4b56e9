"""Numbers as people write them: with a decimal point or comma, and perhaps thousands marked by the other."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.corpus.readers.rows import Place
from lmkiln.errors import KilnError

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-")
NUMBER = r"^[+-]?((\d+{mark}?\d*|{mark}\d+)([eE][+-]?\d+)?|[1-9]\d{{0,2}}({group}\d{{3}})+({mark}\d*)?)$"
SPACED_THOUSANDS = r"^[+-]?\d{1,3}([\pZ'’]\d{3})+([.,]\d*)?$"
WITH_POINT = NUMBER.format(mark=r"\.", group=",")
WITH_COMMA = NUMBER.format(mark=",", group=r"\.")


class Number(str):
    """A JSON number as it was spelled, so that no digit of a long id or of a text such as 1.50 is lost."""


@dataclass
class ScoreColumn:
    """One column of one file. 1,234 is read only if other values, or data.decimal, say which mark is the decimal."""

    name: str
    decimal: str | None
    may_use_commas: bool = False
    """True between semicolons, where even 1.234 needs such evidence."""
    has_points: bool = False
    has_commas: bool = False
    read_unproven: tuple[str, str] | None = None

    def read(self, cells: pa.Array, place: Place) -> tuple[pa.Array, np.ndarray]:
        """Float64 with null for missing values, and the indices of the cells that are no numbers."""
        if pa.types.is_large_string(cells.type):
            values, unread = self._parse(pc.utf8_trim_whitespace(cells.fill_null("")), place)
        else:
            values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            unread = np.zeros(len(cells), bool)
        return pa.array(values, mask=np.isnan(values)), np.flatnonzero(unread | np.isinf(values))

    def _parse(self, cells: pa.Array, place: Place) -> tuple[np.ndarray, np.ndarray]:
        if (spaced := _matches(cells, SPACED_THOUSANDS)).any():
            cells = pc.if_else(spaced, pc.replace_substring_regex(cells, r"[\pZ'’]", ""), cells)
        point = _matches(cells, WITH_POINT) & (self.decimal != "comma")
        comma = _matches(cells, WITH_COMMA) & (self.decimal != "point")
        self.has_points |= bool((point & ~comma).any())
        self.has_commas |= bool((comma & ~point).any())
        two_ways = point & comma & _matches(cells, ",")
        self._refuse_ambiguous(cells, two_ways, point & comma & _matches(cells, r"\."), place)
        comma &= two_ways | ~point
        spelled = pc.replace_substring(cells, ",", "")
        if comma.any():
            spelled = pc.if_else(comma, pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", "."), spelled)
        values = pc.if_else(point | comma, spelled, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
        missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING, cells.type)).to_numpy(zero_copy_only=False)
        return values, ~(point | comma | missing)

    def _refuse_ambiguous(self, cells: pa.Array, commas: np.ndarray, points: np.ndarray, place: Place) -> None:
        def first(where: np.ndarray) -> tuple[str, str] | None:
            index = int(where.argmax())
            return (place(index), cells[index].as_py()) if where.any() else None

        self.read_unproven = self.read_unproven or first(points)
        points_in_doubt = self.has_commas or (self.may_use_commas and not self.has_points)
        commas_in_doubt = self.has_points or not self.has_commas
        if doubt := (points_in_doubt and self.read_unproven) or (commas_in_doubt and first(commas)):
            raise KilnError(
                f"{doubt[0]}: {doubt[1]} in the column {self.name} may have a decimal mark or a thousands mark.\n"
                "Say which mark is the decimal one: data.decimal=point or data.decimal=comma."
            )


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)
