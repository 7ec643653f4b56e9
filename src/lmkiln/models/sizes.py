"""Sizes that suit a width, in each architecture's own words.

A config's defaults describe its makers' model, often one of many billions of weights.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Values = dict[str, Any]

FEED_FORWARD_RATIO = 3
EXPERTS = 8
EXPERTS_PER_TOKEN = 2
CHUNK_TOKENS = 64
HYBRID_PERIOD = 4
# The usual name of a size, and what some configs call it instead.
SYNONYMS = {
    "num_hidden_layers": ("decoder_layers", "num_decoder_layers", "num_layers", "num_blocks"),
    "hidden_size": ("embedding_dim",),
    "num_attention_heads": ("decoder_attention_heads", "num_decoder_attention_heads", "num_heads"),
    "intermediate_size": ("decoder_ffn_dim", "ffn_dim", "ffn_hidden_size", "dff", "dim_ff"),
    "max_position_embeddings": ("max_seq_len", "max_target_positions"),
}
# Further widths. They shrink with the model's own, and so keep their proportions.
PROPORTIONAL = re.compile(r"\w+_intermediate_size|intermediate_size_mlp|\w+_lora_rank|expert_ffn_hidden_size")


@dataclass(frozen=True)
class Dimensions:
    depth: int
    width: int
    heads: int
    context_length: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def attending_layers(self) -> list[int]:
        """Of a hybrid. Counted from the last, since transformers cannot generate with one that has none."""
        return sorted(range(self.depth - 1, -1, -HYBRID_PERIOD))


def suited_sizes(architecture: str, defaults: Values, size: Dimensions) -> Values:
    """Under their usual names, and with many that this architecture will not have."""
    shrunk = {
        name: _round_up(value * size.width // defaults["hidden_size"], 16)
        for name, value in defaults.items()
        if PROPORTIONAL.fullmatch(name) and type(value) is int and value > 0 and "hidden_size" in defaults
    }
    special = SPECIAL_SIZES.get(architecture, lambda _: {})(size)
    return shrunk | _common(size) | _experts(size, defaults) | _attention_variants(size, defaults) | special


def _common(size: Dimensions) -> Values:
    return {
        "num_hidden_layers": size.depth,
        "hidden_size": size.width,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.heads,
        "head_dim": size.head_size,
        "intermediate_size": FEED_FORWARD_RATIO * size.width,
        "max_position_embeddings": size.context_length,
        "tie_word_embeddings": False,
        # Without these, BERT and its kin let a token see the one that it is to predict.
        "is_decoder": True,
        "causal": True,
    }


def _experts(size: Dimensions, defaults: Values) -> Values:
    counts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    values = dict.fromkeys(counts, EXPERTS) | dict.fromkeys(("num_experts_per_tok", "moe_k"), EXPERTS_PER_TOKEN)
    # A default of none, or of one, means that the model is dense or takes one expert. That stays.
    fewer = {name: count for name, count in values.items() if (defaults.get(name) or 0) > count}
    return fewer | {"n_group": 1, "topk_group": 1, "moe_intermediate_size": size.width}


def _attention_variants(size: Dimensions, defaults: Values) -> Values:
    half = size.head_size // 2
    values = {"query_pre_attn_scalar": size.head_size, "rotary_dim": half, "mamba_chunk_size": CHUNK_TOKENS}
    if "qk_rope_head_dim" in defaults:
        values |= {"qk_rope_head_dim": half, "qk_nope_head_dim": half, "v_head_dim": size.head_size, "head_dim": half}
    values |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), size.heads)
    values |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), size.head_size)
    return values | {"mamba_n_heads": 2 * size.heads, "mamba_d_ssm": 2 * size.width}


def _mamba2(size: Dimensions) -> Values:
    """Its heads share twice the width."""
    return {"head_dim": 2 * size.head_size, "n_groups": 1, "state_size": 64, "chunk_size": CHUNK_TOKENS}


def _xlstm(size: Dimensions) -> Values:
    # Its cache rounds these two widths up to a multiple of 64 and its layers do not, so they must be one already.
    keys, values = _round_up(size.width // 2, 64), _round_up(size.width, 64)
    return {"qk_dim_factor": keys / size.width, "v_dim_factor": values / size.width}


def _hybrid(size: Dimensions, recurrent: str = "linear_attention", attention: str = "full_attention") -> Values:
    return {"layer_types": [attention if layer in size.attending_layers else recurrent for layer in range(size.depth)]}


def _jamba(size: Dimensions) -> Values:
    period = min(HYBRID_PERIOD, size.depth)
    return {"attn_layer_period": period, "attn_layer_offset": period - 1}


def _nemotron_h(size: Dimensions) -> Values:
    """Its feed-forward parts count as layers of their own."""
    layers = [kind for mixer in _hybrid(size)["layer_types"] for kind in (mixer, "mlp")]
    mamba = {"mamba_num_heads": 4 * size.heads, "mamba_head_dim": size.head_size // 2}
    return mamba | {"layer_types": layers, "n_groups": 1, "chunk_size": CHUNK_TOKENS}


HYBRIDS = ("bailing_hybrid", "granitemoehybrid", "kimi_linear", "qwen3_5_text", "qwen3_next")
SPECIAL_SIZES: dict[str, Callable[[Dimensions], Values]] = {
    **dict.fromkeys(HYBRIDS, _hybrid),
    **dict.fromkeys(("lfm2", "lfm2_moe"), lambda size: _hybrid(size, recurrent="conv")),
    "bamba": lambda size: {"attn_layer_indices": size.attending_layers},
    "deepseek_v2": lambda size: {"num_experts_per_tok": EXPERTS_PER_TOKEN},
    "jamba": _jamba,
    "nemotron_h": _nemotron_h,
    "recurrent_gemma": lambda size: {"block_types": ["recurrent", "recurrent", "attention"][-size.depth :]},
    "zamba2": lambda size: _hybrid(size, attention="hybrid"),
    "gpt_neo": lambda size: {"attention_types": [[["global"], size.depth]]},
    "mamba2": _mamba2,
    "xlstm": _xlstm,
}


def _round_up(value: int, multiple: int) -> int:
    return max(1, -(-value // multiple)) * multiple
