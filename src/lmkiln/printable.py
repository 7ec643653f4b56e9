"""Text from documents and models, made safe for a terminal."""

import re
from io import TextIOWrapper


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
