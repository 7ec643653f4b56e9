"""Keeps a template's special tokens apart from a user's text that spells them."""

import re
import secrets
from functools import cached_property

from lmkiln.tokenizer.definition import Definition


class Spellings:
    def __init__(self, definition: Definition) -> None:
        self._secret = secrets.token_hex(12)
        # Special tokens reach the engines under names that no document can know.
        self.stand_ins = {
            token["content"]: token | {"content": f"~{self._secret}{token['id']}~"}
            for token in definition.added_tokens
            if token["special"]
        }
        self._hidden = re.compile(f"{self._secret}<([0-9a-f]+)>")

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches any special token, the longest first."""
        return re.compile("|".join(map(re.escape, sorted(self.stand_ins, key=len, reverse=True))) or "(?!)")

    def with_stand_ins(self, template: str) -> str:
        return self.pattern.sub(lambda found: self.stand_ins[found[0]]["content"], template)

    def hide(self, text: str) -> str:
        """So that the text can pass through a template, and afterwards be told from its wording."""
        return self.pattern.sub(lambda found: f"{self._secret}<{found[0].encode().hex()}>", text)

    def reveal(self, rendered: str) -> str:
        return self._hidden.sub(lambda found: bytes.fromhex(found[1]).decode(), rendered)
