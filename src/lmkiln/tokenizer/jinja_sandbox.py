"""Renders a chat template as transformers does. Templates come from strangers, so they run in a sandbox, confined."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lmkiln.runtime.sandbox import OverLimit, limit_time

# Some templates write the date into the system message. The same data must give the same tokens on any day.
TODAY = datetime(2025, 1, 1)
MOST_SECONDS = 2
MOST_BYTES = 10**9
# What a template may write: so many times the characters of a chat, and its own wording.
MOST_GROWTH = 10
MOST_WORDING = 100_000
LIMITS = (
    f"{MOST_SECONDS} s for a chat, {MOST_BYTES // 10**9} GB of memory, and {MOST_WORDING:,} characters beyond "
    f"{MOST_GROWTH} times the chat's own"
)
Message = dict[str, Any]


class InvalidTemplate(Exception):
    pass


class RefusedChat(Exception):
    """In the template's own words."""


class _GenerationMarks(Extension):
    """Accepts {% generation %}. The answers are found without it."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> nodes.Scope:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def render_chat(source: str, variables: dict[str, Any], messages: Sequence[Message]) -> str:
    """Only for a confined process. Raises one of the errors above, or OverLimit."""
    # Compiling runs a template too, as far as it is constant.
    limit_time(MOST_SECONDS)
    template = _compile(source)
    try:
        text = template.render(variables, messages=messages)
    except MemoryError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise RefusedChat(str(error)[:MOST_WORDING]) from None
    if len(text) > MOST_WORDING and len(text) > MOST_WORDING + MOST_GROWTH * len(str([messages, variables])):
        raise OverLimit
    return text


@lru_cache(maxsize=32)
def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
    try:
        return sandbox.from_string(source)
    except MemoryError:
        raise
    except Exception as error:  # Deep nesting fails in Python's compiler, and not in Jinja's.
        raise InvalidTemplate(str(error)) from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
