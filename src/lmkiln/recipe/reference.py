"""The recipe's keys as Markdown tables. `python -m lmkiln.recipe.reference docs/recipes.md` renews them there."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmkiln.recipe.schema import Recipe

HEADING = "## Keys\n"


def reference() -> str:
    schema = Recipe.model_json_schema()
    rows = ["| Key | Default | Means |", "| --- | --- | --- |", *_rows(schema, schema["$defs"], "")]
    return HEADING + "\n" + "\n".join(rows) + "\n"


def _rows(section: dict[str, Any], sections: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, field in section["properties"].items():
        key = f"{prefix}{name}"
        if inner := _section_of(field, sections):
            yield from _rows(inner, sections, f"{key}.")
        elif inner := _section_of(field.get("additionalProperties"), sections):
            yield from _rows(inner, sections, f"{key}.NAME.")
        else:
            default = "required" if name in section.get("required", []) else _code(field.get("default"))
            choices = [_code(choice) for option in field.get("anyOf", [field]) for choice in option.get("enum", [])]
            meaning = field["description"] + (f" One of {', '.join(choices)}." if choices else "")
            yield f"| `{key}` | {default} | {' '.join(meaning.split()).replace('|', '&#124;')} |"


def _section_of(field: Any, sections: dict[str, Any]) -> dict[str, Any] | None:
    options = field.get("anyOf", [field]) if isinstance(field, dict) else []
    return next((sections[option["$ref"].rpartition("/")[2]] for option in options if "$ref" in option), None)


def _code(value: Any) -> str:
    return "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text("utf-8").partition(HEADING)[0] + reference(), "utf-8")
