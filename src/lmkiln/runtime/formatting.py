"""Counts, lists, durations and tables in words, and users' text made safe for a terminal."""

import re
from collections.abc import Sequence
from io import TextIOWrapper

from rich.cells import cell_len, set_cell_size

EXCERPT_CHARACTERS = 60


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more if names else "nothing"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def excerpt(value: object) -> str:
    text = str(value)
    return repr(text[:EXCERPT_CHARACTERS].encode(errors="replace").decode() + "..." * (len(text) > EXCERPT_CHARACTERS))


def spoken_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def printable(text: str, kept: str = "") -> str:
    """Control characters are shown, and not obeyed."""
    return re.sub("[\x00-\x1f\x7f-\x9f]", lambda found: found[0] if found[0] in kept else repr(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return printable(text, kept="\n\t")


class PrintableStream(TextIOWrapper):
    """Standard output, so that no command has to know which of its words came from the data."""

    def write(self, text: str) -> int:
        super().write(printable_lines(text))
        return len(text)


def columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)
