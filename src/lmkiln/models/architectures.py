"""The transformers config of a new model: the sizes that its depth sets, then the recipe's own values."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lmkiln.runtime.errors import KilnError, did_you_mean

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

DEFAULT_ARCHITECTURE = "qwen3"
WIDTH_PER_LAYER = 64
HEAD_SIZE = 128
OTHER_HEAD_SIZES = {"mamba2": 32}
SLSTM_ARCHITECTURE = "xlstm_slstm"
ROBERTAS = ("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text", "xmod")
# Architectures that a short trial would pass, or fail without saying why.
UNSUITED = {
    **dict.fromkeys(ROBERTAS, "counts its positions from a padding token, and lmkiln has none. Name bert instead."),
}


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


def width_at(depth: int) -> int:
    return -(-depth * WIDTH_PER_LAYER // HEAD_SIZE) * HEAD_SIZE


def matrix_parameters(depth: int, vocab_size: int) -> int:
    """The default architecture's weights that multiply each token: the layers and the head."""
    width = width_at(depth)
    return depth * (4 + 3 * FEED_FORWARD_RATIO) * width**2 + vocab_size * width


def config_values(architecture: str, depth: int, context_length: int, given: dict[str, Any]) -> dict[str, Any]:
    kind = config_class(architecture)
    _check_keys(architecture, kind, given)

    def chosen(name: str, default: int) -> int:
        value = next((given[key] for key in _spellings(kind, name) if given.get(key) is not None), default)
        if type(value) is not int or value < 1:
            raise KilnError(f"model.config: {name} is {value}, but should be a whole number above zero.")
        return value

    width = chosen("hidden_size", width_at(depth))
    heads = chosen("num_attention_heads", _heads_for(width, OTHER_HEAD_SIZES.get(architecture, HEAD_SIZE)))
    size = Dimensions(chosen("num_hidden_layers", depth), width, heads, context_length)
    return _in_own_words(kind, suited_sizes(architecture, _defaults(kind), size)) | _in_own_words(kind, given)


def config_class(architecture: str) -> type[PreTrainedConfig]:
    if architecture == SLSTM_ARCHITECTURE:
        return slstm_config_class()
    if architecture not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = did_you_mean(architecture, [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, SLSTM_ARCHITECTURE])
        raise KilnError(f"model.architecture: transformers has no causal model {architecture}. {hint}")
    if architecture in UNSUITED:
        raise KilnError(f"model.architecture: {architecture} {UNSUITED[architecture]}")
    kind = CONFIG_MAPPING[architecture]
    if parts := sorted(set(kind.sub_configs) - {"attn_config", "ffn_config"}):
        text_model = getattr(kind.sub_configs.get("text_config"), "model_type", None)
        instead = text_model if text_model in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else DEFAULT_ARCHITECTURE
        raise KilnError(
            f"model.architecture: {architecture} is made of several models ({', '.join(parts)}). "
            f"Name one for text alone, such as {instead}."
        )
    return kind


def slstm_config_class() -> type[PreTrainedConfig]:
    """Also makes the architecture known to transformers' Auto classes."""
    if not find_spec("xlstm"):
        raise KilnError(
            f"{SLSTM_ARCHITECTURE} needs the xlstm package: pip install 'lmkiln[xlstm]'. That brings mlstm_kernels, "
            "which is not open source. model.architecture=xlstm, with mLSTM blocks only, needs neither."
        )
    from lmkiln.models.slstm import XlstmSlstmConfig

    return XlstmSlstmConfig


def _check_keys(architecture: str, kind: type[PreTrainedConfig], given: dict[str, Any]) -> None:
    """transformers accepts any key, and ignores those that it does not know."""
    for name in given:
        if name == "vocab_size":
            raise KilnError("model.config: the tokenizer decides vocab_size. Set tokenizer.vocab_size instead.")
        # A model without heads lets their number pass, so that one recipe can be tried with any architecture.
        if name != "num_attention_heads" and not _in_own_words(kind, {name: None}):
            hint = did_you_mean(name, sorted({*_defaults(kind), *kind.attribute_map}))
            raise KilnError(f"model.config: {architecture} has no key {name}. {hint}")


def _heads_for(width: int, head_size: int) -> int:
    """The most that divide the width and are of at least that size."""
    return next(heads for heads in range(max(1, width // head_size), 0, -1) if width % heads == 0)


def _in_own_words(kind: type[PreTrainedConfig], values: dict[str, Any]) -> dict[str, Any]:
    """Some configs hold one size under two keys, and each gets it. What a config has no key for is left out."""
    keys = _defaults(kind)
    return {key: value for name, value in values.items() for key in _spellings(kind, name) if key in keys}


def _spellings(kind: type[PreTrainedConfig], name: str) -> list[str]:
    for usual, others in SYNONYMS.items():
        if name in (spellings := [usual, kind.attribute_map.get(usual, usual), *others]):
            return spellings
    return [name, kind.attribute_map.get(name, name)]


def _defaults(kind: type[PreTrainedConfig]) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind)}
