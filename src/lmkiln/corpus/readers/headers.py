"""Tells a header, a title and a total from data. A wrong guess loses a row or adds one, so only evidence counts."""

from collections.abc import Collection, Sequence

from lmkiln.corpus.readers.cells import Record, filled, fits
from lmkiln.corpus.readers.columns import is_figure, is_prose, plain
from lmkiln.corpus.readers.scores import MISSING

MOST_TITLE_ROWS = 30
TOTAL_LABELS = ("Total", "TOTAL", "Totals", "Grand Total", "Grand total", "Sum")
USUAL_NAMES = {
    *("text", "texts", "caption", "captions", "content", "body", "sentence", "document", "prompt", "completion"),
    *("question", "answer", "comment", "review", "message", "tweet", "description", "summary", "abstract"),
    *("article", "title", "story", "id", "label", "score", "url"),
}


def find_header(rows: Sequence[Record], asked: Collection[str], may_have_title: bool) -> int | None:
    """The index of the row that is certainly the header. `rows` holds no empty ones."""
    for index, row in enumerate(rows[: MOST_TITLE_ROWS if may_have_title else 1]):
        if _are_titles(rows[:index], row) and _heads_table(row.cells, rows[index + 1 :], asked, is_first=not index):
            return index
    # Names alone suffice on the first row, so that a table of broken rows is refused and not read as one column.
    first, body = rows[0].cells if rows else [], [row.cells for row in rows[1:]]
    return 0 if len(first) > 1 and names_a_column(first, asked) and _has_name(first, body, asked) else None


def may_be_header(rows: Sequence[Record], asked: Collection[str]) -> Record | None:
    """A row that cannot be kept as data without asking."""
    body = [row.cells for row in rows[1:]]
    if _are_names(rows[0].cells) or _heads_figures(rows[0].cells, body):
        return rows[0]
    for row in rows[:MOST_TITLE_ROWS]:
        if (row is rows[0] or _are_names(row.cells)) and _has_name(row.cells, body, asked):
            return row
    return None


def is_total(cells: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    values = [(index, cell.strip()) for index, cell in enumerate(cells) if cell.strip()]
    if len(values) < 2 or values[0][1].rstrip(":") not in TOTAL_LABELS or not all(is_figure(v) for _, v in values[1:]):
        return False
    above = [row[values[0][0]] for row in body if len(row) == len(cells) and row != cells]
    return 2 * sum(is_prose(cell) or is_figure(cell) for cell in above) > len(above) > 1


def width_of(header: Sequence[str]) -> int:
    return max((index + 1 for index, name in enumerate(header) if name.strip()), default=1)


def names_a_column(cells: Sequence[str], asked: Collection[str]) -> bool:
    names = set(map(plain, cells))
    return bool(names & set(asked)) or (_are_names(cells) and bool(names & USUAL_NAMES))


def _heads_table(cells: list[str], rows: Sequence[Record], asked: Collection[str], is_first: bool) -> bool:
    is_asked_for = not set(asked).isdisjoint(map(plain, cells))
    if not (is_asked_for or _are_names(cells)):
        return False
    width, below = width_of(cells), [row.cells for row in rows if row.cells != cells]
    body = [row for row in below if fits(row, width)]
    # A title is followed by rows of another shape, which a header is not.
    if 2 * len(body) <= len(below) and (below or not is_first):
        return False
    return is_asked_for or _has_name(cells, body, asked) or _heads_figures(cells, body)


def _are_titles(rows: Sequence[Record], header: Record) -> bool:
    if not rows:
        return True
    is_set_apart = rows[-1].stop < header.line and len(rows) <= 5
    return is_set_apart or all(row.error or _differ_in_shape(row.cells, header.cells) for row in rows)


def _differ_in_shape(cells: Sequence[str], header: Sequence[str]) -> bool:
    return filled(cells) < filled(header) or not fits(cells, width_of(header)) or cells[0].startswith("#")


def _are_names(cells: Sequence[str]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return bool(names) and all(
        len(name) <= 40 and len(name.split()) <= 4 and name[-1] not in ".!" and not is_figure(name) for name in names
    )


def _has_name(cells: Sequence[str], body: list[list[str]], asked: Collection[str]) -> bool:
    """A label such as "comment" is no name if it comes again further down."""
    return any(
        (name in USUAL_NAMES or name in asked)
        and not any(name == plain(row[i]) for row in body if i < len(row) and row != cells)
        for i, name in enumerate(map(plain, cells))
    )


def _heads_figures(cells: Sequence[str], body: list[list[str]]) -> bool:
    for index, name in enumerate(cells):
        below = [row[index] for row in body if index < len(row) and plain(row[index]) not in MISSING]
        is_word = plain(name) not in MISSING and not is_figure(name)
        if is_word and len(below) > 1 and all(map(is_figure, below)):
            return True
    return False
