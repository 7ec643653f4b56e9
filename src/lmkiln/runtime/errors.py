"""The error for whatever a user can put right."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from lmkiln.runtime.formatting import printable_lines
from lmkiln.runtime.redaction import redacted, without_secrets


class KilnError(Exception):
    """Names the place, the cause and the way out. It is shown without a traceback, and never retried."""

    def __str__(self) -> str:
        """It quotes users' text, which may be megabytes long, or hold escape codes or bytes that are no characters."""
        text = printable_lines(redacted(super().__str__())).encode(errors="backslashreplace").decode()
        return "\n".join(line if len(line) <= 900 else f"{line[:600]} [...] {line[-280:]}" for line in text.split("\n"))


def did_you_mean(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    names = list(choices)
    if nearest := get_close_matches(wrong.lower(), names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"The choices are {', '.join(names)}." if names else "There are none to choose from."


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def root_cause(error: BaseException) -> str:
    """The innermost error is the one that says what happened. The outer ones repeat the request."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return re.sub(r"\?\S+", "", without_secrets(str(cause))).partition("\n")[0].rstrip(".")


@contextmanager
def placed(key: str) -> Iterator[None]:
    """Puts a recipe's key before the message of a mistake."""
    try:
        yield
    except KilnError as error:
        error.args = (f"{key}: {error}",)
        raise
