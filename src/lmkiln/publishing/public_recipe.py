"""A recipe as strangers may see it."""

import re
from typing import Any

from lmkiln.recipe.training import Execution

SECTIONS = ("name", "data", "prompt", "tokenizer", "model", "train", "sampling", "retrain")
# The model's own wording, which may well look like a path.
WORDING = ("prompt", "separator", "delimiter", "chat_template", "pattern", "special_tokens")
HIDDEN = "(not published)"
_PLACE = re.compile(r"^[/~]|://|::")
_PUBLIC_PLACE = re.compile(r"(hf|builtin)://(?!.*(::|\?))")


def public_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Even a bare URL can name a private host or hold a key in its path, so only the Hub's are shown."""
    shown = {name: _hiding_places(recipe[name], name) for name in SECTIONS if name in recipe}
    shown["train"] = {key: value for key, value in shown.get("train", {}).items() if key not in Execution.model_fields}
    return {name: value for name, value in shown.items() if value}


def _hiding_places(value: Any, key: str) -> Any:
    if key in WORDING:
        return value
    if isinstance(value, dict):
        return {name: _hiding_places(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_hiding_places(item, key) for item in value]
    return HIDDEN if isinstance(value, str) and _PLACE.search(value) and not _PUBLIC_PLACE.match(value) else value
