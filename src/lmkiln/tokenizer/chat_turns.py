"""Finds each of the assistant's turns in what a chat template writes. All of this runs confined.

A turn's prompt is the chat before it with the generation prompt, and its answer is what the template adds for the turn.
So a turn is learned as the model will see it, and the template needs no marks. Turns share an example for as long as
each prompt begins with the text before it. What a template can show, and how, is found by rendering small probes.
"""

import json
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

from lmkiln.tokenizer.chat_preambles import THINKING_VARIABLES, with_preambles
from lmkiln.tokenizer.jinja_sandbox import Message, RefusedChat, render_chat
from lmkiln.tokenizer.spellings import Spellings

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
THINK = ("<think>\n", "\n</think>\n\n")
INLINE_REASONING = re.compile(r"(?s)(\s*<think>)?(.*?)</think>(.*)")
SHORT_ID = re.compile("[a-zA-Z0-9]{9}")

MARK = f"mark{secrets.token_hex(8)}"
MARKED = re.compile(rf"{MARK}(\w+?)x")
QUESTION, ANSWER, THOUGHT, ORDERS, PURPOSE, VALUE, RESULT, ANCHOR = (f"{MARK}{letter}x" for letter in "qatopvrn")
SYSTEM, ASKS = {"role": "system", "content": ORDERS}, {"role": "user", "content": QUESTION}
ANSWERS = {"role": "assistant", "content": ANSWER}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": PURPOSE, "parameters": PARAMETERS}}]


