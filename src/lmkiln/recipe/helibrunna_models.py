"""Helibrunna's model types, and their sizes in transformers' words."""

from dataclasses import dataclass, field
from typing import Any

from lmkiln.recipe.helibrunna_keys import Keys
from lmkiln.recipe.merging import Settings

XLSTM = "xLSTMLMModel"
MOST_BLOCKS = 10_000
FLAGS = {"tie_word_embeddings", "use_bias"}
FRACTIONS = ("dropout", "eps", "factor", "range", "theta")


@dataclass(frozen=True)
class ModelType:
    architecture: str
    depth: str
    # For each key of the transformers config, Helibrunna's.
    config: dict[str, str]
    # What its own model has, where transformers' default is another.
    fixed: dict[str, Any] = field(default_factory=dict)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


TYPES = {
    XLSTM: ModelType(
        "xlstm",
        "num_blocks",
        {"hidden_size": "embedding_dim", "num_heads": "mlstm_block.mlstm.num_heads"},
        {"num_heads": 4},
    ),
    "mamba": ModelType(
        "mamba",
        "n_layers",
        {"hidden_size": "d_model", "state_size": "d_state", "expand": "expand_factor", "conv_kernel": "d_conv"},
    ),
    "gpt2": ModelType(
        "gpt2", "num_blocks", {"hidden_size": "embedding_dim", "num_attention_heads": "decoder.num_heads"}
    ),
    "transformer": ModelType("gpt2", "n_layers", {"hidden_size": "dim", "num_attention_heads": "n_heads"}),
    "pharia": ModelType(
        "starcoder2",
        "num_hidden_layers",
        _same("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "hidden_act")
        | _same("initializer_range", "attention_dropout", "tie_word_embeddings", "max_position_embeddings")
        | {"use_bias": "attention_bias", "rope_theta": "rope_theta"},
        {"hidden_act": "gelu", "rope_theta": 1_000_000},
    ),
    "minillama": ModelType(
        "llama",
        "n_layer",
        _same("hidden_size", "num_key_value_heads", "hidden_act", "attention_dropout", "rms_norm_eps", "rope_theta")
        | {"num_attention_heads": "n_head", "tie_word_embeddings": "weight_tying"},
    ),
    "llamathree": ModelType(
        "llama",
        "n_layers",
        {"hidden_size": "emb_dim", "num_attention_heads": "n_heads", "num_key_value_heads": "n_kv_groups"}
        | {"intermediate_size": "hidden_dim", "hidden_act": "hidden_activation", "rope_theta": "rope_base"},
    ),
}
WITH_SLSTM = ModelType(
    "xlstm_slstm",
    "num_blocks",
    TYPES[XLSTM].config
    | {"slstm_num_heads": "slstm_block.slstm.num_heads", "dropout": "dropout"}
    | {"conv_kernel": "mlstm_block.mlstm.conv1d_kernel_size", "proj_factor": "mlstm_block.mlstm.proj_factor"}
    | {"qkv_proj_blocksize": "mlstm_block.mlstm.qkv_proj_blocksize"}
    | {"ffn_proj_factor": "slstm_block.feedforward.proj_factor"},
    {"num_heads": 4, "slstm_num_heads": 4},
)
# Two types give the feed-forward width as fc_scale times the width: the key that takes it, and which share of it.
SCALED_WIDTHS = {"transformer": ("n_inner", 1), "minillama": ("intermediate_size", 2 / 3)}


def model_section(keys: Keys) -> Settings:
    if not any(key.startswith("model.") for key in keys.values):
        return {}
    context = {"context_length": keys.take("model.context_length", int)}
    name = keys.take("model.type", str) or XLSTM
    name = XLSTM if name.lower() == "xlstm" else name
    if name not in TYPES:
        keys.leave("model.type", f"transformers has no {name}, so the default architecture stands in")
        return context
    kind = WITH_SLSTM if name == XLSTM and keys.peek("model.slstm_at") else TYPES[name]
    depth = keys.take(f"model.{kind.depth}", int)
    if depth and depth > MOST_BLOCKS:
        raise keys.mistake(f"model.{kind.depth}", f"should be at most {MOST_BLOCKS:,}")
    return {"architecture": kind.architecture, "depth": depth, "config": _config(keys, name, kind, depth)} | context


def _config(keys: Keys, name: str, kind: ModelType, depth: int | None) -> Settings:
    taken = {ours: keys.take(f"model.{theirs}", _kind_of(ours)) for ours, theirs in kind.config.items()}
    config = kind.fixed | {key: value for key, value in taken.items() if value is not None}
    if "rope_theta" in config:
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": float(config.pop("rope_theta"))}
    if name in SCALED_WIDTHS and "hidden_size" in config and (scale := keys.take("model.fc_scale", float)):
        key, share = SCALED_WIDTHS[name]
        config[key] = int(scale * config["hidden_size"] * share)
    if name == "pharia" and keys.peek("model.mlp_bias") == config.get("use_bias", True):
        keys.take("model.mlp_bias", bool)
    if name == XLSTM and (places := keys.take("model.slstm_at", list, str)):
        config["slstm_at"] = list(range(depth or 1)) if places == "all" else places
    # transformers refuses a whole number where it wants a fraction.
    return {key: float(value) if _kind_of(key) is float else value for key, value in config.items()}


def _kind_of(key: str) -> type:
    if key.endswith(FRACTIONS):
        return float
    return bool if key in FLAGS else str if key == "hidden_act" else int
