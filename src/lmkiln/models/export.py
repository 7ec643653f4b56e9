"""The folder that users get: an ordinary transformers model, with its tokenizer, template and sampling defaults."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmkiln.corpus.framing import FRAMING_FILE
from lmkiln.models.files import fetch_model
from lmkiln.recipe.sampling import Sampling
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import stage
from lmkiln.tokenizer.definition import Json, read_json

GENERATION_FILE = "generation_config.json"
# The recipe's sampling values take their place.
REPLACED_OPTIONS = {*Sampling.model_fields, "max_length", "_from_model_config"}


@stage("export", version=3)
def exported_model(
    weights: Artifact, tokenizer: Artifact, tokens: Artifact, sampling: Sampling, base: Repo | None = None, *, out: Path
) -> Counts:
    """`base` is the model that training started from. Whatever training did not change stays as it is there."""
    from lmkiln.models.export_config import exported_config
    from lmkiln.models.export_dtype import cast_like
    from lmkiln.models.tokenizer_class import pin_tokenizer_class

    for part in (weights, tokenizer):
        shutil.copytree(part.path, out, copy_function=_link_or_copy, dirs_exist_ok=True)
    context = {"context_length": weights.counts["plan"]["context_length"]}
    _write_json(out / FRAMING_FILE, read_json(tokens.path / FRAMING_FILE) | context)
    folder = fetch_model(base) if base else None
    original, options = _settings(folder, "config.json"), _settings(folder, GENERATION_FILE)
    config = exported_config(read_json(out / "config.json"), original, cast_like(folder or out, out))
    # A new model's config has no ids that were meant for this tokenizer.
    ids = _special_ids(config if base else {}, tokens)
    _write_json(out / "config.json", config | ids)
    kept = {key: value for key, value in options.items() if key not in REPLACED_OPTIONS and value is not None}
    padding = {"pad_token_id": kept["pad_token_id"]} if "pad_token_id" in kept else {}
    own = generation_options(sampling, tokens.counts["end_id"])
    _write_json(out / GENERATION_FILE, kept | own | padding | _special_ids(ids | kept, tokens))
    pin_tokenizer_class(out, config["model_type"])
    for path in out.rglob("*.safetensors"):
        # safetensors writes through a temporary file, which only its owner may read.
        shutil.copymode(out / "config.json", path)
    return context


def generation_options(sampling: Sampling, end_id: int) -> dict[str, Any]:
    """In transformers' words, which has no temperature of zero."""
    drawn = sampling.temperature > 0
    options = sampling.model_dump(exclude=set() if drawn else {"temperature", "top_k", "top_p"})
    return options | {"do_sample": drawn, "eos_token_id": end_id, "pad_token_id": end_id}


def saved_sampling(folder: Path) -> Sampling:
    """A model's own defaults, where it has any. Those meant for another runtime, such as a top_k of -1, give way."""
    saved = _settings(folder, GENERATION_FILE)
    given = {name: saved[name] for name in Sampling.model_fields if saved.get(name) is not None}
    given |= {"temperature": 0} if saved.get("do_sample") is False else {}
    try:
        return Sampling(**given)
    except ValidationError as error:
        unusable = {mistake["loc"][0] for mistake in error.errors()}
        return Sampling(**{name: value for name, value in given.items() if name not in unusable})


def _settings(folder: Path | None, name: str) -> Json:
    return read_json(folder / name) if folder and (folder / name).exists() else {}


def _special_ids(settings: Json, tokens: Artifact) -> Json:
    """The base's own, unless it has no start token or training taught it another end."""
    start, ends, end_id = settings.get("bos_token_id"), settings.get("eos_token_id"), tokens.counts["end_id"]
    return {
        "bos_token_id": tokens.counts["opening_id"] if start is None else start,
        "eos_token_id": ends if isinstance(ends, list) and end_id in ends else end_id,
    }


def _link_or_copy(source: str, target: str) -> None:
    """The weights are large, and are never written in place. The small files are rewritten."""
    (os.link if source.endswith(".safetensors") else shutil.copyfile)(source, target)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
