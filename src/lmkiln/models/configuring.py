"""The transformers config of a new model: the sizes that its depth sets, then the recipe's own values."""

from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lmkiln.errors import KilnError, did_you_mean

DEFAULT_ARCHITECTURE = "qwen3"
WIDTH_PER_LAYER = 64
HEAD_SIZE = 128
FEED_FORWARD_RATIO = 3


def width_at(depth: int) -> int:
    return -(-depth * WIDTH_PER_LAYER // HEAD_SIZE) * HEAD_SIZE


def matrix_parameters(depth: int, vocab_size: int) -> int:
    """The default architecture's weights that multiply each token: the layers and the head."""
    width = width_at(depth)
    return depth * (4 + 3 * FEED_FORWARD_RATIO) * width**2 + vocab_size * width


def config_values(architecture: str, depth: int, context_length: int, given: dict[str, Any]) -> dict[str, Any]:
    kind = config_class(architecture, given)
    given = {kind.attribute_map.get(name, name): value for name, value in given.items()}

    def chosen(name: str, default: int) -> int:
        return given.get(kind.attribute_map.get(name, name)) or default

    width = chosen("hidden_size", width_at(depth))
    heads = chosen("num_attention_heads", max(1, width // HEAD_SIZE))
    sizes = {
        "num_hidden_layers": depth,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "intermediate_size": FEED_FORWARD_RATIO * width,
        "max_position_embeddings": context_length,
        "tie_word_embeddings": False,
    }
    named = {kind.attribute_map.get(name, name): value for name, value in sizes.items()}
    return {name: value for name, value in named.items() if name in _keys(kind)} | given


def config_class(architecture: str, given: dict[str, Any]) -> type[PreTrainedConfig]:
    """Checks the names, since transformers accepts any key and ignores those that it does not know."""
    if architecture not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = did_you_mean(architecture, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        raise KilnError(f"model.architecture: transformers has no causal model {architecture}. {hint}")
    kind = CONFIG_MAPPING[architecture]
    known = _keys(kind) | set(kind.attribute_map)
    for name in given:
        if name not in known:
            raise KilnError(f"model.config: {architecture} has no key {name}. {did_you_mean(name, sorted(known))}")
    return kind


def _keys(kind: type[PreTrainedConfig]) -> set[str]:
    return {field.name for field in fields(kind)}
