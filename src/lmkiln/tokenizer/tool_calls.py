"""Finds the tool calls in what a chat model wrote.

Most templates write a call as JSON with a name and arguments, between marks of their own. Anything else stays text.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lmkiln.tokenizer.jinja_sandbox import Message

OPENING_MARK = re.compile(r"\s*(<[^<>\s]+>|\[TOOL_CALLS\]|```\w*)?[\s\[]*$")


def with_tool_calls(message: Message, names: Sequence[str] | None = None) -> Message:
    """As transformers takes it: the content is what stood before the first call. `names` are the tools on offer."""
    text, before, end = message["content"], "", 0
    calls: list[dict[str, Any]] = []
    for opening in re.finditer(r'\{\s*"', text):
        with suppress(ValueError, RecursionError):
            if opening.start() >= end:
                call, end = json.JSONDecoder().raw_decode(text, opening.start())
                name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
                if isinstance(name, str) and isinstance(arguments, dict) and (names is None or name in names):
                    before = before if calls else OPENING_MARK.sub("", text[: opening.start()])
                    calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
    return message | {"content": before, "tool_calls": calls} if calls else message
