"""${NAME} in a source. It is filled in only here, and put back wherever its value would be shown or recorded."""

import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.redaction import HIDDEN, SHORTEST_SECRET, hiding_too, without_secrets
from lmkiln.runtime.scopes import scoped
from lmkiln.sources.source import kind_of
from lmkiln.store.stage import WouldBuild

VARIABLE = re.compile(r"\$\{(\w+)\}")
# Such as "download" or 404, which a sentence may hold too.
ORDINARY = re.compile(r"[a-z]{1,12}|\d{1,5}")
# Such as where a redirect led. No server redirects to the two kinds that our hints spell out.
OTHER_URL = r"""\b(?!s3:|hf:)[a-z]+://[^\s"'<>,]*[^\s"'<>,.:)]"""
Hide = Callable[[str], str]


def with_variables(location: str) -> str:
    def value(found: re.Match[str]) -> str:
        if not os.environ.get(found[1]):
            raise KilnError(
                f"The source names {found[0]}, which is not set. Set it in the project's .env or the shell."
            )
        return os.environ[found[1]]

    return VARIABLE.sub(value, location)


@contextmanager
def hiding_variables(location: str) -> Iterator[Hide]:
    """Covers the block's log lines and errors, and gives a function for any other text."""
    if not VARIABLE.search(location):
        yield str
        return
    hide = _hider(location)
    try:
        with scoped(hiding_too, hide):
            yield hide
    except (KilnError, WouldBuild) as error:
        error.args, error.__cause__, error.__context__ = (hide(str(error)),), None, None
        raise
    except Exception as error:
        # A library's own error, such as an fsspec plugin's, would be shown with all its causes.
        if hide(told := "".join(traceback.format_exception(error, limit=0))) == told:
            raise
        raise KilnError(
            f"Cannot read {without_secrets(location)}: {type(error).__name__}: {hide(str(error))}"
        ) from None


def hidden_name(name: str, hide: Hide) -> str:
    """It keeps the suffixes that say how the file is read."""
    shown = hide(f"/{name}").removeprefix("/")
    if shown == name:
        return name
    suffixes = PurePosixPath(name).suffixes
    endings = ["", "".join(suffixes[-1:]), "".join(suffixes[-2:])]
    stem = shown.removesuffix(endings[2]).removesuffix(endings[1])
    return next((stem + ending for ending in endings if kind_of(stem + ending) == kind_of(name)), shown)


def _hider(location: str) -> Hide:
    """Messages quote a value whole, without its scheme or query, or by one part of its path, escaped or not."""
    shown: dict[str, str] = {}
    for found in VARIABLE.finditer(location):
        value = with_variables(found[0])
        plain = without_secrets(value).rstrip("/")
        parts = re.split(r"[/?&=#@:]", re.sub(r"\w+://", "", value))
        for text in (value, plain, plain.rpartition("://")[2], *parts):
            shown |= dict.fromkeys([text, unquote(text), quote(unquote(text))], found[0])
    # What the recipe itself spells out stays readable.
    for link in map(without_secrets, location.split("::")):
        shown |= {link: link, without_secrets(with_variables(link)): link}
    texts = sorted((text for text in shown if text.strip("/.~")), key=len, reverse=True)
    pattern = re.compile("|".join([*map(_as_pattern, texts), OTHER_URL]))
    return lambda text: pattern.sub(lambda found: shown.get(found[0], HIDDEN), text)


def _as_pattern(text: str) -> str:
    if ORDINARY.fullmatch(text):
        return rf"(?<=/){text}(?![\w-]|\.\w)"
    return re.escape(text) if len(text) >= SHORTEST_SECRET else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
