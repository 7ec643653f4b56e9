"""YAML 1.2, in which `no` is a word, `1e-3` is a number and a repeated key is an error."""

import io
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.reader import ReaderError

from lmkiln.errors import KilnError

MAX_VALUES = 100_000
MAX_DEPTH = 32


def parse_yaml(text: str | bytes, place: str) -> Any:
    try:
        value = YAML(typ="safe", pure=True).load(text)
    except ReaderError as error:
        raise KilnError(f"{place} is not text in UTF-8, at byte {error.position}. Save it as UTF-8.") from error
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise KilnError(f"{place}{line} is not valid YAML: {problem}.") from error
    _refuse_huge(value, place)
    return value


def format_yaml(value: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, text)
    return text.getvalue()


def _refuse_huge(value: Any, place: str) -> None:
    """A few aliases can stand for billions of values, or for themselves."""
    level, seen = [value], 0
    for _ in range(MAX_DEPTH):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        seen += sum(map(len, containers))
        if not containers:
            return
        if seen > MAX_VALUES:
            break
        level = [child for container in containers for child in container]
    raise KilnError(f"{place} holds over {MAX_VALUES:,} values or is nested over {MAX_DEPTH} deep.")
