"""From the name of a model to samples, or to a conversation with it."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lmkiln.data.readers.chats import chat_to_answer
from lmkiln.data.templates import load_prompt_format
from lmkiln.evaluation.prompts import every_combination
from lmkiln.models.export import saved_sampling
from lmkiln.models.files import fetch_model, tokenizer_folder
from lmkiln.pipeline.model_names import resolve_model
from lmkiln.recipe.loading import changed_sampling
from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.encoder import load_encoder
from lmkiln.tokenizer.jinja_sandbox import Message

if TYPE_CHECKING:
    from lmkiln.evaluation.generation import TextGenerator

Watch = Callable[[str], None] | None


def generate_samples(
    model: str,
    prompts: Sequence[str],
    conditions: Mapping[str, str],
    all_levels: bool,
    count: int,
    seed: int | None,
    sampling: Mapping[str, Any],
    watch: Watch,
) -> list[dict[str, Any]]:
    repo = resolve_model(model)
    folder, tokenizer, draw = fetch_model(repo), tokenizer_folder(repo), random.Random(seed)
    prompt_format, chosen = load_prompt_format(tokenizer), changed_sampling(saved_sampling(folder), sampling)
    free = {name: levels for name, levels in prompt_format.levels.items() if name not in conditions}
    asked = [
        (prompt, dict.fromkeys(prompt_format.levels, "") | levels | dict(conditions))
        for prompt in prompts
        for levels in _free_levels(free, all_levels, count, draw)
    ]
    # A wrong condition is refused before torch is imported.
    prompt_format.prompt_ids(load_encoder(tokenizer), asked[0][1], asked[0][0])
    from lmkiln.evaluation.generation import TextGenerator

    writer = replace(TextGenerator.load(folder, tokenizer=tokenizer), sampling=chosen)
    texts = writer.write(asked, draw.getrandbits(63), watch if len(asked) == 1 else None)
    return [
        {"text": text, "prompt": prompt, "conditions": values}
        for text, (prompt, values) in zip(texts, asked, strict=True)
    ]


def _free_levels(free: dict[str, list[str]], all_levels: bool, count: int, draw: random.Random) -> list[dict[str, str]]:
    if all_levels:
        return [levels for levels in every_combination(free) for _ in range(count)]
    return [{name: draw.choice(levels) for name, levels in free.items()} for _ in range(count)]


def generate_answers(
    model: str,
    prompt: str | Sequence[str],
    conditions: Mapping[str, str],
    messages: Sequence[Mapping[str, Any]] | None,
    tools: Sequence[Mapping[str, Any]] | None,
    count: int,
    seed: int | None,
    sampling: Mapping[str, Any],
    watch: Watch,
) -> list[dict[str, Any]]:
    if conditions or not isinstance(prompt, str) or (prompt and messages is not None):
        raise KilnError("With messages or tools, the messages are the whole prompt. Leave out prompt and conditions.")
    chat = chat_to_answer([{"role": "user", "content": prompt}] if messages is None else messages, tools)
    writer = chat_model(model, sampling)
    texts = writer.answer([chat] * count, random.Random(seed).getrandbits(63), watch if count == 1 else None)
    return [
        {"text": text, "message": writer.encoder.chat_template.reply(text), "prompt": prompt, "conditions": {}}
        for text in texts
    ]


def chat_model(model: str, sampling: Mapping[str, Any]) -> "TextGenerator":
    repo = resolve_model(model)
    folder, tokenizer = fetch_model(repo), tokenizer_folder(repo)
    chosen = changed_sampling(saved_sampling(folder), sampling)
    if not load_prompt_format(tokenizer).is_chat:
        raise KilnError(
            f"{model} was not trained on chats. Let it continue a text with `lmkiln generate` and a prompt."
        )
    from lmkiln.evaluation.generation import TextGenerator

    return replace(TextGenerator.load(folder, tokenizer=tokenizer), sampling=chosen)


@dataclass
class Conversation:
    writer: "TextGenerator"
    opening: list[Message]
    """A system message, or nothing."""
    tools: Any
    draw: random.Random
    turns: tuple[Message, ...] = ()
    forgotten: int = 0

    def say(self, role: str, content: str, watch: Watch) -> str:
        """The answer. The earliest exchanges are forgotten where the context has no room for them."""
        turns = [*self.turns, {"role": role, "content": content}]
        starts = [at for at, message in enumerate(turns) if message["role"] == "user"] or [0]
        start = next((at for at in starts if self.writer.has_room(self._chat(turns[at:]))), starts[-1])
        [text] = self.writer.answer([self._chat(turns[start:])], self.draw.getrandbits(63), watch)
        self.turns, self.forgotten = (*turns[start:], self.writer.encoder.chat_template.reply(text)), start
        return text

    def _chat(self, turns: list[Message]) -> Chat:
        return chat_to_answer([*self.opening, *turns], self.tools)
