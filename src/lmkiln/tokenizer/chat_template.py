"""A tokenizer's chat template, and where the assistant's turns lie in what it writes.

Each chat is rendered twice: as it is, and with a marker for each answer. What lies between the markers must stand in
the real text too, letter for letter, and the rest is the assistant's. So a template needs no marks of its own, and may
trim an answer or move the system message; one that does not add up is refused.
"""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.sandbox import OverLimit
from lmkiln.tokenizer.definition import Definition, Json
from lmkiln.tokenizer.jinja_sandbox import LIMITS, InvalidTemplate, Message, RefusedChat, render_chats

MARKER = f"answer{secrets.token_hex(12)}"
QUESTION = {"role": "user", "content": "Hello"}
WAY_OUT = "Set tokenizer.chat_template=chatml, or give that key a Jinja template of your own."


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


class ChatTemplate:
    """In all that it returns, the special tokens that messages spell are hidden: see `Spellings`."""

    def __init__(self, config: Json, spellings: Spellings) -> None:
        source = config.get("chat_template")
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}.get("default")
        if not source:
            raise KilnError(f"The data is chats, but the tokenizer has no chat template.\n{WAY_OUT}")
        tokens = {role: token for role, token in config.items() if role.endswith("_token")}
        self._source, self._variables = source, tokens | {"tools": None, "documents": None}
        self._spellings = spellings
        # One that is not valid is refused at once.
        self._render([])

    def prompt(self, messages: Sequence[Message]) -> str:
        """The messages, and what asks for the next answer."""
        return self._render([self._hidden(messages)], add_generation_prompt=True)[0]

    def pieces(self, chats: Sequence[Sequence[Message]]) -> list[list[str]]:
        """Each whole chat. Every second piece, from the second on, is an answer with its end token."""
        hidden, lead_in = list(map(self._hidden, chats)), self._lead_in
        rendered = zip(chats, self._render(hidden), self._around_answers(hidden), strict=True)
        return [self._cut(messages, whole, around, lead_in) for messages, whole, around in rendered]

    def _cut(self, messages: Sequence[Message], whole: str, around: list[str], lead_in: str) -> list[str]:
        (first, *gaps), ending = around, self._ending
        pieces, rest = [first], 0
        for gap in gaps:
            pieces[-1] = pieces[-1].removesuffix(lead_in)
            start = rest + len(pieces[-1])
            rest = whole.find(ending, start) + len(ending)
            pieces += [whole[start:rest], gap.removeprefix(ending)]
            if not (gap.startswith(ending) and pieces[-2].endswith(ending)):
                raise _inexact(f"it does not end each with {self.stop_token}", messages)
        if "".join(pieces) != whole:
            raise _inexact("what it writes around an answer depends on that answer", messages)
        return pieces

    @cached_property
    def stop_token(self) -> str:
        return self._ending.lstrip()

    @cached_property
    def _ending(self) -> str:
        """What follows an answer, up to and with the special token that ends it."""
        if found := re.match(rf"\s*?(?:{self._spellings.pattern.pattern})", self._around_one_answer[1]):
            return found[0]
        raise KilnError(
            f"The chat template ends an answer with {self._around_one_answer[1][:40]!r}, and not with a special "
            f"token, so a model could not learn to stop.\nIf that is one, add it to tokenizer.special_tokens. {WAY_OUT}"
        )

    @cached_property
    def _lead_in(self) -> str:
        """What the model must write itself between the generation prompt and an answer, such as a space."""
        prompt, before = self.prompt([QUESTION]), self._around_one_answer[0]
        if not before.startswith(prompt):
            raise _inexact(f"it asks for one with {prompt[-40:]!r}, but begins one with {before[-40:]!r}")
        return before.removeprefix(prompt)

    @cached_property
    def _around_one_answer(self) -> list[str]:
        return self._around_answers([[QUESTION, {"role": "assistant"}]])[0]

    def _around_answers(self, chats: Sequence[Sequence[Message]]) -> list[list[str]]:
        marked = [
            [each | {"content": MARKER} if each["role"] == "assistant" else each for each in chat] for chat in chats
        ]
        around = [text.split(MARKER) for text in self._render(marked)]
        for messages, gaps in zip(chats, around, strict=True):
            if len(gaps) - 1 != sum(each["role"] == "assistant" for each in messages):
                raise _inexact("it leaves one out, repeats it or rewrites it")
        return around

    def _hidden(self, messages: Sequence[Message]) -> list[Message]:
        return [each | {"content": self._spellings.hide(each["content"])} for each in messages]

    def _render(self, chats: Sequence[Sequence[Message]], add_generation_prompt: bool = False) -> list[str]:
        try:
            return render_chats(self._source, self._variables | {"add_generation_prompt": add_generation_prompt}, chats)
        except InvalidTemplate as error:
            raise KilnError(f"The chat template is not valid Jinja: {error}\n{WAY_OUT}") from None
        except RefusedChat as error:
            chat, cause = self._spellings.reveal(_describe(chats[error.args[0]])), error.args[1]
            raise KilnError(f"The chat template refuses {chat}: {cause}\nChange the chat. Or: {WAY_OUT}") from None
        except OverLimit:
            raise KilnError(f"The chat template is refused: it went past its limits, {LIMITS}.\n{WAY_OUT}") from None
        except ChildProcessError as error:
            raise KilnError(f"The chat template is refused: {error}.\n{WAY_OUT}") from None


def _inexact(cause: str, messages: Sequence[Message] = ()) -> KilnError:
    where = f" in {_describe(messages)}" if messages else ""
    return KilnError(f"With this chat template, the answers cannot be found exactly{where}: {cause}.\n{WAY_OUT}")


def _describe(messages: Sequence[Message]) -> str:
    question = next((each["content"] for each in messages if each["role"] == "user"), "")
    return f"the chat that asks {question[:80]!r}"
