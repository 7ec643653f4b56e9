"""Draws continuations of prompts from a model."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from transformers import GenerationConfig, PreTrainedModel

from lmkiln.errors import KilnError
from lmkiln.models.export import generation_options
from lmkiln.recipe.sampling import Sampling

PROMPTS_PER_BATCH = 64


def continue_prompts(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    end_id: int,
    context_length: int | None,
    seed: int,
) -> list[list[int]]:
    """The new ids of each, without the end token. Prompts of one length go together, so none is padded."""
    torch.manual_seed(seed)
    by_length: dict[int, list[int]] = {}
    for number, prompt in enumerate(prompts):
        by_length.setdefault(len(prompt), []).append(number)
    drawn: dict[int, list[int]] = {}
    for length, numbers in by_length.items():
        options = generation_options(sampling, end_id) | {"max_new_tokens": _room(length, sampling, context_length)}
        for start in range(0, len(numbers), PROMPTS_PER_BATCH):
            batch = numbers[start : start + PROMPTS_PER_BATCH]
            ids = torch.tensor([prompts[number] for number in batch], device=model.device)
            rows = model.generate(
                ids, attention_mask=torch.ones_like(ids), generation_config=GenerationConfig(**options)
            )
            drawn |= zip(batch, rows[:, length:].tolist(), strict=True)
    return [list(takewhile(lambda token: token != end_id, drawn[number])) for number in range(len(prompts))]


def _room(prompt_length: int, sampling: Sampling, context_length: int | None) -> int:
    if context_length is None:
        return sampling.max_new_tokens
    if prompt_length > context_length:
        raise KilnError(f"The prompt has {prompt_length} tokens, but the model sees only {context_length}. Shorten it.")
    return min(sampling.max_new_tokens, context_length + 1 - prompt_length)
