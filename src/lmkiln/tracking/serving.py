"""What `mlflow.pyfunc.load_model` and `mlflow models serve` load: a version that answers in OpenAI's shapes.

Registered versions name this module, so it must keep its name.
"""

import json
import random
import threading
import time
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from mlflow.exceptions import MlflowException
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from lmkiln.data.readers.messages import BadRow, linked, read_messages, read_tools
from lmkiln.evaluation.generation import Completion, TextGenerator
from lmkiln.recipe.loading import changed_sampling
from lmkiln.recipe.schema import Sampling
from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.tool_calls import with_tool_calls

Json = dict[str, Any]
Stop = Annotated[str, Field(min_length=1)]
MOST_CHOICES = 128


class Request(BaseModel):
    """A key that would have no effect is refused, unless its value asks for nothing."""

    model_config = ConfigDict(extra="forbid")

    messages: Annotated[list[Any], Field(min_length=1)] | None = None
    tools: list[Any] = []
    prompt: str | Annotated[list[str], Field(min_length=1, strict=True)] | None = None
    conditions: dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]] = {}
    n: int = Field(1, ge=1)
    seed: int | None = None
    stop: Stop | list[Stop] = []

    max_new_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_tokens", "max_completion_tokens"))
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None

    model: str = "lmkiln"
    user: str = ""
    stream: Literal[False] = False
    echo: Literal[False] = False
    logprobs: Literal[False] = False
    tool_choice: Literal["auto"] = "auto"
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0


@dataclass(frozen=True)
class ServedModel:
    generator: TextGenerator
    # The server answers in several threads, and torch has one seed for all.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def predict(self, data: Any) -> Json | list[str]:
        """Bare prompts, as MLflow's other text models take them, give bare texts."""
        try:
            if isinstance(data, dict):
                return self._answer(_read_request(data))
            prompts = data.tolist() if hasattr(data, "tolist") else data
            return [choice["text"] for choice in self._answer(_read_request({"prompt": prompts}))["choices"]]
        except (KilnError, BadRow) as error:
            # Of any other error, the server tells only the type.
            said = (
                error.fault.cause if isinstance(error, BadRow) else str(error).replace("--condition", "the condition")
            )
            raise MlflowException.invalid_parameter_value(said) from None

    def _answer(self, request: Request) -> Json:
        draw, prompt_format = random.Random(request.seed), self.generator.prompt_format
        given = [self._chat_or_start(request)] if request.messages else _listed(request.prompt)
        if len(given) * request.n > MOST_CHOICES:
            raise KilnError(f"One request may ask for {MOST_CHOICES} texts at most. Lower n, or send fewer prompts.")
        asked = [
            (each, {name: draw.choice(levels) for name, levels in prompt_format.levels.items()} | request.conditions)
            for each in given
            for _ in range(request.n)
        ]
        prompts = [self._prompt_ids(each, conditions) for each, conditions in asked]
        sampling = changed_sampling(self.generator.sampling, request.model_dump(include=set(Sampling.model_fields)))
        with self.lock:
            written = replace(self.generator, sampling=sampling).complete(prompts, draw.getrandbits(63))
        choices = [
            {"index": index, **self._choice(request, completion, each), "logprobs": None, "conditions": conditions}
            for index, (completion, (each, conditions)) in enumerate(zip(written, asked, strict=True))
        ]
        read, wrote = sum(map(len, prompts[:: request.n])), sum(completion.tokens for completion in written)
        return {
            "id": f"{'chatcmpl' if request.messages else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if request.messages else "text_completion",
            "created": int(time.time()),
            "model": request.model,
            "choices": choices,
            "usage": {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote},
        }

    def _chat_or_start(self, request: Request) -> Chat | str:
        messages = linked(read_messages(request.messages, "messages", {}))
        if not self.generator.prompt_format.is_chat:
            if request.tools or [message["role"] for message in messages] != ["user"]:
                raise KilnError("This model was not trained on chats. Send a prompt, or one user message to continue.")
            return messages[0]["content"]
        if request.conditions:
            raise KilnError("A chat has no conditions. Send the system message among the messages.")
        return Chat(messages, read_tools(request.tools, "tools") or None)

    def _prompt_ids(self, given: Chat | str, conditions: dict[str, str]) -> list[int]:
        prompt_format, encoder = self.generator.prompt_format, self.generator.encoder
        if isinstance(given, Chat):
            return prompt_format.chat_prompt_ids(encoder, given)
        return prompt_format.prompt_ids(encoder, conditions, given)

    def _choice(self, request: Request, completion: Completion, given: Chat | str) -> Json:
        text, prompt_format = completion.text, self.generator.prompt_format
        stops = [at for stop in _listed(request.stop) if (at := text.find(stop)) >= 0]
        text, reason = text[: min(stops, default=None)], "length" if completion.is_cut and not stops else "stop"
        if prompt_format.template and not given:
            # The space after the template's last word came with the text's first token.
            text = text.removeprefix(" ")
        if not request.messages:
            return {"text": text, "finish_reason": reason}
        if not isinstance(given, Chat):
            return {"message": {"role": "assistant", "content": text}, "finish_reason": reason}
        offered = [tool["function"]["name"] for tool in given.tools or ()]
        message = with_tool_calls(self.generator.encoder.chat_template.reply(text), offered)
        if calls := message.get("tool_calls"):
            message |= {"content": message["content"] or None, "tool_calls": list(map(_openai_call, calls))}
        return {"message": message, "finish_reason": "tool_calls" if calls and reason == "stop" else reason}


def _openai_call(call: Json) -> Json:
    """Mistral's template takes back only ids of nine characters."""
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    return call | {"id": uuid.uuid4().hex[:9], "function": function}


def _read_request(data: Json) -> Request:
    try:
        request = Request(**{key: value for key, value in data.items() if value is not None})
    except ValidationError as error:
        mistake = error.errors()[0]
        cause = "it is not supported" if mistake["type"] == "extra_forbidden" else mistake["msg"]
        raise KilnError(f"The request's {mistake['loc'][0]} cannot be used: {cause}.") from None
    if (request.messages is None) == (request.prompt is None) or (request.tools and not request.messages):
        raise KilnError("Send either messages, with any tools, or a prompt.")
    return request


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _load_pyfunc(folder: str) -> ServedModel:
    """MLflow calls this by its name."""
    return ServedModel(TextGenerator.load(Path(folder)))
