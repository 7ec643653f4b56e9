"""JSON: an array of records, which is streamed, or an object that holds a table, as COCO's annotation files do."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from lmkiln.corpus.readers.decoding import utf8_chunks
from lmkiln.corpus.readers.entries import Entry, count_lines
from lmkiln.corpus.readers.json_lines import DECODER, describe_json_error, read_json_lines
from lmkiln.corpus.readers.mappings import read_mapping
from lmkiln.corpus.readers.records import read_records
from lmkiln.corpus.readers.request import BrokenFile, Request, too_large
from lmkiln.corpus.readers.rows import MAX_RECORD_BYTES, Rows
from lmkiln.errors import KilnError

MAX_OBJECT_BYTES = 256 << 20
SPACE = re.compile(r"\s*")
AFTER_ELEMENT = re.compile(r"\s*([,\]])")
# An object that closes on its first line and has another after it. Many JSON Lines files are named .json.
OBJECT_A_LINE = re.compile(rb"\s*\{[^\n]*\}[ \t]*\n\s*\{")


def read_json(entry: Entry, request: Request) -> Iterator[Rows]:
    chunks = utf8_chunks(entry, request.reading.encoding)
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    if not head.strip() or OBJECT_A_LINE.match(head):
        return read_json_lines(entry, request, chunks)
    texts = _decoded(entry, chunks, request)
    if head.lstrip().startswith(b"["):
        return read_records(entry, "a JSON array", _Array(entry, texts).elements(), request)
    if not isinstance(value := _load(entry, texts), dict):
        return read_records(entry, "JSON", [value], request)
    return read_mapping(entry, "JSON", value, request)


def _decoded(entry: Entry, chunks: Iterator[bytes], request: Request) -> Iterator[str]:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 0
    for chunk in chain(chunks, [b""]):
        try:
            yield decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            fault, line = request.undecodable("files"), line + error.object.count(b"\n", 0, error.start)
            raise BrokenFile(entry.line(line), fault.cause, fault.way_out) from None
        line += count_lines(chunk)


def _load(entry: Entry, texts: Iterator[str]) -> Any:
    text = ""
    for more in texts:
        text += more
        if len(text) > MAX_OBJECT_BYTES:
            raise KilnError(
                f"{entry.name} is one JSON object of over {MAX_OBJECT_BYTES >> 20} MB, the limit for those.\n"
                "Save its records as JSON Lines or as an array, which may have any size."
            )
    try:
        return DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise _not_json(entry, error, 0) from None


class _Array:
    """Holds only the elements of one chunk at a time."""

    def __init__(self, entry: Entry, texts: Iterator[str]) -> None:
        self.entry, self.texts = entry, texts
        self.text, self.lines_dropped = next(texts), 0
        self.at = self.text.index("[") + 1

    def elements(self) -> Iterator[Any]:
        closed = False
        if empty := re.compile(r"\s*\]").match(self.text, self.at):
            self.at, closed = empty.end(), True
        while not closed:
            try:
                value, closed = self._next()
            except (json.JSONDecodeError, RecursionError) as error:
                # The element may only be cut off by the end of the chunk.
                if not self._read_more():
                    raise _not_json(self.entry, error, self.lines_dropped) from None
            else:
                yield value
        self._require_end()

    def _next(self) -> tuple[Any, bool]:
        value, end = DECODER.raw_decode(self.text, self._after_space())
        if not (after := AFTER_ELEMENT.match(self.text, end)):
            raise json.JSONDecodeError("Expecting ',' or ']'", self.text, end)
        self.at = after.end()
        return value, after[1] == "]"

    def _read_more(self) -> bool:
        if (more := next(self.texts, None)) is None:
            return False
        self.lines_dropped += self.text.count("\n", 0, self.at)
        self.text, self.at = self.text[self.at :] + more, 0
        if len(self.text) - len(more) > MAX_RECORD_BYTES:
            raise too_large(f"{self.entry.line(self.lines_dropped)} (unless its JSON is broken)")
        return True

    def _require_end(self) -> None:
        while (end := self._after_space()) == len(self.text):
            self.at = end
            if not self._read_more():
                return
        raise _not_json(self.entry, json.JSONDecodeError("Extra data", self.text, end), self.lines_dropped)

    def _after_space(self) -> int:
        return SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]


def _not_json(entry: Entry, error: json.JSONDecodeError | RecursionError, lines_before: int) -> BrokenFile:
    return BrokenFile(entry.line(lines_before + getattr(error, "lineno", 1) - 1), describe_json_error(error))
