"""Draws continuations of prompts from a model."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
from transformers import LogitsProcessorList, PreTrainedModel, RepetitionPenaltyLogitsProcessor
from transformers.generation.streamers import BaseStreamer

from lmkiln.errors import KilnError
from lmkiln.models.export import generation_options
from lmkiln.models.kernels import quick_fp32
from lmkiln.progress import progress
from lmkiln.recipe.sampling import Sampling

PROMPTS_PER_BATCH = 64
Watcher = Callable[[list[int]], None]


def continue_prompts(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    end_id: int,
    context_length: int | None,
    seed: int,
    watch: Watcher | None = None,
) -> list[list[int]]:
    """The new ids of each, without the end token. `watch` is shown a lone prompt's new ids as they grow."""
    torch.manual_seed(seed)
    drawn: dict[int, list[int]] = {}
    with quick_fp32(model.device), progress("Sampling", len(prompts), "samples") as work:
        for batch in _batches(prompts):
            ids = torch.tensor([prompts[number] for number in batch], device=model.device)
            options = _options(sampling, end_id, ids.shape[1], context_length)
            streamer = _Streamer(watch, ids.shape[1], end_id) if watch else None
            rows = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)
            drawn |= zip(batch, rows[:, ids.shape[1] :].tolist(), strict=True)
            if not watch:
                work.advance(len(batch))
    return [_until(end_id, drawn[number]) for number in range(len(prompts))]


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


def _until(end_id: int, ids: list[int]) -> list[int]:
    return list(takewhile(lambda token: token != end_id, ids))


class _Streamer(BaseStreamer):
    def __init__(self, watch: Watcher, prompt_length: int, end_id: int) -> None:
        self.watch, self.prompt_length, self.end_id = watch, prompt_length, end_id
        self.ids: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        self.ids += value.flatten().tolist()
        self.watch(_until(self.end_id, self.ids[self.prompt_length :]))

    def end(self) -> None:
        pass
