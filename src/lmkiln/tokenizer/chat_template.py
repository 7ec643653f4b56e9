"""A tokenizer's chat template: prompts, examples and replies, each worked out in the confined process."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from lmkiln.runtime.environment import collecting_seldom
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.sandbox import OverLimit, confined, limited_memory
from lmkiln.tokenizer.chat_preambles import WITHOUT_SYSTEM, with_defaults, with_preambles
from lmkiln.tokenizer.chat_turns import Chat, Dialect, Inexact, Pieces, TurnFinder
from lmkiln.tokenizer.definition import CONFIG_FILE, read_json
from lmkiln.tokenizer.jinja_sandbox import LIMITS, MOST_BYTES, InvalidTemplate, Message, RefusedChat
from lmkiln.tokenizer.spellings import Spellings

T = TypeVar("T")
WAY_OUT = "Set tokenizer.chat_template=chatml, or give that key a Jinja template of your own."
MOST_KEPT = 4


class BadChat(KilnError):
    """One chat that the template cannot take."""

    row: int


class ChatTemplate:
    """In the text that it returns, the special tokens that messages spell are hidden: see `Spellings`."""

    def __init__(self, config: dict[str, Any], spellings: Spellings) -> None:
        if not (source := _source_in(config)):
            raise KilnError(f"The data is chats, but the tokenizer has no chat template.\n{WAY_OUT}")
        tokens = {role: token for role, token in config.items() if role.endswith("_token")}
        self._template = _Template(source, tokens | {"documents": None}, spellings)
        self.has_default_system = WITHOUT_SYSTEM in source
        # One that is not valid is refused at once.
        self._call(_Template.check)

    def prompt(self, chat: Chat, without_system: bool = False) -> str:
        """The messages, and what asks for the next answer."""
        return self._call(_Template.prompt, chat, without_system)

    def examples(self, chats: Sequence[Chat]) -> tuple[list[list[Pieces]], Counter[str]]:
        """Each chat's examples; and how many chats needed each preamble and each switch, or were rewritten."""
        examples, uses, cause = self._call(_Template.examples, chats)
        if cause:
            raise bad_chat(chats, len(examples), self._template.spellings.reveal(cause))
        return examples, uses

    def reply(self, written: str) -> Message:
        return self._call(_Template.reply, written)

    @cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        """The first ends a plain answer."""
        return self._call(_Template.stop_tokens)

    def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        try:
            return confined(_limited, method, self._template, *arguments)
        except InvalidTemplate as error:
            problem = f"The chat template is not valid Jinja: {error}"
        except RefusedChat as error:
            problem = f"The chat template refuses the chat: {self._template.spellings.reveal(str(error))}"
        except Inexact as error:
            problem = f"The chat template cannot be used: {error}."
        except OverLimit:
            problem = f"The chat template is refused: it went past its limits, {LIMITS}."
        except ChildProcessError as error:
            problem = f"The chat template is refused: {error}."
        raise KilnError(f"{problem}\n{WAY_OUT}")


def bad_chat(chats: Sequence[Chat], row: int, cause: str) -> BadChat:
    question = next((each["content"] for each in chats[row].messages if each["role"] == "user"), "")
    error = BadChat(
        f"The chat template cannot take the chat that asks {question[:80]!r}: {cause.rstrip('.')}.\n"
        f"Change the chat, or leave it out with data.map. Or: {WAY_OUT}"
    )
    error.row = row
    return error


def ship_template(folder: Path, uses: Mapping[str, int], system: str | None) -> None:
    """Makes an exported tokenizer's template write, for any caller, the prompts that training saw."""
    config = read_json(folder / CONFIG_FILE)
    switches = [thinking for thinking in (None, False, True) if f"thinking {thinking}" in uses]
    source = _source_in(config)
    shipped = with_defaults(with_preambles(source, uses), system, switches[0] if len(switches) == 1 else None)
    if shipped != source:
        (folder / CONFIG_FILE).write_text(json.dumps(config | {"chat_template": shipped}, indent=2) + "\n")


def _source_in(config: Mapping[str, Any]) -> str:
    source = config.get("chat_template") or ""
    return source if isinstance(source, str) else {each["name"]: each["template"] for each in source}.get("default", "")


class _Template:
    """Travels to the confined process with each call. What probing finds out stays there."""

    def __init__(self, source: str, variables: dict[str, Any], spellings: Spellings) -> None:
        self.source, self.variables, self.spellings = source, variables, spellings

    def check(self) -> None:
        self._dialect()

    def prompt(self, chat: Chat, without_system: bool) -> str:
        dialect = self._dialect()
        return dialect.renderer(chat, **{WITHOUT_SYSTEM: without_system})(dialect.adapted(chat.messages), True, None)

    def examples(self, chats: Sequence[Chat]) -> tuple[list[list[Pieces]], Counter[str], str]:
        """Up to the first chat that fails, with the cause."""
        finder, examples, uses = self._finder(), [], Counter[str]()
        try:
            for chat in chats:
                examples.append(finder.examples(chat, uses))
        except (RefusedChat, Inexact) as error:
            return examples, uses, str(error) or "it gives no reason"
        return examples, uses, ""

    def reply(self, written: str) -> Message:
        return self._finder().reply(written)

    def stop_tokens(self) -> tuple[str, ...]:
        return self._finder().stop_tokens

    def _dialect(self) -> Dialect:
        return self._kept("dialect", lambda: Dialect(self.source, self.variables, self.spellings))

    def _finder(self) -> TurnFinder:
        return self._kept("finder", lambda: TurnFinder(self._dialect()))

    def _kept(self, kind: str, make: Callable[[], T]) -> T:
        if (key := (kind, self.source, self.spellings.secret)) not in _probed:
            if len(_probed) >= 2 * MOST_KEPT:
                _probed.clear()
            _probed[key] = make()
        return _probed[key]


_probed: dict[tuple[str, str, str], Any] = {}


def _limited(method: Callable[..., T], *arguments: Any) -> T:
    with limited_memory(MOST_BYTES), collecting_seldom():
        return method(*arguments)
