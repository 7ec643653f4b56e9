"""YAML 1.2, in which `no` is a word, `1e-3` is a number and a repeated key is an error."""

import io
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.reader import ReaderError

from lmkiln.runtime.errors import KilnError, first_line

MAX_VALUES = 100_000
MAX_DEPTH = 32
MAX_CHARS = 10_000_000
NO_TEXT_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool")]
# Whether the value under these keys is text, or a list of texts.
IsText = Callable[[tuple[str, ...]], bool]


class _Constructor(SafeConstructor):
    pass


# A revision or a level may look like a date, and no setting is one.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str | bytes, place: str, is_text: IsText = lambda key: False) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.composer.warn_double_anchors = False
    try:
        if (node := yaml.compose(text)) is None:
            return None
        _keep_spellings(node, (), is_text, set())
        value = yaml.constructor.construct_document(node)
    except ReaderError as error:
        raise KilnError(f"{place} is not text in UTF-8, at byte {error.position}. Save it as UTF-8.") from error
    # A value that does not suit its tag, or an unknown %YAML version, fails with any exception at all.
    except Exception as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        cause = f"{problem} does not suit its tag or its place" if isinstance(error, LookupError) else problem
        raise KilnError(f"{place}{line} is not valid YAML: {cause}.") from error
    check_values(value, place)
    return value


def _keep_spellings(node: Node, key: tuple[str, ...], is_text: IsText, seen: set[int]) -> None:
    """The revision 1.10 is not 1.1, nor the level 01 the level 1."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, MappingNode):
        for name, child in node.value:
            _keep_spellings(child, (*key, name.value if isinstance(name.value, str) else ""), is_text, seen)
    elif isinstance(node, SequenceNode):
        for child in node.value:
            _keep_spellings(child, key, is_text, seen)
    elif node.tag in NO_TEXT_TAGS and is_text(key):
        node.tag = "tag:yaml.org,2002:str"


def format_yaml(value: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, text)
    return text.getvalue()


def check_values(value: Any, place: str) -> None:
    """A few aliases can stand for billions of values, or for themselves. And not every string can be stored."""
    level, values, chars = [value], 0, 0
    for _ in range(MAX_DEPTH):
        texts = [item for item in level if isinstance(item, str)]
        containers = [item for item in level if isinstance(item, dict | list | tuple | set)]
        values, chars = values + sum(map(len, containers)), chars + sum(map(len, texts))
        if values > MAX_VALUES or chars > MAX_CHARS:
            break
        if broken := next((text for text in texts if text.encode(errors="replace").decode() != text), None):
            raise KilnError(f"{place}: {broken!a:.80} is not valid Unicode. Write it in UTF-8.")
        if not containers:
            return
        level = [key for container in containers for key in container]
        level += (child for container in containers if isinstance(container, dict) for child in container.values())
    raise KilnError(
        f"{place} holds over {MAX_VALUES:,} values or {MAX_CHARS:,} characters, or is nested over {MAX_DEPTH} deep."
    )
