"""The folder that users get: an ordinary transformers model, with its tokenizer, template and sampling defaults."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmkiln.corpus.framing import FRAMING_FILE
from lmkiln.recipe.sampling import Sampling
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import stage


@stage("export", version=2)
def exported_model(
    weights: Artifact, tokenizer: Artifact, tokens: Artifact, sampling: Sampling, *, out: Path
) -> Counts:
    from lmkiln.models.tokenizer_class import pin_tokenizer_class

    end_id = tokens.counts["end_id"]
    special_ids = {"bos_token_id": tokens.counts["opening_id"], "eos_token_id": end_id}
    for part in (weights, tokenizer):
        shutil.copytree(part.path, out, copy_function=_link_or_copy, dirs_exist_ok=True)
    context = {"context_length": weights.counts["plan"]["context_length"]}
    _write_json(out / FRAMING_FILE, json.loads((tokens.path / FRAMING_FILE).read_bytes()) | context)
    _write_json(out / "config.json", json.loads((out / "config.json").read_bytes()) | special_ids)
    _write_json(out / "generation_config.json", generation_options(sampling, end_id) | special_ids)
    pin_tokenizer_class(out, weights.counts["plan"]["architecture"])
    return context


def generation_options(sampling: Sampling, end_id: int) -> dict[str, Any]:
    """In transformers' words, which has no temperature of zero."""
    drawn = sampling.temperature > 0
    options = sampling.model_dump(exclude=set() if drawn else {"temperature", "top_k", "top_p"})
    return options | {"do_sample": drawn, "eos_token_id": end_id, "pad_token_id": end_id}


def saved_sampling(folder: Path) -> Sampling:
    """A model's own defaults, where it has any. Those meant for another runtime, such as a top_k of -1, give way."""
    path = folder / "generation_config.json"
    saved = json.loads(path.read_bytes()) if path.exists() else {}
    given = {name: saved[name] for name in Sampling.model_fields if saved.get(name) is not None}
    given |= {"temperature": 0} if saved.get("do_sample") is False else {}
    try:
        return Sampling(**given)
    except ValidationError as error:
        unusable = {mistake["loc"][0] for mistake in error.errors()}
        return Sampling(**{name: value for name, value in given.items() if name not in unusable})


def _link_or_copy(source: str, target: str) -> None:
    """The weights are large and stay as they are. The small files are rewritten."""
    (os.link if source.endswith(".safetensors") else shutil.copyfile)(source, target)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
