"""From the name of a model to samples."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkiln.corpus.framing import load_framing
from lmkiln.models.files import fetch_model
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.encoder import load_encoder
from lmkiln.tokenizer.stages import imported_tokenizer


def generate_samples(
    model: str, prompt: str, conditions: Mapping[str, str], count: int, seed: int | None
) -> list[dict[str, Any]]:
    repo = resolve_repo(_location(model))
    folder, draw = fetch_model(repo), random.Random(seed)
    # Our own exports hold the very tokenizer that they were trained with. Others' may come in any format.
    is_ours = "lmkiln.json" in repo.files
    tokenizer = (
        repo.fetch(["tokenizer.json", "tokenizer_config.json"]) if is_ours else imported_tokenizer(repo, []).path
    )
    framing = load_framing(folder)
    asked = [
        {name: draw.choice(levels) for name, levels in framing.levels.items()} | dict(conditions) for _ in range(count)
    ]
    # A wrong condition is refused before torch is imported.
    framing.prompt_ids(load_encoder(tokenizer), asked[0], prompt)
    from lmkiln.evaluation.writer import Writer

    texts = Writer.load(folder, tokenizer=tokenizer).write(asked, prompt, seed=draw.getrandbits(63))
    return [{"text": text, "conditions": values} for text, values in zip(texts, asked, strict=True)]


def _location(model: str) -> str:
    name, at, label = model.partition("@")
    if not at or Path(model).exists():
        return model
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.registry import model_folder, named_version

    with connection() as client:
        return str(model_folder(client, named_version(client, name, label)))
