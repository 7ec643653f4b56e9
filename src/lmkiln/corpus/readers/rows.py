"""What every reader yields."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import pyarrow as pa

# Documents up to this size come whole, which the bound on data.max_chars relies on.
BATCH_BYTES = 4 << 20
MAX_RECORD_BYTES = 64 << 20
# Names the file and line of the row with this index.
Place = Callable[[int], str]


@dataclass(frozen=True)
class Rows:
    """A long document comes in pieces: it `continues` in one batch's last text, and is `continued` in the next."""

    text: pa.LargeStringArray
    place: Place
    columns: dict[str, pa.Array] = field(default_factory=dict)
    continued: bool = False
    continues: bool = False
    chats: pa.Array | None = None
    """If the rows are chats, their messages. The text is then what is said in them."""


def gathered(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Small batches joined, so that later steps pay for bytes and not for files."""
    held: list[Rows] = []
    size = 0
    for rows in filter(lambda rows: len(rows.text), batches):
        if held and (rows.chats is None) != (held[0].chats is None):
            yield _joined(held)
            held, size = [], 0
        held.append(rows)
        size += (rows.text if rows.chats is None else rows.chats).get_total_buffer_size()
        if size >= BATCH_BYTES // 2 or rows.continues:
            yield _joined(held)
            held, size = [], 0
    if held:
        yield _joined(held)


def _joined(batches: list[Rows]) -> Rows:
    if len(batches) == 1:
        return batches[0]
    starts = [0, *accumulate(len(rows.text) for rows in batches)]
    places = [rows.place for rows in batches]

    def place(index: int) -> str:
        batch = bisect_right(starts, index) - 1
        return places[batch](index - starts[batch])

    text = pa.concat_arrays([rows.text for rows in batches])
    columns = {name: pa.concat_arrays([rows.columns[name] for rows in batches]) for name in batches[0].columns}
    chats = None if batches[0].chats is None else pa.concat_arrays([rows.chats for rows in batches])
    return Rows(text, place, columns, batches[0].continued, batches[-1].continues, chats)
