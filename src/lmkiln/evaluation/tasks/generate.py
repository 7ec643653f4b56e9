"""Questions that the model answers in its own words, greedily. A chat model is asked in a user's turn."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

from lmkiln.data.readers.chats import chat_to_answer
from lmkiln.data.readers.columns import plain
from lmkiln.data.templates import PromptFormat
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.tasks.questions import Exam, Question, Row, read_questions
from lmkiln.recipe.evaluation import TaskSettings
from lmkiln.recipe.schema import Sampling
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt
from lmkiln.tokenizer.tool_calls import with_tool_calls

if TYPE_CHECKING:
    from lmkiln.evaluation.generation import TextGenerator

FEWEST_NEW_TOKENS = 64
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def _words(text: str) -> str:
    """Case, spacing and a final full stop do not count."""
    return " ".join(text.casefold().split()).removesuffix(".")


def _last_number(text: str) -> Decimal | None:
    return Decimal(found[-1].replace(",", "")) if (found := NUMBER.findall(text)) else None


def _calls(text: str) -> list[tuple[str, Any]] | None:
    """From JSON: one call or a list, each with its name and arguments, bare or as OpenAI wraps them."""
    try:
        parsed = json.loads(text)
        calls = [call.get("function", call) for call in (parsed if isinstance(parsed, list) else [parsed])]
        named = [(call["name"], call.get("arguments", {})) for call in calls]
        return [(name, json.loads(each) if isinstance(each, str) else each) for name, each in named] or None
    except (ValueError, KeyError, AttributeError, TypeError):
        return None


# Each takes the model's answer and the right one.
MATCHES: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda given, right: _words(given) == _words(right),
    "contains": lambda given, right: _words(right) in _words(given),
    "number": lambda given, right: _last_number(given) == _last_number(right),
    "tool_call": lambda given, right: _calls(given) == _calls(right),
}


def prepare(settings: TaskSettings) -> Exam:
    return read_questions(settings, partial(_question, settings))


def _question(settings: TaskSettings, row: Row) -> Question:
    answer = row.text(str(settings.answer))
    if settings.match == "number" and _last_number(answer) is None:
        raise KilnError(f"{row.place}: the answer {excerpt(answer)} holds no number.")
    if settings.match == "tool_call" and not _calls(answer):
        raise KilnError(f'{row.place}: the answer {excerpt(answer)} is no call, as {{"name": ..., "arguments": ...}}.')
    tools = next((cell for name, cell in row.cells.items() if plain(name) == "tools"), None) or None
    question = Question(*row.prompt(settings.prompt), answer, tools=tools)
    try:
        _chat(question)
    except KilnError as error:
        raise KilnError(f"{row.place}: {error}") from None
    return question


def _chat(question: Question) -> Any:
    return chat_to_answer([{"role": "user", "content": question.prompt}], question.tools)


def score(model: ScoredModel, exam: Exam, settings: TaskSettings, device: str) -> float:
    from lmkiln.evaluation.generation import TextGenerator

    writer, questions = TextGenerator.load(model.folder, device, model.tokenizer), exam.questions
    # No token is shorter than a byte, and the usual one has four.
    longest = max(len(each.answer.encode()) for each in questions) // 2
    sampling = Sampling(temperature=0, max_new_tokens=settings.max_new_tokens or max(FEWEST_NEW_TOKENS, longest))
    if model.prompt_format.is_chat:
        answers = _replies(replace(writer, sampling=sampling, prompt_format=model.prompt_format), questions, settings)
    else:
        answers = _continuations(replace(writer, sampling=sampling, prompt_format=PromptFormat()), questions, settings)
    return sum(map(MATCHES[settings.match], answers, (each.answer for each in questions))) / len(questions)


def _replies(writer: "TextGenerator", questions: list[Question], settings: TaskSettings) -> list[str]:
    replies = map(writer.encoder.chat_template.reply, writer.answer(list(map(_chat, questions))))
    if settings.match == "tool_call":
        called = map(with_tool_calls, replies)
        return [json.dumps(each["tool_calls"]) if each.get("tool_calls") else each["content"] for each in called]
    return [each["content"] for each in replies]


def _continuations(writer: "TextGenerator", questions: list[Question], settings: TaskSettings) -> list[str]:
    """Such a model writes on and on, so its answer ends with the line, or for a number with the paragraph."""
    prompts = [writer.prompt_format.prompt_ids(writer.encoder, {}, each.prompt.rstrip(" ")) for each in questions]
    end = "\n\n" if settings.match == "number" else "\n"
    return [each.text.strip().partition(end)[0] for each in writer.complete(prompts)]
