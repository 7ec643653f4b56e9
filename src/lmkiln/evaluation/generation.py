"""Generates text from a model, with the prompt that it was trained on."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import torch
from transformers import LogitsProcessorList, PreTrainedModel, RepetitionPenaltyLogitsProcessor
from transformers.generation.streamers import BaseStreamer

from lmkiln.data.templates import PromptFormat, load_prompt_format
from lmkiln.data.tokens import Tokens
from lmkiln.evaluation.prompts import (
    has_few_beginnings,
    held_out_chats,
    held_out_prompts,
    held_out_values,
    level_combinations,
)
from lmkiln.evaluation.reference import GREETING
from lmkiln.models.building import context_limit, load_model
from lmkiln.models.devices import choose_device
from lmkiln.models.export import generation_options, saved_sampling
from lmkiln.models.frozen import in_own_type
from lmkiln.models.kernels import quick_fp32
from lmkiln.recipe.schema import Sampling
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.progress import progress
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.encoder import Encoder, load_encoder

PROMPTS_PER_BATCH = 64
Watcher = Callable[[list[int]], None]

SAMPLES_PER_COMBINATION = 2
SAMPLES_WITHOUT_CONDITIONS = 8
# How the text begins, and the values of the template.
Request = tuple[str, Mapping[str, str]]


def continue_prompts(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    end_id: int,
    context_length: int | None,
    seed: int,
    watch: Watcher | None = None,
    other_end_ids: Sequence[int] = (),
) -> list[list[int]]:
    """The new ids of each, without the end token. `watch` is shown a lone prompt's new ids as they grow."""
    torch.manual_seed(seed)
    stop_ids = [end_id, *other_end_ids]
    drawn: dict[int, list[int]] = {}
    with quick_fp32(model.device), in_own_type(model), progress("Sampling", len(prompts), "samples") as work:
        for batch in _batches(prompts):
            ids = torch.tensor([prompts[number] for number in batch], device=model.device)
            options = _options(sampling, end_id, ids.shape[1], context_length) | {"eos_token_id": stop_ids}
            streamer = _Streamer(watch, ids.shape[1], stop_ids) if watch else None
            rows = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)
            drawn |= zip(batch, rows[:, ids.shape[1] :].tolist(), strict=True)
            if not watch:
                work.advance(len(batch))
    return [_until(stop_ids, drawn[number]) for number in range(len(prompts))]


def _batches(prompts: Sequence[list[int]]) -> Iterator[list[int]]:
    """Prompts of one length go together, so none is padded."""
    by_length: dict[int, list[int]] = {}
    for number, prompt in enumerate(prompts):
        by_length.setdefault(len(prompt), []).append(number)
    for numbers in by_length.values():
        yield from (numbers[start : start + PROMPTS_PER_BATCH] for start in range(0, len(numbers), PROMPTS_PER_BATCH))


def _options(sampling: Sampling, end_id: int, prompt_length: int, context_length: int | None) -> dict[str, Any]:
    # transformers' own penalty counts the prompt, and would keep the template's words out of the text.
    penalty = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty), prompt_ignore_length=prompt_length)
    own = {"max_new_tokens": _room(prompt_length, sampling, context_length), "repetition_penalty": 1.0}
    return generation_options(sampling, end_id) | own | {"logits_processor": LogitsProcessorList([penalty])}


def _room(prompt_length: int, sampling: Sampling, context_length: int | None) -> int:
    if context_length is None:
        return sampling.max_new_tokens
    if prompt_length > context_length:
        raise KilnError(f"The prompt has {prompt_length} tokens, but the model sees only {context_length}. Shorten it.")
    return min(sampling.max_new_tokens, context_length + 1 - prompt_length)


def _until(stop_ids: list[int], ids: list[int]) -> list[int]:
    return list(takewhile(lambda token: token not in stop_ids, ids))


class _Streamer(BaseStreamer):
    def __init__(self, watch: Watcher, prompt_length: int, stop_ids: list[int]) -> None:
        self.watch, self.prompt_length, self.stop_ids = watch, prompt_length, stop_ids
        self.ids: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        self.ids += value.flatten().tolist()
        self.watch(_until(self.stop_ids, self.ids[self.prompt_length :]))

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: int
    """With the end token."""
    is_cut: bool


