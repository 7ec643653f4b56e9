"""Messages and tools in any export's spelling, turned into the form that transformers takes."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from lmkiln.data.readers.interface import Fault, without_spelled_numbers
from lmkiln.runtime.formatting import excerpt
from lmkiln.tokenizer.chat_turns import REASONING, REASONING_KEYS
from lmkiln.tokenizer.jinja_sandbox import Message

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
# ShareGPT's roles for a turn whose text is the JSON of a call.
CALLING = ("function_call", "tool_call")
# Unless one of these is true or 1, its answer is not to be learned as any other.
MARKS = ("label", "kto_tag", "train", "training", "weight", "loss_weight", "loss")
# Without what these hold, a chat would teach something else than its author meant.
UNSUPPORTED_KEYS = ("tools", "images", "audio", "train_detail")
TRUTHS = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
SPELLS_MESSAGES = re.compile(r"""(?s)\s*(\[\s*)?\{.*?["'](role|from)["']\s*:\s*["']""")
AS_MESSAGE = 'Write each message as {"role": "system|user|assistant|tool", "content": "..."}, or convert it in data.map'
Unused = dict[str, None]


class BadRow(Exception):
    def __init__(self, cause: str, way_out: str = AS_MESSAGE, label: str = "chats of an unknown shape") -> None:
        self.fault = Fault(label, cause, way_out)


def unsupported(cause: str, way_out: str) -> BadRow:
    return BadRow(cause, way_out, "chats with parts that are not supported")


def is_filled(value: object) -> bool:
    """Exports spell "no tools" as an empty list in JSON, and pandas fills gaps with NaN."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    if isinstance(value, float):
        return not math.isnan(value)
    return bool(value) if isinstance(value, list | dict) else value is not None


def read_mark(key: str, value: object, owner: str) -> bool | None:
    if not is_filled(value):
        return None
    if (truth := TRUTHS.get(str(value).strip().casefold())) is None:
        cause = f"{owner} has {key} {excerpt(value)}, but an answer can only be learned (1, true) or not (0, false)"
        raise BadRow(cause, f"Make it one of those, or remove {key} in data.map", "answers with a weight or a label")
    return truth


def parsed(value: Any, what: str) -> Any:
    """A table's cell may hold JSON, or a list as Python prints it."""
    if type(value) is not str:
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
        raise BadRow(f"{what} is {excerpt(value)}, which is not JSON ({error})", "Repair it") from None


def holds_messages(value: Any) -> bool:
    """And not text, though that may be JSON too."""
    if type(value) is not str:
        return isinstance(value, list | dict)
    with suppress(BadRow):
        if SPELLS_MESSAGES.match(value) and (first := _listed(parsed(value, ""))[0]):
            role = str(first.get("role", first.get("from"))).casefold()
            return role in (*ROLES, *CALLING) and bool(first.keys() & {"content", "value", "tool_calls"})
    return False


def read_messages(value: Any, key: str, unused: Unused) -> list[Message]:
    """Adds to the `unused` keys."""
    if not isinstance(value := parsed(value, key), list | dict):
        raise BadRow(f"{key} is {excerpt(value)}, which is not a list of messages")
    messages: list[Message] = []
    for number, each in enumerate(_listed(value), 1):
        # Most need no work.
        if type(each) is dict and len(each) == 2:
            role, content = each.get("role", each.get("from")), each.get("content", each.get("value"))
            if type(content) is str and content and type(role) is str and role in ROLES:
                messages.append({"role": ROLES[role], "content": content})
                continue
        message, stands_alone = _read_message(each, f"message {number} of {key}", key, unused)
        # ShareGPT has the words before a call as a turn of their own.
        if not stands_alone and messages and messages[-1]["role"] == "assistant" and len(messages[-1]) == 2:
            message["content"] = messages.pop()["content"]
        messages.append(message)
    return messages


def _read_message(given: Any, owner: str, column: str, unused: Unused) -> tuple[Message, bool]:
    given = parsed(given, owner) if isinstance(given, str) and given.startswith("{") else given
    fields = {str(key).strip().casefold(): item for key, item in given.items()} if isinstance(given, dict) else {}
    fields = {key: item for key, item in fields.items() if item is not None}
    if (spelled := fields.pop("role", None) or fields.pop("from", None)) is None:
        raise BadRow(f"{owner} is {excerpt(given)}, which has no role")
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if is_call := (name := str(spelled).strip().casefold()) in CALLING:
        name, fields["tool_calls"], content = "assistant", content, None
    if name not in ROLES:
        raise BadRow(f"{owner} has the role {excerpt(spelled)}")
    message: Message = {"role": ROLES[name]}
    if message["role"] == "assistant":
        message |= _answer_parts(fields, content, owner)
    elif message["role"] == "tool":
        message |= {key: str(fields.pop(key)) for key in ("tool_call_id", "name") if is_filled(fields.get(key))}
        if isinstance(content, dict | int | float) or (isinstance(content, list) and not _are_text_parts(content)):
            content = json.dumps(without_spelled_numbers(content), ensure_ascii=False, default=str)
    for key in (key for key, item in fields.items() if item and is_filled(item)):
        if key in (*UNSUPPORTED_KEYS, "tool_calls", "function_call"):
            raise unsupported(f"{owner} has {key}, which is not supported there", "Remove that")
    unused.update((f"{column}.{key}", None) for key in fields)
    if isinstance(content, list) and message["role"] == "assistant":
        content = [part for part in content if not _thought_in(part)]
    message["content"] = "" if content is None and "tool_calls" in message else _text_of(content, owner)
    return message, not is_call


def _answer_parts(fields: dict[str, Any], content: Any, owner: str) -> Message:
    """Takes from `fields` what it reads. No other turn is learned, whatever its mark."""
    parts: Message = {}
    pieces = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    thoughts = [*(fields.pop(key) for key in REASONING_KEYS if key in fields), "".join(map(_thought_in, pieces))]
    if thought := next(filter(is_filled, thoughts), None):
        parts[REASONING] = _text_of(thought, f"the reasoning of {owner}")
    calls = [fields.pop(key) for key in ("tool_calls", "function_call") if key in fields]
    if calls := [call for some in filter(is_filled, calls) for call in _listed(parsed(some, f"the call in {owner}"))]:
        parts["tool_calls"] = [_read_call(call, owner) for call in calls]
    marks = [(key, fields.pop(key)) for key in MARKS if key in fields]
    if False in (truths := [read_mark(key, value, owner) for key, value in marks]):
        parts["train"] = False
    if any(read_mark(key, part.get(key), owner) is False for part in pieces for key in MARKS) and False not in truths:
        raise unsupported(f"{owner} marks a part of its text as not to be learned", "Mark the whole message")
    return parts


def _read_call(given: Any, owner: str) -> Message:
    call = parsed(given, f"the call in {owner}")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow(f"the call in {owner} is {excerpt(given)}, which names no function", "Repair it")
    arguments: Any = next(filter(is_filled, (function.get("arguments"), function.get("parameters"))), {})
    if not isinstance(arguments := parsed(arguments, f"the arguments of the call in {owner}"), dict):
        raise BadRow(f"the arguments of the call in {owner} are {excerpt(arguments)}, and not an object", "Repair it")
    named = {"name": function["name"], "arguments": without_spelled_numbers(arguments)}
    return {"type": "function", "id": str(call.get("id") or ""), "function": named}


def linked(messages: list[Message]) -> list[Message]:
    """Every call gets an id, and every result its call's id and name, since some templates write those."""
    waiting: dict[str, str] = {}
    result, made = [], 0
    for message in messages:
        if "tool_calls" in message:
            calls = [
                call | {"id": call["id"] or f"call{number:05}"}
                for number, call in enumerate(message["tool_calls"], made + 1)
            ]
            made, waiting = made + len(calls), {call["id"]: call["function"]["name"] for call in calls}
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            fitting = (call_id for call_id, name in waiting.items() if message.get("name", name) == name)
            call_id = message.get("tool_call_id") or next(fitting, f"call{made:05}")
            name = {"name": waiting.pop(call_id)} if call_id in waiting else {}
            message = name | message | {"tool_call_id": call_id}
        result.append(message)
    return result


def read_tools(value: Any, key: str) -> list[dict[str, Any]]:
    tools = []
    for given in _listed(parsed(value, key)):
        tool = parsed(given, f"a tool in {key}")
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f"a tool in {key} is {excerpt(given)}, which has no name", "Repair it")
        function = without_nulls(without_spelled_numbers(function), keep="default")
        function.pop("type", None)
        if "parameters" in function:
            function["parameters"] = parsed(function["parameters"], f"the parameters of {function['name']}")
        tools.append({"type": "function", "function": function})
    return tools


def without_nulls(value: Any, keep: str = "") -> Any:
    """Arrow gives every object the keys of all the others, and so does JSON that was saved from it."""
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key == keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def _text_of(content: Any, owner: str) -> str:
    if isinstance(content, list) and _are_text_parts(content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRow(f"the content of {owner} is {'missing' if content is None else excerpt(content)}, and not text")
    return str(content)


def _are_text_parts(parts: list[Any]) -> bool:
    return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts)


def _thought_in(part: Any) -> str:
    is_thought = isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")
    thought = is_thought and (part.get(part["type"]) or part.get("text"))
    return thought if isinstance(thought, str) else ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
