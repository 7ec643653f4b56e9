"""Which columns of a table are meant."""

import re
from collections.abc import Callable, Mapping, Sequence

from lmkiln.corpus.readers.request import Request
from lmkiln.corpus.readers.scores import MISSING
from lmkiln.errors import KilnError
from lmkiln.wording import listed

SAMPLE_ROWS = 500
# Numbers, amounts, dates and times, and lists of them.
FIGURES = re.compile(r"[\s$€£%+\-.,:/'(]*\d[\d\s$€£%+\-.,:/'()eETZ]*")
Sample = Callable[[], Mapping[str, Sequence[object]]]


def find_column(wanted: str, names: Sequence[str], file: str, way_out: str) -> str:
    """Spreadsheets change the case of a header and pad it, so those differences do not count."""
    matches = [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]
    if len(matches) > 1:
        raise KilnError(f'{file} has {len(matches)} columns named "{wanted}". Rename all but one.')
    if not matches:
        raise KilnError(f'{file} has no column "{wanted}". Its columns are {listed(names, 50)}.\n{way_out}')
    return matches[0]


def find_text_column(names: Sequence[str], sample: Sample, file: str, request: Request) -> str:
    named = request.reading.text or next((name for name in names if plain(name) == "text"), None)
    if named is None and len(names) == 1:
        return names[0]
    if named is not None and (named in names or plain(named) in map(plain, names)):
        return find_column(named, names, file, "")
    candidates = _text_columns(sample(), request)
    way_out = f"Name one with data.text={(candidates or ['NAME'])[0]}."
    if named is None and len(candidates) != 1:
        which = f"several columns of text, {listed(candidates)}" if candidates else "no column of text"
        raise KilnError(f"{file} has {which}. Its columns are {listed(names, 50)}.\n{way_out}")
    return find_column(named or candidates[0], names, file, way_out)


def plain(name: str) -> str:
    return name.strip().casefold()


def is_figure(cell: str) -> bool:
    return len(cell) < 100 and bool(FIGURES.fullmatch(cell))


def _text_columns(sample: Mapping[str, Sequence[object]], request: Request) -> list[str]:
    """The columns that could be the text, longest first. Ids, labels and URLs have no spaces."""
    taken = set(map(plain, request.columns))
    words = {
        name: [cell.strip() for cell in cells if isinstance(cell, str) and plain(cell) not in MISSING]
        for name, cells in sample.items()
        if plain(name) not in taken
    }
    strings = {name: cells for name, cells in words.items() if 2 * sum(map(is_figure, cells)) < len(cells)}
    prose = [name for name, cells in strings.items() if any(is_prose(cell) for cell in cells)]
    # An empty column may be where the text should have been, so it keeps a column of ids from being taken.
    if not prose and any(cells and not words[name] for name, cells in sample.items() if name in words):
        return []
    return sorted(prose or strings, key=lambda name: -sum(map(len, strings[name])))


def is_prose(cell: str) -> bool:
    return (not cell.isascii() or " " in cell or "\n" in cell) and not is_figure(cell)
