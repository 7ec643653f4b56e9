"""URLs and network errors, as they may be shown and stored."""

import re

LOGIN = re.compile(r"(?<=://)[^/\s]*@")
QUERY = re.compile(r"(://[^?#\s]*)\S*")


def without_secrets(text: str) -> str:
    """Passwords and query strings, where signatures and tokens lie, are left out of every URL in the text."""
    return QUERY.sub(r"\1", LOGIN.sub("", text))


def root_cause(error: BaseException) -> str:
    """The innermost error is the one that says what happened. The outer ones repeat the request."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return re.sub(r"\?\S+", "", without_secrets(str(cause))).partition("\n")[0].rstrip(".")
