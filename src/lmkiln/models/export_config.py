"""An export's config.json: the base's own settings, in words that transformers 4 and Ollama read too."""

import re

from lmkiln.models.building import VOCABULARY_KEYS
from lmkiln.tokenizer.definition import Json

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