@dataclass(frozen=True)
class TextGenerator:
    model: PreTrainedModel
    encoder: Encoder
    prompt_format: PromptFormat
    sampling: Sampling

    @classmethod
    def load(cls, folder: Path, device: str = "auto", tokenizer: Path | None = None) -> Self:
        model = load_model(folder, device=choose_device(device))
        return cls(
            model, load_encoder(tokenizer or folder), load_prompt_format(tokenizer or folder), saved_sampling(folder)
        )

    def write(self, asked: Sequence[Request], seed: int = 0, watch: Callable[[str], None] | None = None) -> list[str]:
        """A text for each request. `watch` is shown a lone one as it grows."""
        prompts = [self.prompt_format.prompt_ids(self.encoder, values, start) for start, values in asked]

        def text_of(number: int, ids: list[int]) -> str:
            start, written = asked[number][0], self._text_after(prompts[number], ids)
            if self.prompt_format.is_chat:
                return written
            # The space after the template's last word came with the text's first token.
            return start + written if start or not self.prompt_format.template else written.removeprefix(" ")

        drawn = self._continue(prompts, seed, (lambda ids: watch(text_of(0, ids))) if watch else None)
        return [text_of(number, ids) for number, ids in enumerate(drawn)]

    def answer(self, chats: Sequence[Chat], seed: int = 0, watch: Callable[[str], None] | None = None) -> list[str]:
        """The next turn of each chat as the model writes it, with any reasoning and calls."""
        prompts = [self.prompt_format.chat_prompt_ids(self.encoder, chat) for chat in chats]
        drawn = self._continue(prompts, seed, (lambda ids: watch(self._text_after(prompts[0], ids))) if watch else None)
        return list(map(self._text_after, prompts, drawn))

    def complete(self, prompts: list[list[int]], seed: int = 0) -> list[Completion]:
        """What follows each prompt, and whether the model ended it."""
        limit, completions = context_limit(self.model.config), []
        for prompt, ids in zip(prompts, self._continue(prompts, seed), strict=True):
            is_cut = len(ids) == _room(len(prompt), self.sampling, limit)
            completions.append(Completion(self._text_after(prompt, ids), len(ids) + (not is_cut), is_cut))
        return completions

    def has_room(self, chat: Chat) -> bool:
        """For the prompt, and a quarter of the context for the answer."""
        return len(self.prompt_format.chat_prompt_ids(self.encoder, chat)) <= 0.75 * self._limit

    def showcase(self, holdout: Tokens, rows: pa.RecordBatch) -> list[dict[str, Any]]:
        """Samples for every level of every condition, or else from held-out prompts."""
        if self.prompt_format.is_chat:
            return self._answers(held_out_chats(rows))
        if columns := self.prompt_format.columns:
            return self._samples(
                ({"fields": {name: each[name] for name in columns}}, self.prompt_format.prompt_ids(self.encoder, each))
                for each in held_out_values(rows, self.prompt_format)
            )
        if has_few_beginnings(holdout):
            return self._samples(({}, ids) for ids in held_out_prompts(holdout, SAMPLES_WITHOUT_CONDITIONS))
        repeats = SAMPLES_PER_COMBINATION if self.prompt_format.levels else SAMPLES_WITHOUT_CONDITIONS
        asked = [("", values) for values in level_combinations(self.prompt_format.levels) for _ in range(repeats)]
        return [
            {"conditions": values, "text": text} for (_, values), text in zip(asked, self.write(asked), strict=True)
        ]

    def greeting(self) -> str | None:
        """A chat model's answer to a question that is not from the data, and so may be published."""
        samples = self._answers([Chat([{"role": "user", "content": GREETING}])] if self.prompt_format.is_chat else [])
        return samples[0]["messages"][-1]["content"] if samples else None

    def _answers(self, chats: Iterable[Chat]) -> list[dict[str, Any]]:
        """The `messages` of each end with the model's."""
        prompts = ((chat._asdict(), self.prompt_format.chat_prompt_ids(self.encoder, chat)) for chat in chats)
        return [
            sample | {"messages": [*sample["messages"], self.encoder.chat_template.reply(sample["text"])]}
            for sample in self._samples(prompts)
        ]

    def _samples(self, prompts: Iterable[tuple[dict[str, Any], list[int]]]) -> list[dict[str, Any]]:
        """After the first few that fit. Each comes with what is known of it."""
        fitting = list(islice((each for each in prompts if len(each[1]) <= self._limit), SAMPLES_WITHOUT_CONDITIONS))
        drawn = self._continue([prompt for _, prompt in fitting], seed=0)
        return [
            {"conditions": {}, **known, "after": self.encoder.decode(prompt), "text": self._text_after(prompt, ids)}
            for (known, prompt), ids in zip(fitting, drawn, strict=True)
        ]

    @property
    def _limit(self) -> float:
        return context_limit(self.model.config) or float("inf")

    def _continue(self, prompts: list[list[int]], seed: int, watch: Watcher | None = None) -> list[list[int]]:
        limit = context_limit(self.model.config)
        end_id, *others = self.prompt_format.stop_ids(self.encoder)
        return continue_prompts(self.model, prompts, self.sampling, end_id, limit, seed, watch, others)

    def _text_after(self, prompt: list[int], ids: list[int]) -> str:
        # Decoded alone, the new ids could lose the space that they begin with.
        whole = self.encoder.decode(prompt + ids)
        return whole[len(commonprefix([whole, self.encoder.decode(prompt)])) :]  # noqa: RUF071 (not paths)
