"""The recipe's keys, as a JSON Schema for editors and as Markdown tables.

`python -m lmkiln.recipe.reference docs/recipes.md` renews the tables.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmkiln.recipe.schema import Recipe

HEADING = "## Keys\n"
Field = dict[str, Any]


def reference() -> str:
    rows = ["| Key | Default | Means |", "| --- | --- | --- |", *(_row(*each) for each in recipe_keys())]
    return HEADING + "\n" + "\n".join(rows) + "\n"


def recipe_keys() -> Iterator[tuple[str, Field, bool]]:
    """Each dotted key, its schema, and whether it is required."""
    schema = Recipe.model_json_schema()
    return _keys(schema, schema["$defs"], "")


def _keys(section: dict[str, Any], sections: dict[str, Any], prefix: str) -> Iterator[tuple[str, Field, bool]]:
    for name, field in section["properties"].items():
        if inner := _section_of(field, sections):
            yield from _keys(inner, sections, f"{prefix}{name}.")
        elif inner := _section_of(field.get("additionalProperties"), sections):
            # A part of a mix has the keys of the section around it too.
            own = {key: each for key, each in inner["properties"].items() if prefix != "data." or key == "weight"}
            yield from _keys(inner | {"properties": own}, sections, f"{prefix}{name}.NAME.")
        else:
            yield f"{prefix}{name}", field, name in section.get("required", [])


def _row(key: str, field: Field, required: bool) -> str:
    default = "required" if required else _code(field.get("default"))
    choices = [_code(choice) for option in field.get("anyOf", [field]) for choice in option.get("enum", [])]
    meaning = field["description"] + (f" One of {', '.join(choices)}." if choices else "")
    return f"| `{key}` | {default} | {' '.join(meaning.split()).replace('|', '&#124;')} |"


def _section_of(field: Any, sections: dict[str, Any]) -> dict[str, Any] | None:
    options = field.get("anyOf", [field]) if isinstance(field, dict) else []
    return next((sections[option["$ref"].rpartition("/")[2]] for option in options if "$ref" in option), None)


def _code(value: Any) -> str:
    return "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def editor_schema_text() -> str:
    schema = Recipe.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
        section["properties"] = {
            # Null restores any key's default.
            name: {"description": field.pop("description"), "anyOf": [field, {"type": "null"}]}
            for name, field in section["properties"].items()
        }
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema, indent=1) + "\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text("utf-8").partition(HEADING)[0] + reference(), "utf-8")
