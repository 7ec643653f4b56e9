"""Tells the special tokens in a template's wording from those that a document merely spells, which stay text."""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

# Some tokenizers cut text at every digit.
WITHOUT_DIGITS = str.maketrans("0123456789", "ghijklmnop")


class Spellings:
    def __init__(self, added_tokens: Iterable[dict[str, Any]]) -> None:
        self.secret = secrets.token_hex(12)
        # Special tokens reach the engines under names that no document can know.
        self.stand_ins = {
            token["content"]: token | {"content": f"~{self.secret}{token['id']}~".translate(WITHOUT_DIGITS)}
            for token in added_tokens
            if token["special"]
        }
        self._hidden = re.compile(f"{self.secret}<([0-9a-f]+)>")

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches any special token, the longest first."""
        return re.compile("|".join(map(re.escape, sorted(self.stand_ins, key=len, reverse=True))) or "(?!)")

    def with_stand_ins(self, template: str) -> str:
        return self.pattern.sub(lambda found: self.stand_ins[found[0]]["content"], template)

    def hide(self, value: Any) -> Any:
        """So that a text, or any JSON, can pass through a template, and afterwards be told from its wording."""
        if isinstance(value, str):
            return self.pattern.sub(self._hide_token, value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list) else value

    def reveal(self, rendered: str) -> str:
        return self._hidden.sub(_reveal_token, rendered)

    def _hide_token(self, found: re.Match[str]) -> str:
        return f"{self.secret}<{found[0].encode().hex()}>"


def _reveal_token(found: re.Match[str]) -> str:
    return bytes.fromhex(found[1]).decode()
