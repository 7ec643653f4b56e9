"""Any text file as UTF-8 with LF line ends. Bytes that do not decode stay invalid, for the reader to find and place."""

import codecs
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lmkiln.data.readers.interface import BATCH_BYTES, MAX_RECORD_BYTES, BrokenFile, Entry, count_lines, too_large

# UTF-32's marks come first, because one of them begins with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
LINES_TRIED_FOR_A_CUT = 100
codecs.register_error("lmkiln-keep-invalid", lambda error: ("\udcff", error.end))


@dataclass(frozen=True)
class Block:
    """Whole lines, or a part of one that is over the limit."""

    data: bytes
    first_line: int
    is_last: bool
    ends_within_line: bool = False


def encoding_of(head: bytes, setting: str | None) -> tuple[str, int]:
    """The encoding, and the length of the byte-order mark."""
    marked = ((name, len(mark)) for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark))
    unmarked = {None: "utf-8", "utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
    return next(marked, (unmarked.get(setting) or str(setting), 0))


def utf8_chunks(entry: Entry, setting: str | None) -> Iterator[bytes]:
    held = b""
    for chunk in _transcoded(entry, setting):
        chunk, held = held + chunk, b""
        if b"\r" in chunk:
            # The LF of this CR may be the first byte of the next chunk.
            if chunk.endswith(b"\r"):
                chunk, held = chunk[:-1], b"\r"
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if chunk:
            yield chunk
    if held:
        yield b"\n"


def line_blocks(entry: Entry, chunks: Iterable[bytes], may_cut_lines: bool = False) -> Iterator[Block]:
    """An empty file gives one empty block. No other block is empty."""
    data, line, is_within_line = b"", 0, False
    for chunk in chunks:
        if (
            len(data) >= BATCH_BYTES // 2
            and len(data) + len(chunk) > BATCH_BYTES
            and (cut := line_cut(data, len(data)))
        ):
            yield Block(block := data[:cut], line, is_last=False)
            data, line, is_within_line = data[cut:], line + count_lines(block), False
        data += chunk
        if len(data) > MAX_RECORD_BYTES and data.find(b"\n", 0, MAX_RECORD_BYTES + 1) < 0:
            if not may_cut_lines:
                raise too_large(entry.line(line))
            is_within_line = True
        start = 0
        # As much of the line stays behind, so that its last part is still a long line.
        while (
            is_within_line
            and len(data) - start > 2 * BATCH_BYTES
            and data.find(b"\n", start, start + 2 * BATCH_BYTES) < 0
        ):
            cut = word_cut(data, start + BATCH_BYTES)
            yield Block(data[start:cut], line, is_last=False, ends_within_line=True)
            start = cut
        data = data[start:]
    yield Block(data, line, is_last=True)


def word_cut(data: bytes, near: int) -> int:
    """Just after a space, or else between two characters."""
    if cut := data.rfind(b" ", near - BATCH_BYTES // 2, near + 4) + 1:
        return cut
    return next((at for at in range(near, min(near + 4, len(data))) if data[at] & 0xC0 != 0x80), near)


def line_cut(data: bytes, before: int) -> int:
    """Just after a late line end, or 0. Where the next line begins with a word, no token can span the cut."""
    cut = latest = data.rfind(b"\n", 0, before) + 1
    for _ in range(LINES_TRIED_FOR_A_CUT):
        if cut <= before // 2:
            break
        if data[cut : cut + 1].strip():
            return cut
        cut = data.rfind(b"\n", 0, cut - 1) + 1
    return latest


def first_invalid_byte(data: bytes) -> int | None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def _transcoded(entry: Entry, setting: str | None) -> Iterator[bytes]:
    head = entry.stream.peek(1024)[:1024]
    encoding, mark_length = encoding_of(head, setting)
    if not mark_length and not setting and head.count(0) > len(head) // 8:
        # Zero bytes are valid UTF-8, so nothing else would stop this.
        raise BrokenFile(entry.line(0), "this is not UTF-8 text", "Name the encoding, as in data.encoding=utf-16-le")
    chunks = _raw_chunks(entry, mark_length)
    if encoding == "utf-8":
        return chunks
    return (text.encode(errors="surrogatepass") for text in codecs.iterdecode(chunks, encoding, "lmkiln-keep-invalid"))


def _raw_chunks(entry: Entry, mark_length: int) -> Iterator[bytes]:
    # A read takes all the memory that it asks for, however small the file.
    position, stop = entry.span.start or mark_length, entry.span.stop or (entry.file.size if entry.file else math.inf)
    if entry.span.start:
        entry.stream.seek(position)
    else:
        entry.stream.read(mark_length)
    while chunk := entry.stream.read(int(min(BATCH_BYTES, stop - position))):
        position += len(chunk)
        yield chunk
