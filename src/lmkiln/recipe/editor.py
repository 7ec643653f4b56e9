"""The recipe's JSON Schema as editors need it: for one file, which may be just a layer over others."""

import json

from lmkiln.recipe.schema import Recipe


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
