"""The Markdown of a run's description, which MLflow keeps in a tag of limited length. It opens with a headline."""

import re
from collections.abc import Iterable, Sequence

from mlflow.utils.validation import MAX_TAG_VAL_LENGTH

from lmkiln.runtime.formatting import printable, shortened

NOTE_TAG = "mlflow.note.content"
HEADLINE_CHARACTERS = 1000
BODY_CHARACTERS = MAX_TAG_VAL_LENGTH - HEADLINE_CHARACTERS - 2
MARKUP = re.compile(r"[\\`*\[\]<>|&~@]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=\S)|(?<=www)\.|\.(?=\.\.)")


def as_text(text: str) -> str:
    """As character references, since MLflow's renderer obeys a backslash before only some characters."""
    return MARKUP.sub(lambda found: f"&#{ord(found[0])};", printable(" ".join(text.split())))


def from_common_markdown(markdown: str) -> str:
    escaped = re.sub(r"\\(.)|@|:(?=\w)|\.(?=\.\.)", lambda found: f"&#{ord(found[0][-1])};", markdown)
    return "\n".join(_spaced(line) if line.startswith("|") else line for line in printable(escaped, "\n").split("\n"))


def headline(state: str, sentence: str = "") -> str:
    return shortened(f"**{state}.** {as_text(sentence)}".strip(), HEADLINE_CHARACTERS)


def with_headline(note: str, new: str) -> str:
    return "\n\n".join([new, *note.split("\n\n", 1)[1:]])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown."""
    return "\n".join(_spaced(f"| {' | '.join(row)} |") for row in (header, ["---"] * len(header), *rows))


def whole_lines(markdown: str, most: int) -> str:
    """Cut within a line, a table or a link would break."""
    return markdown if len(markdown) <= most else markdown[: most - 3].rpartition("\n")[0] + "\n\n…"


def _spaced(row: str) -> str:
    """MLflow draws a table with neither borders nor padding, so an empty column goes between each two."""
    return row.replace(" | ", " | --- | " if row.startswith("| --- |") else " |&emsp;| ")
