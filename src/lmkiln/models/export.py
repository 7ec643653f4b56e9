"""The folder that users get: an ordinary transformers model, with its tokenizer, template and sampling defaults."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmkiln.data.templates import PROMPT_FORMAT_FILE, load_prompt_format
from lmkiln.data.tokens import TokenFiles
from lmkiln.models.files import FROM_SCRATCH, VOCABULARY_KEYS, fetch_model, is_from_scratch
from lmkiln.recipe.schema import Sampling
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.stage import stage
from lmkiln.tokenizer.chat_template import ship_template
from lmkiln.tokenizer.definition import Json, read_json

GENERATION_FILE = "generation_config.json"
# The recipe's sampling values take their place.
REPLACED_OPTIONS = {*Sampling.model_fields, "max_length", "_from_model_config"}

# These describe the files as they were saved, which need not be like the base's.
SAVED_KEYS = {*VOCABULARY_KEYS, "architectures", "model_type", "tie_word_embeddings", "transformers_version"}
# These point to what stays behind: a path, code, a file, or the way in which the base's weights were packed.
LEFT_KEYS = {"_name_or_path", "auto_map", "custom_pipelines", "transformers_weights", "quantization_config"}
# Mamba-2's default, in a spelling of infinity on which transformers 4 fails.
NO_TIME_STEP_LIMIT = [0.0, {"__float__": "Infinity"}]
NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
# For models with two kinds of layer: the keys for the rope_theta of full and of sliding attention.
THETA_BY_LAYER = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "olmo3": ("rope_theta", "rope_theta"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
}


@dataclass(frozen=True, kw_only=True)
class ExportedModel(Artifact):
    context_length: int


@stage("export", version=4, result=ExportedModel)
def exported_model(
    weights: Artifact,
    tokenizer: Artifact,
    tokens: TokenFiles,
    sampling: Sampling,
    base: Repo | None = None,
    *,
    out: Path,
) -> Counts:
    """`base` is the model that training started from. Whatever training did not change stays as it is there."""
    from lmkiln.models.tokenizer_class import pin_tokenizer_class
    from lmkiln.models.weight_files import cast_like

    for part in (weights, tokenizer):
        shutil.copytree(part.path, out, copy_function=_link_or_copy, dirs_exist_ok=True)
    context = {"context_length": weights.counts["plan"]["context_length"]}
    folder = fetch_model(base) if base else None
    origin = {FROM_SCRATCH: True} if not folder or is_from_scratch(folder) else {}
    _write_json(out / PROMPT_FORMAT_FILE, read_json(tokens.path / PROMPT_FORMAT_FILE) | context | origin)
    original, options = _settings(folder, "config.json"), _settings(folder, GENERATION_FILE)
    config = exported_config(read_json(out / "config.json"), original, cast_like(folder or out, out))
    # A new model's config has no ids that were meant for this tokenizer.
    ids = _special_ids(config if base else {}, tokens)
    _write_json(out / "config.json", config | ids)
    kept = {key: value for key, value in options.items() if key not in REPLACED_OPTIONS and value is not None}
    padding = {"pad_token_id": kept["pad_token_id"]} if "pad_token_id" in kept else {}
    own = generation_options(sampling, tokens.end_id)
    _write_json(out / GENERATION_FILE, kept | own | padding | _special_ids(ids | kept, tokens))
    if tokens.is_chat:
        ship_template(out, tokens.template_uses, load_prompt_format(out).system)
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


def _special_ids(settings: Json, tokens: TokenFiles) -> Json:
    """The base's own, unless it has no start token or training taught it another end."""
    start, ends, end_id = settings.get("bos_token_id"), settings.get("eos_token_id"), tokens.end_id
    kept = ends if isinstance(ends, list) and end_id in ends else []
    ends = list(dict.fromkeys([*kept, end_id, *tokens.other_end_ids]))
    return {
        "bos_token_id": tokens.opening_id if start is None else start,
        "eos_token_id": ends if kept or tokens.other_end_ids else end_id,
    }


def _link_or_copy(source: str, target: str) -> None:
    """The weights are large, and are never written in place. The small files are rewritten."""
    (os.link if source.endswith(".safetensors") else shutil.copyfile)(source, target)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def exported_config(saved: Json, base: Json, dtype: str) -> Json:
    """`saved` is what transformers wrote after training, with the run's dropout and only today's names."""
    if saved["model_type"] != base.get("model_type"):
        # Only the text part was trained. Its special tokens may be named beside it.
        ids = {key: value for key, value in base.items() if re.fullmatch("(bos|eos|pad)_token_id", key)}
        base = base.get("text_config", {}) | ids
    config = saved | _older_rope_keys(saved) | {key: value for key, value in base.items() if key not in SAVED_KEYS}
    if config.get("time_step_limit") == NO_TIME_STEP_LIMIT:
        del config["time_step_limit"]
    if text := saved.get("text_config"):
        config["text_config"] = exported_config(text, base.get("text_config", {}) | _type_of(text), dtype)
    return {key: value for key, value in config.items() if key not in LEFT_KEYS} | {
        "dtype": dtype,
        "torch_dtype": dtype,
    }


def _type_of(config: Json) -> Json:
    return {"model_type": config["model_type"]}


def _older_rope_keys(config: Json) -> Json:
    """transformers 5 writes only rope_parameters. Programs that do not know that key take their defaults in silence."""
    rope, model_type = config.get("rope_parameters") or {}, config["model_type"]
    older: Json = {}
    if model_type in THETA_BY_LAYER:
        for key, layer in zip(THETA_BY_LAYER[model_type], ("full_attention", "sliding_attention"), strict=True):
            older |= {key: rope[layer]["rope_theta"]} if rope.get(layer) else {}
        rope = rope.get("full_attention") or {}
    else:
        names = NEOX_NAMES if model_type.startswith("gpt_neox") else {}
        older = {name: rope[key] for key in NEOX_NAMES if key in rope for name in (key, names.get(key, key))}
    if (kind := rope.get("rope_type", "default")) != "default":
        older["rope_scaling"] = {key: value for key, value in rope.items() if key not in NEOX_NAMES} | {"type": kind}
    return older
