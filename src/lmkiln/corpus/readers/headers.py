"""Whether a delimited file has a header, and where. A wrong guess loses a row or adds one, so only evidence counts."""

from collections.abc import Collection, Sequence

from lmkiln.corpus.readers.cells import Record, filled, fits
from lmkiln.corpus.readers.columns import is_figure, plain
from lmkiln.corpus.readers.scores import MISSING

MOST_TITLE_ROWS = 30
USUAL_NAMES = {
    *("text", "texts", "caption", "captions", "content", "body", "sentence", "document", "prompt", "completion"),
    *("question", "answer", "comment", "review", "message", "tweet", "description", "summary", "abstract"),
    *("article", "title", "story", "id", "label", "score", "url"),
}


def find_header(rows: Sequence[Record], asked: Collection[str], may_have_title: bool) -> int | None:
    """The index of the row that is certainly the header. `rows` holds no empty ones."""
    for index, row in enumerate(rows[: MOST_TITLE_ROWS if may_have_title else 1]):
        below = [other.cells for other in rows[index + 1 :] if other.cells != row.cells]
        fitting = [cells for cells in below if fits(cells, width_of(row.cells))]
        # A title is followed by rows of another shape, which a header is not.
        heads_table = 2 * len(fitting) > len(below) or (not below and index == 0)
        if heads_table and _is_evidently_header(row.cells, fitting, asked) and _are_titles(rows[:index], row, asked):
            return index
    return 0 if rows and len(rows[0].cells) > 1 and names_a_column(rows[0].cells, asked) else None


def may_be_header(rows: Sequence[Record], asked: Collection[str]) -> Record | None:
    """A row that cannot be kept as data without asking."""
    body = [row.cells for row in rows[1:]]
    if _are_names(rows[0].cells) or _heads_figures(rows[0].cells, body):
        return rows[0]
    for row in rows[:MOST_TITLE_ROWS]:
        others = [other.cells for other in rows if other.cells != row.cells]
        if _has_name(row.cells, others, asked) and (row is rows[0] or _are_names(row.cells)):
            return row
    return None


def width_of(header: Sequence[str]) -> int:
    return max((index + 1 for index, name in enumerate(header) if name.strip()), default=1)


def names_a_column(cells: Sequence[str], asked: Collection[str]) -> bool:
    names = set(map(plain, cells))
    return bool(names & set(asked)) or (_are_names(cells) and bool(names & USUAL_NAMES))


def _is_evidently_header(cells: Sequence[str], body: list[list[str]], asked: Collection[str]) -> bool:
    if set(asked) & set(map(plain, cells)):
        return True
    return _are_names(cells) and (_has_name(cells, body, asked) or _heads_figures(cells, body))


def _are_titles(rows: Sequence[Record], header: Record, asked: Collection[str]) -> bool:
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
        (name in USUAL_NAMES or name in asked) and not any(name == plain(row[i]) for row in body if i < len(row))
        for i, name in enumerate(map(plain, cells))
    )


def _heads_figures(cells: Sequence[str], body: list[list[str]]) -> bool:
    for index, name in enumerate(cells):
        below = [row[index] for row in body if index < len(row) and plain(row[index]) not in MISSING]
        is_word = plain(name) not in MISSING and not is_figure(name)
        if is_word and len(below) > 1 and all(map(is_figure, below)):
            return True
    return False