class Chat(NamedTuple):
    """As transformers takes it. An answer with `train` false is only context."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


class Inexact(Exception):
    """Why an answer cannot be found, or what the template would lose."""


# Every second piece, from the second on, is an answer with its end token.
Pieces = list[str]
# From messages, whether to add the generation prompt, and the switch for thinking.
Render = Callable[[Sequence[Message], bool, bool | None], str]
# Of each message: its role, and whether it has content, is learned and has reasoning, and how many calls it makes.
Shape = tuple[tuple[str, bool, bool, bool, int], ...]


def _calls(name: str = "look_up", call_id: str = "call00001", count: int = 1) -> Message:
    functions = ({"name": name.format(number), "arguments": {"key": VALUE}} for number in range(count))
    calls = [{"type": "function", "id": call_id, "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(call_id: str = "call00001") -> Message:
    return {"role": "tool", "content": RESULT, "name": "look_up", "tool_call_id": call_id}


class Dialect:
    """The form in which one template takes messages, and what it has no place for."""

    def __init__(self, source: str, variables: dict[str, Any], spellings: Spellings) -> None:
        self.source, self.variables, self.spellings = source, variables, spellings
        self.lacks: set[str] = set()
        self.spells_arguments = self.needs_short_ids = False
        self.reasoning_key: str | None = None
        self.keeps_inline_reasoning = self.implies_think_tag = False
        if not self.shows(QUESTION, ASKS):
            self.lacks.add("strings")
            if not self.shows(QUESTION, ASKS):
                self.lacks.clear()
        if not self.shows(ORDERS, SYSTEM, ASKS):
            self.lacks.add("system")
        self._probe_tools()
        self._probe_reasoning()

    def _probe_tools(self) -> None:
        def takes_calls() -> bool:
            last = self.attempt(Chat([ASKS, _calls()]), prompt=False).partition(VALUE)[2]
            return bool(last) and self.shows(RESULT, ASKS, _calls(), _result())

        if not takes_calls():
            self.spells_arguments = True
        if not takes_calls():
            self.spells_arguments = False
            self.lacks.add("calls")
        self.needs_short_ids = not self.shows(RESULT, ASKS, _calls(call_id="call_1"), _result("call_1"))
        if PURPOSE not in self.attempt(Chat([ASKS], TOOLS)):
            self.lacks.add("tools")
        if not self.shows(ORDERS, SYSTEM, ASKS, _calls(), _result()):
            self.lacks.add("system after results")

    def _probe_reasoning(self) -> None:
        for key, thinking, turn in product(REASONING_KEYS, (None, True), (ANSWERS, _calls())):
            if THOUGHT in self.attempt(Chat([ASKS, turn | {key: THOUGHT}]), False, thinking):
                self.reasoning_key = key
                break

        def keeps(content: str) -> bool:
            with suppress(RefusedChat):
                return content in self.renderer(Chat([]))([ASKS, ANSWERS | {"content": content}], False, None)
            return False

        self.keeps_inline_reasoning = not self.reasoning_key and keeps(THOUGHT.join(THINK) + ANSWER)
        self.implies_think_tag = not keeps(f"{THOUGHT}</think>{ANSWER}")

    def shows(self, marker: str, *messages: Message) -> bool:
        return marker in self.attempt(Chat(list(messages)))

    def attempt(self, chat: Chat, prompt: bool = True, thinking: bool | None = None) -> str:
        """Empty if the template refuses."""
        with suppress(RefusedChat):
            return self.renderer(chat)(self.adapted(chat.messages), prompt, thinking)
        return ""

    def preambles(self, chat: Chat) -> set[str]:
        roles = {message["role"] for message in chat.messages}
        needs = {"strings", *roles & {"system"}, *(("tools", "system") if chat.tools else ())}
        if "tool" in roles or any("tool_calls" in message for message in chat.messages):
            needs |= {"calls", "system after results"}
        return needs & self.lacks

    def renderer(self, chat: Chat, **more: Any) -> Render:
        source = with_preambles(self.source, self.preambles(chat))
        variables = self.variables | more | {"tools": self.spellings.hide(chat.tools) or None}

        def render(messages: Sequence[Message], prompt: bool, thinking: bool | None) -> str:
            switch = {} if thinking is None else dict.fromkeys(THINKING_VARIABLES, thinking)
            return render_chat(source, variables | switch | {"add_generation_prompt": prompt}, messages)

        return render

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        """With the special tokens that they spell hidden."""
        hide = self.spellings.hide
        return [
            {"role": each["role"], "content": hide(each["content"])}
            if len(each) == 2 and "</think>" not in each["content"]
            else hide(self._with_calls(self._with_reasoning(each)))
            for each in messages
        ]

    def _with_reasoning(self, message: Message) -> Message:
        """In the content if that is the only place where the template keeps it, and otherwise in a field."""
        message = dict(message)
        reasoning, content = message.pop(REASONING, ""), message["content"]
        if self.keeps_inline_reasoning:
            return message | {"content": reasoning.join(THINK) + content} if reasoning else message
        found = message["role"] == "assistant" and not reasoning and INLINE_REASONING.match(content)
        if found and (found[1] or self.implies_think_tag):
            reasoning, message["content"] = found[2].strip(), found[3].lstrip("\n")
        return message | {self.reasoning_key or REASONING: reasoning} if reasoning else message

    def _with_calls(self, message: Message) -> Message:
        def fitting(call_id: str) -> str:
            is_fine = not self.needs_short_ids or SHORT_ID.fullmatch(call_id)
            return call_id if is_fine else re.sub("[^a-zA-Z0-9]", "", call_id)[-9:].zfill(9)

        def adapted(call: Message) -> Message:
            function = call["function"]
            if self.spells_arguments:
                function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
            return call | {"id": fitting(call["id"]), "function": function}

        if "tool_call_id" in message:
            return message | {"tool_call_id": fitting(message["tool_call_id"])}
        return (
            message | {"tool_calls": list(map(adapted, message["tool_calls"]))} if "tool_calls" in message else message
        )

    def reasoning_of(self, adapted: Message) -> str:
        return adapted.get(self.reasoning_key or REASONING, "")

    def reasons(self, adapted: Message) -> bool:
        return bool(self.reasoning_of(adapted)) or adapted["content"].startswith("<think>")


class TurnFinder:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect, self._special = dialect, dialect.spellings.pattern
        self._render = dialect.renderer(Chat([]))
        self._openings = {thinking: self._opening(thinking) for thinking in (None, False, True)}
        # The switch under which a turn is written, without reasoning and with it.
        self._thinking = (
            False if self._openings[None] and not self._openings[False] else None,
            self._switch_to_think(),
        )
        self._think_tags = self._find_think_tags()
        self._find_endings()
        self._skeleton = lru_cache(1024)(self._check_shape)

    def examples(self, chat: Chat, uses: Counter[str]) -> list[Pieces]:
        """Counts in `uses` the preambles and switches that the chat needs."""
        dialect = self.dialect
        messages, render = dialect.adapted(chat.messages), dialect.renderer(chat)
        shape = tuple(
            (
                each["role"],
                bool(each["content"].strip()),
                each["role"] == "assistant" and each.get("train", True),
                dialect.reasons(each),
                len(each.get("tool_calls", ())),
            )
            for each in messages
        )
        skeleton, needs = self._skeleton(shape, bool(chat.tools))
        for name in needs:
            uses[name] += 1
        # Most chats are their shape with the contents filled in, which one rendering proves.
        if skeleton:
            contents = [each["content"] for each in messages]
            pieces = [piece.format(*contents) for piece in skeleton]
            if "".join(pieces) == render(messages, False, self._thinking[0]):
                return [pieces]
        return self._joined(render, messages, self._turns(render, messages))

    def reply(self, written: str) -> Message:
        """The message that a model means by what it wrote after the generation prompt."""
        reasoning, content = "", written.removeprefix(self._lead_in)
        if not self.dialect.keeps_inline_reasoning:
            messages = self.dialect.adapted([ASKS, ANSWERS | {REASONING: THOUGHT}])
            opening, _, rest = self._turn(self._render, messages, 1)[1].partition(THOUGHT)
            if (closing := rest.partition(ANSWER)[0].strip()) and closing in written:
                reasoning, _, content = written.lstrip().removeprefix(opening.strip()).partition(closing)
                reasoning, content = reasoning.strip(), content.lstrip()
        return {"role": "assistant", "content": content, **({REASONING: reasoning} if reasoning else {})}

    def _check_shape(self, shape: Shape, has_tools: bool) -> tuple[Pieces | None, list[str]]:
        """Refuses chats of this shape if the template loses a part. If they are one plain example, gives its form."""
        marked = [_marked(number, *each) for number, each in enumerate(shape)]
        chat = Chat(marked, TOOLS if has_tools else None)
        messages, render = self.dialect.adapted(marked), self.dialect.renderer(chat)
        turns = list(self._turns(render, messages))
        for at, prompt, answer, _ in turns:
            _require_all(shape, at, set(MARKED.findall(prompt)), set(MARKED.findall(answer)))
            if has_tools and PURPOSE not in prompt:
                raise Inexact(f"it leaves the tools out of the prompt of message {at + 1}")
        examples = self._joined(render, messages, iter(turns))
        switches = {f"thinking {self._thinking[reasons]}" for _, _, learned, reasons, _ in shape if learned}
        needs = [*self.dialect.preambles(chat), *switches, *(["rewriting"] if len(examples) > 1 else [])]
        if len(examples) > 1 or has_tools or any(reasons or calls for *_, reasons, calls in shape):
            return None, needs
        escaped = (piece.replace("{", "{{").replace("}", "}}") for piece in examples[0])
        return [re.sub(rf"{MARK}(\d+)x", r"{\1}", piece) for piece in escaped], needs

    def _turns(self, render: Render, messages: list[Message]) -> Iterator[tuple[int, str, str, str]]:
        for at, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("train", True):
                prompt, written = self._turn(render, messages, at)
                yield at, prompt, *self._ended(prompt, written, message, at)

    def _joined(
        self, render: Render, messages: list[Message], turns: Iterator[tuple[int, str, str, str]]
    ) -> list[Pieces]:
        examples: list[Pieces] = []
        so_far, done = "", 0
        for at, prompt, answer, rest in turns:
            if examples and prompt.startswith(so_far):
                examples[-1][-1:] = [prompt[len(so_far) :], answer, rest]
            else:
                examples.append([prompt, answer, rest])
            so_far, done = prompt + answer, at + 1
        if done < len(messages) and (whole := render(messages, False, self._thinking[0])).startswith(so_far):
            examples[-1][-1] = whole[len(so_far) :]
        return examples

    def _turn(self, render: Render, messages: list[Message], at: int) -> tuple[str, str]:
        """The prompt, and all that is written after it."""
        before, message = messages[:at], messages[at]
        thinking = self._thinking[self.dialect.reasons(message)]
        if before:
            prompt = render(before, True, thinking)
        else:
            # Few templates can ask for an answer to nothing.
            prompt = render([ANSWERS], False, thinking).partition(ANSWER)[0].removesuffix(self._lead_in)
        found = self._after(prompt, render([*before, message], False, thinking), thinking)
        if not found and before:
            # The earlier turns are written otherwise once this one is there, so only what follows them is compared.
            before[-1] = before[-1] | {"content": before[-1]["content"] + ANCHOR}
            asked, whole = render(before, True, thinking), render([*before, message], False, thinking)
            found = self._after(asked.rpartition(ANCHOR)[2], whole.rpartition(ANCHOR)[2], thinking)
        if not found:
            raise Inexact(f"it asks for message {at + 1} with {prompt[-40:]!r}, but begins that message otherwise")
        return prompt, self._with_thought(prompt, *found, self.dialect.reasoning_of(message))

    def _after(self, prompt: str, whole: str, thinking: bool | None) -> tuple[str, bool] | None:
        """What follows the prompt, and whether that ends in an opening which the finished turn lacks."""
        for start in (prompt, prompt.removesuffix(self._openings[thinking])):
            if whole.startswith(start):
                return whole[len(start) :], start != prompt
        return None

    def _with_thought(self, prompt: str, written: str, lacks_opening: bool, reasoning: str) -> str:
        """Puts back reasoning that the template cut, and closes a thought that only the prompt opens."""
        opening, closing = self._think_tags
        is_open = prompt.rstrip().endswith(opening.strip())
        if not (is_open and lacks_opening) and _holds(written, reasoning):
            return written
        if is_open and written.startswith(closing.strip()):
            return reasoning + written
        begun = len(prompt) - prompt.rfind(opening.strip()) if is_open else 0
        return opening[begun:] + reasoning + closing + written

    def _ended(self, prompt: str, written: str, message: Message, at: int) -> tuple[str, str]:
        """The answer up to its end token, and what follows that."""
        # The prompt may have written the content's <think>.
        if not _holds(prompt[-len(THINK[0]) :] + written, message["content"]):
            raise Inexact(f"it leaves out or rewrites the text of message {at + 1}")
        if self._closers:
            return written + self._closers["tool_calls" in message], ""
        answer = written.removesuffix(self._surplus).rstrip()
        if not answer.endswith(self.stop_tokens):
            raise Inexact(f"it does not end message {at + 1} with {' or '.join(self.stop_tokens)}")
        return answer, written[len(answer) :]

    @cached_property
    def _lead_in(self) -> str:
        """What the model must write itself between the generation prompt and an answer, such as a space."""
        return self._turn(self._render, [ASKS, ANSWERS], 1)[1].partition(ANSWER)[0]

    def _opening(self, thinking: bool | None) -> str:
        """The end of the generation prompt that a finished answer lacks, such as <think>."""
        asked = self._render([ASKS], True, thinking).rpartition(QUESTION)[2]
        whole = self._render([ASKS, ANSWERS], False, thinking).rpartition(QUESTION)[2]
        if whole.startswith(asked):
            return ""
        return asked[len(re.sub("<[^<>]*$", "", commonprefix([asked, whole]))) :]  # noqa: RUF071 (not paths)

    def _switch_to_think(self) -> bool | None:
        chat = Chat([ASKS, ANSWERS | {REASONING: THOUGHT}])
        usual, switched = (
            (self._render([ASKS], True, each), self.dialect.attempt(chat, False, each)) for each in (None, True)
        )
        return None if usual == switched or (THOUGHT in usual[1] and usual[1].startswith(usual[0])) else True

    def _find_think_tags(self) -> tuple[str, str]:
        """Some templates show reasoning only before a call. Their tags serve for any other turn too."""
        prompt = self._render([ASKS], True, self._thinking[1])
        with_it, without = (
            self.dialect.attempt(Chat([ASKS, _calls() | more]), False, self._thinking[1]).removeprefix(prompt)
            for more in ({REASONING: THOUGHT}, {})
        )
        opening, _, rest = with_it.partition(THOUGHT)
        is_clear = rest.endswith(without) and opening.strip() and QUESTION not in opening
        return (opening, rest.removesuffix(without)) if is_clear and self.dialect.reasoning_key else THINK

    def _find_endings(self) -> None:
        """Sets the tokens that end an answer, and the text that the template adds after them or leaves to us."""
        thinking, special = self._thinking[0], self._special
        _, found, ending = self._render([ASKS, ANSWERS], False, thinking).rpartition(ANSWER)
        if not found:
            raise Inexact("it leaves out an answer, or rewrites it")
        gap = self.dialect.attempt(Chat([ASKS, ANSWERS, ASKS]), False, thinking).rpartition(ANSWER)[2]
        call = self.dialect.attempt(Chat([ASKS, _calls()]), False, thinking).rpartition(VALUE)[2]
        self._closers: tuple[str, ...] = ()
        if tokens := list(special.finditer(ending)):
            # Several tokens may close a turn. Not among them are those that open the next, or only close the chat.
            openers = special.findall(self._render([ASKS], True, thinking).rpartition(QUESTION)[2])[1:]
            last = tokens[0]
            for token in tokens[1:]:
                if token[0] in openers or not gap.startswith(ending[: token.end()]):
                    break
                last = token
            self._surplus = ending[last.end() :]
            ends = [ending[: last.end()], call.removesuffix(self._surplus).rstrip()]
        elif closer := re.match(rf"\s*(?:{special.pattern})", gap.removeprefix(ending)):
            # The next speaker's token is all that ends a turn.
            answered = self.dialect.attempt(Chat([ASKS, _calls(), _result()]), False, thinking).rpartition(VALUE)[2]
            after_call = closer.re.match(answered.removeprefix(call)) or closer
            ends = [closer[0], after_call[0]]
            self._closers = tuple(ends)
        else:
            raise Inexact(
                f"it ends an answer with {ending[:40]!r}, and not with a special token, so a model could not learn to "
                "stop. If that is one, add it to tokenizer.special_tokens"
            )
        lasts = (token[0] for end in ends for token in special.finditer(end) if token.end() == len(end))
        self.stop_tokens = tuple(dict.fromkeys(lasts))


def _marked(number: int, role: str, has_content: bool, learned: bool, reasons: bool, calls: int) -> Message:
    message = _calls(f"{MARK}{number}c{{}}x", count=calls) if calls else _result() if role == "tool" else {}
    message |= {"role": role, "content": f"{MARK}{number}x" * has_content}
    if role == "assistant":
        message |= ({REASONING: THOUGHT} if reasons else {}) | ({} if learned else {"train": False})
    return message


def _require_all(shape: Shape, at: int, in_prompt: set[str], in_answer: set[str]) -> None:
    """A template may forget earlier reasoning, and words beside an earlier call, as it will in use."""
    for number, (role, has_content, _, _, calls) in enumerate(shape[: at + 1]):
        shown = in_answer if number == at else in_prompt
        if has_content and str(number) not in shown and not calls:
            raise Inexact(f"it leaves out message {number + 1}, of the role {role}")
        if any(f"{number}c{call}" not in shown for call in range(calls)):
            raise Inexact(f"it leaves out a tool call of message {number + 1}")


def _holds(text: str, part: str) -> bool:
    """A template may change white space."""
    return part in text or "".join(part.split()) in "".join(text.split())
