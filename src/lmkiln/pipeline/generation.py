"""From the name of a model to samples."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lmkiln.data.templates import load_prompt_format
from lmkiln.evaluation.prompts import every_combination
from lmkiln.models.export import saved_sampling
from lmkiln.models.files import fetch_model, tokenizer_folder
from lmkiln.pipeline.model_names import resolve_model
from lmkiln.recipe.loading import changed_sampling
from lmkiln.tokenizer.encoder import load_encoder


def generate_samples(
    model: str,
    prompts: Sequence[str],
    conditions: Mapping[str, str],
    all_levels: bool,
    count: int,
    seed: int | None,
    sampling: Mapping[str, Any],
    watch: Callable[[str], None] | None,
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
