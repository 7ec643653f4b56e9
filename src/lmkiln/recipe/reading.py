"""Where the data lies, and how its files are read."""

from lmkiln.recipe.section import Section


class Origin(Section):
    source: str | list[str]
    """A file, folder, glob or URL, or a list of them."""
    sha256: str | None = None
    """The checksum that the downloaded file must have."""


class Reading(Section):
    text: str | None = None
    """The column that holds the text, for tables."""
