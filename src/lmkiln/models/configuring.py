"""The transformers config of a new model: the sizes that its depth sets, then the recipe's own values."""

from dataclasses import fields
from importlib.util import find_spec
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lmkiln.errors import KilnError, did_you_mean
from lmkiln.models.sizes import FEED_FORWARD_RATIO, SYNONYMS, Dimensions, suited_sizes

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
