"""Jinja that goes before a chat template, and rewrites the messages into ones that the template can show.

They are Jinja and not Python so that they ship with the model: any server then builds the prompts that training saw.
"""

import json
from collections.abc import Collection

# A caller that sets this variable gets no default system message.
WITHOUT_SYSTEM = "without_default_system"
THINKING_VARIABLES = ("enable_thinking", "thinking")

# Tools, calls and results are spelled as Hermes and Qwen spell them, which most servers can parse.
_TOOLS = r"""
{%- if tools %}
{%- set kiln = namespace(text='You can call these tools:\n<tools>\n') %}
{%- for tool in tools %}{%- set kiln.text = kiln.text + (tool | tojson) + '\n' %}{%- endfor %}
{%- set kiln.text = kiln.text + '</tools>\nTo call one, write:\n<tool_call>\n' %}
{%- set kiln.text = kiln.text + '{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>' %}
{%- if messages[0]['role'] == 'system' %}
{%- set messages = [{'role': 'system', 'content': messages[0]['content'] + '\n\n' + kiln.text}] + messages[1:] %}
{%- else %}
{%- set messages = [{'role': 'system', 'content': kiln.text}] + messages %}
{%- endif %}
{%- set tools = none %}
{%- endif %}
"""
_CALLS = r"""
{%- set kiln = namespace(messages=[], text='') %}
{%- for each in messages %}
{%- if each['role'] == 'tool' %}
{%- set kiln.text = kiln.text + '<tool_response>\n' + each['content'] + '\n</tool_response>' %}
{%- if loop.last or messages[loop.index]['role'] != 'tool' %}
{%- set kiln.messages = kiln.messages + [{'role': 'user', 'content': kiln.text}] %}
{%- set kiln.text = '' %}
{%- else %}
{%- set kiln.text = kiln.text + '\n' %}
{%- endif %}
{%- elif each['tool_calls'] %}
{%- set kiln.text = each['content'] or '' %}
{%- for call in each['tool_calls'] %}
{%- set arguments = call['function']['arguments'] %}
{%- set kiln.text = kiln.text + ('\n' if kiln.text else '') + '<tool_call>\n{"name": ' %}
{%- set kiln.text = kiln.text + (call['function']['name'] | tojson) + ', "arguments": ' %}
{%- set kiln.text = kiln.text + (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' %}
{%- endfor %}
{%- set kiln.messages = kiln.messages + [{'role': 'assistant', 'content': kiln.text}] %}
{%- set kiln.text = '' %}
{%- else %}
{%- set kiln.messages = kiln.messages + [each] %}
{%- endif %}
{%- endfor %}
{%- set messages = kiln.messages %}
"""
_SYSTEM = r"""
{%- if messages[0]['role'] == 'system' and messages[1:] and messages[1]['role'] == 'user' WHEN %}
{%- set kiln_text = messages[0]['content'] + '\n\n' + messages[1]['content'] %}
{%- set messages = [{'role': 'user', 'content': kiln_text}] + messages[2:] %}
{%- endif %}
"""
_PARTS = r"""
{%- set kiln = namespace(messages=[]) %}
{%- for each in messages %}
{%- set parts = [{'type': 'text', 'text': each['content']}] if each['content'] is string else each['content'] %}
{%- set kiln.messages = kiln.messages + [{'role': each['role'], 'content': parts}] %}
{%- endfor %}
{%- set messages = kiln.messages %}
"""
# In the order in which they run, each under the name of what a template may lack.
PREAMBLES = {
    "tools": _TOOLS,
    "calls": _CALLS,
    "system": _SYSTEM.replace(" WHEN", ""),
    "system after results": _SYSTEM.replace("WHEN", "and messages[-1]['role'] == 'tool'"),
    "strings": _PARTS,
}


def with_preambles(source: str, names: Collection[str]) -> str:
    return "".join(preamble.lstrip() for name, preamble in PREAMBLES.items() if name in names) + source


def with_defaults(source: str, system: str | None, thinking: bool | None) -> str:
    """For what a caller leaves unsaid. The system message is a string literal, so none of it can be code."""
    lines = []
    if system:
        message = f"{{'role': 'system', 'content': {json.dumps(system, ensure_ascii=False)}}}"
        lines += [
            f"if not {WITHOUT_SYSTEM} and messages and messages[0]['role'] not in ['system', 'developer']",
            f"set messages = [{message}] + messages",
            "endif",
        ]
    for name in THINKING_VARIABLES if thinking is not None else ():
        lines += [f"if {name} is not defined", f"set {name} = {json.dumps(thinking)}", "endif"]
    return "".join(f"{{%- {line} %}}\n" for line in lines) + source
