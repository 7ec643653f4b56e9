"""URLs and network errors, as they may be shown and stored."""

import os
import re

from lmkiln.errors import KilnError

LOGIN = re.compile(r"(?<=://)[^/\s]*@")
QUERY = re.compile(r"(://[^?#\s]*)\S*")
VARIABLE = re.compile(r"\$\{(\w+)\}")


def with_variables(location: str) -> str:
    """${NAME} is filled in only here, so that a secret lies in no recipe, parameter or record."""

    def value(found: re.Match[str]) -> str:
        if not os.environ.get(found[1]):
            raise KilnError(
                f"The source names {found[0]}, which is not set. Set it in the project's .env or the shell."
            )
        return os.environ[found[1]]

    return VARIABLE.sub(value, location)


def without_secrets(text: str) -> str:
    """Passwords and query strings, where signatures and tokens lie, are left out of every URL in the text."""
    return QUERY.sub(r"\1", LOGIN.sub("", text))


def root_cause(error: BaseException) -> str:
    """The innermost error is the one that says what happened. The outer ones repeat the request."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return re.sub(r"\?\S+", "", without_secrets(str(cause))).partition("\n")[0].rstrip(".")
