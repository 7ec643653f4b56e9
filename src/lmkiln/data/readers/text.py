"""Text and Markdown. A document is a file, a line, or lies between separators."""

from collections.abc import Iterator
from itertools import accumulate

from lmkiln.data.arrays import is_valid, unchecked_lines, unchecked_strings
from lmkiln.data.readers.decoding import Block, first_invalid_byte, line_blocks, line_cut, utf8_chunks, word_cut
from lmkiln.data.readers.interface import BATCH_BYTES, Entry, Request, Rows, count_lines
from lmkiln.recipe.data import Reading
from lmkiln.runtime.errors import KilnError


def is_read_by_line(format: str | None, reading: Reading) -> bool:
    return not reading.separator and (reading.document or ("line" if format == "lines" else "file")) == "line"


def read_text(entry: Entry, request: Request) -> Iterator[Rows]:
    if request.columns:
        raise KilnError(
            f"{entry.name} is plain text, and has no column {request.columns[0]}.\n"
            "Name only tables in data.source, or set data.format if this is one."
        )
    reading = request.reading
    blocks = line_blocks(entry, utf8_chunks(entry, reading.encoding), may_cut_lines=True)
    if reading.separator:
        choice, read = f"text, with {reading.separator!r} between documents", _between_separators
    elif is_read_by_line(entry.kind.format, reading):
        choice, read = "text, a document a line", _by_line
    else:
        choice, read = "text, a document a file", _whole
    if not entry.span.start:
        request.report.chose(choice, entry.name)
    return read(entry, blocks, request)


def _whole(entry: Entry, blocks: Iterator[Block], request: Request) -> Iterator[Rows]:
    continued = entry.span.start > 0
    for block in blocks:
        continues = not block.is_last or entry.span.stop is not None
        yield _documents(entry, [block.data], [block.first_line], continued, continues, request)
        continued = True


def _by_line(entry: Entry, blocks: Iterator[Block], request: Request) -> Iterator[Rows]:
    continued = False
    for block in blocks:
        lines = unchecked_lines(block.data)
        numbers = range(block.first_line, block.first_line + len(lines))
        if is_valid(lines):
            yield Rows(lines, entry.lines(numbers), {}, continued, block.ends_within_line)
        else:
            yield _documents(entry, block.data.splitlines(), list(numbers), continued, block.ends_within_line, request)
        continued = block.ends_within_line


def _between_separators(entry: Entry, blocks: Iterator[Block], request: Request) -> Iterator[Rows]:
    separator = str(request.reading.separator).encode()
    rest, line, continued = b"", 0, False
    for block in blocks:
        *pieces, rest = (rest + block.data).split(separator)
        ends_in_separator = separator.count(b"\n")
        starts = list(accumulate((piece.count(b"\n") + ends_in_separator for piece in pieces), initial=line))
        line, continues = starts[-1], False
        if block.is_last:
            # What follows a final separator is no document, if it is only a line end.
            pieces += [rest] if rest.strip() or (continued and not pieces) else []
        elif len(rest) > BATCH_BYTES and (cut := _cut(rest, len(rest) - len(separator), block)):
            pieces.append(rest[:cut])
            rest, line, continues = rest[cut:], line + count_lines(pieces[-1]), True
        if pieces:
            yield _documents(entry, pieces, starts, continued, continues, request)
            continued = continues


def _cut(data: bytes, before: int, block: Block) -> int:
    return line_cut(data, before) or (word_cut(data, before - 4) if block.ends_within_line else 0)


def _documents(
    entry: Entry, pieces: list[bytes], lines: list[int], continued: bool, continues: bool, request: Request
) -> Rows:
    if not is_valid(texts := unchecked_strings(pieces)):
        partial = {index for index, is_part in ((0, continued), (len(pieces) - 1, continues)) if is_part}
        kept = {i: _salvage(entry, piece, lines[i], i in partial, request) for i, piece in enumerate(pieces)}
        lines = [lines[index] for index, piece in kept.items() if piece is not None]
        texts = unchecked_strings([piece for piece in kept.values() if piece is not None])
    return Rows(texts, entry.lines(lines), {}, continued, continues)


def _salvage(entry: Entry, piece: bytes, line: int, is_part: bool, request: Request) -> bytes | None:
    """A document that does not decode is left out. One so long that it comes in parts loses only those lines."""
    if (invalid := first_invalid_byte(piece)) is None:
        return piece
    if not is_part:
        request.broken(entry.line(line + piece.count(b"\n", 0, invalid)), request.undecodable("documents"))
        return None
    lines = piece.splitlines(keepends=True)
    for index, text in enumerate(lines):
        if first_invalid_byte(text) is not None:
            request.broken(entry.line(line + index), request.undecodable("lines"))
            lines[index] = b"\n"
    return b"".join(lines)
