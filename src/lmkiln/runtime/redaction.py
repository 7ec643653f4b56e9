"""Takes secrets out of text that is about to be shown or stored."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from lmkiln.runtime.formatting import printable_lines

HIDDEN = "***"
SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSPHRASE|KEY|KEY_ID|AUTH_STRING)$", re.IGNORECASE)
# A shorter value is a word or a number, and would be found in innocent text.
SHORTEST_SECRET = 8
LOGIN = re.compile(r"(?<=://)[^/\s]*@")
AFTER_PATH = re.compile(r"(://[^?#\s]*)\S*")
# A query after a path, which some libraries log with no host. After a # it is none: MLflow's pages keep settings there.
QUERY = re.compile(r"""(?<![^\s"'<>])((?=[^\s"'<>?#]*/)[^\s"'<>?#]*+\?)[^\s"'<>#=]*=[^\s"'<>#]*""")
# While a source is fetched, this hides what its variables stand for.
hiding_too: ContextVar[Callable[[str], str]] = ContextVar("hiding_too", default=str)


def redacted(text: str) -> str:
    """Hides the environment's secret values, and each URL's login and query, where signatures lie."""
    values = {value for name, value in os.environ.items() if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET}
    text = hiding_too.get()(text)
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return QUERY.sub(rf"\1{HIDDEN}", LOGIN.sub(f"{HIDDEN}@", text))


def without_secrets(text: str) -> str:
    """For a URL that is still to serve as a name or a link: its login and its query are left out, and not marked."""
    return AFTER_PATH.sub(r"\1", LOGIN.sub("", text))


def redacted_values(value: Any) -> Any:
    """The same, for every text in a tree of dicts and lists."""
    if isinstance(value, dict):
        return {name: redacted_values(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_values(item) for item in value]
    return redacted(value) if isinstance(value, str) else value


def redact_record(record: logging.LogRecord) -> logging.LogRecord:
    # A line that cannot be formatted is for its handler to report.
    with suppress(TypeError, ValueError):
        record.msg, record.args = printable_lines(redacted(record.getMessage())), ()
    if record.exc_info:
        record.exc_text = printable_lines(redacted(logging.Formatter().formatException(record.exc_info)))
    return record


@contextmanager
def redacting_logs() -> Iterator[None]:
    """Every library's lines, since those that retry a download name its signed URL."""
    make = logging.getLogRecordFactory()
    logging.setLogRecordFactory(lambda *args, **kwargs: redact_record(make(*args, **kwargs)))
    try:
        yield
    finally:
        logging.setLogRecordFactory(make)
