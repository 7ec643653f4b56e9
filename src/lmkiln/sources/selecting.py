"""Which of the files that a folder or a glob offers are worth fetching."""

import re
from collections.abc import Iterable
from glob import has_magic

from lmkiln.errors import KilnError
from lmkiln.recipe.reading import Origin
from lmkiln.sources.kinds import UNKNOWN_KIND_HINT, is_hidden, kind_of


def select_readable(names: Iterable[str], origin: Origin) -> tuple[list[str], list[str]]:
    """The names to read, and those of other kinds. Both are sorted, and hidden files are in neither."""
    readable: list[str] = []
    others: list[str] = []
    for name in sorted(names):
        if not is_hidden(name):
            (readable if kind_of(name, origin.format).is_readable else others).append(name)
    return readable, others


def require_readable(name: str, origin: Origin) -> None:
    if not kind_of(name, origin.format).is_readable:
        raise KilnError(f"The name of {name} does not say what it holds.\n{UNKNOWN_KIND_HINT}")


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that a glob matches, or that are or lie under a plain path."""
    from fsspec.utils import glob_translate

    names, pattern = list(names), pattern.strip("/")
    plain = [name for name in names if not pattern or f"{name}/".startswith(f"{pattern}/")]
    if plain or not has_magic(pattern):
        return plain
    try:
        return list(filter(re.compile(glob_translate(pattern)).match, names))
    except ValueError as error:
        raise KilnError(f"{pattern} is not a glob: {error}. Write it as in **/*.txt.") from None


def fixed_folder(pattern: str) -> str:
    """The part of a glob that lies above its first wildcard."""
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0].rpartition("/")[0]
