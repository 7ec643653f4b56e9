"""What llama.cpp computes for each architecture, and so which transformers configs it runs exactly.

It reads a few sizes from the file and takes all else for granted. A config that differs there is refused, since
llama.cpp would load it and compute another model. config.json is read without transformers, which is slow to import.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.definition import Json

Change = Callable[[np.ndarray], np.ndarray]
GEMMA_PERIOD = 6
# By these numbers of layers the runtimes recognise Google's own models, and apply their settings.
GEMMA_27B_LAYERS, GEMMA_SCALED_LAYERS = 62, (34, 48, 62)
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh")


class NotConvertible(KilnError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"This model cannot be written as GGUF: {reason}")


@dataclass(frozen=True)
class Network:
    """A model in llama.cpp's terms."""

    architecture: str
    settings: dict[str, Any]
    """The keys that follow the architecture's name in the file."""
    layer_weights: int
    is_tied: bool
    changes: dict[str, Change] = field(default_factory=dict)
    """By the end of a tensor's name in the file, what is done to it."""
    computed: dict[str, np.ndarray] = field(default_factory=dict)
    needs_head: bool = False
    """Whether the head is written even if it is the embedding."""


def network_of(config: Json, splitting: str | None) -> Network:
    """`splitting` is llama.cpp's name for the way in which a byte-level tokenizer splits text."""
    check_model_type(model_type := config.get("model_type"))
    if config.get("quantization_config"):
        raise NotConvertible("it is quantized already. Name the model that it was made from.")
    convert, defaults = ARCHITECTURES[str(model_type)]
    return convert(defaults | config, splitting)


def check_model_type(model_type: str | None) -> None:
    if model_type not in ARCHITECTURES:
        raise NotConvertible(f"its architecture is {model_type}, and lmkiln converts {', '.join(ARCHITECTURES)}.")


def _require(config: Json, key: str, *computed: object) -> None:
    """A key that is left out has the first of the values."""
    if config.get(key) not in (None, *computed):
        raise NotConvertible(f"its {key} is {config[key]}, but llama.cpp would compute it with {computed[0]}.")


def _rope(config: Json, kinds: tuple[str, ...] = ()) -> Json:
    """From the keys of transformers 4 or 5."""
    parameters = config.get("rope_parameters") or {}
    rope = {"rope_theta": config["rope_theta"]} | (parameters.get("full_attention", parameters) or {})
    if older := config.get("rope_scaling"):
        rope = {"rope_theta": rope["rope_theta"]} | older
    rope["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
    if rope["rope_type"] not in ("default", "linear", *kinds):
        raise NotConvertible(f"its rotary positions are scaled by {rope['rope_type']}, which lmkiln does not convert.")
    _require(config | rope, "partial_rotary_factor", 1.0)
    return rope


def _decoder(config: Json, architecture: str, rope: Json, layer_weights: int) -> Network:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope.dimension_count": head_size,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    return Network(architecture, settings, layer_weights, bool(config.get("tie_word_embeddings")))


def _llama(config: Json, _: str | None) -> Network:
    _require(config, "hidden_act", "silu", "swish")
    network = _decoder(config, "llama", rope := _rope(config, ("llama3",)), layer_weights=9)
    head_size = network.settings["attention.key_length"]

    def interleave(rows: np.ndarray) -> np.ndarray:
        """transformers rotates each half of a head with the other, and llama.cpp each pair of neighbours."""
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    changes = dict.fromkeys(("attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias"), interleave)
    computed = {"rope_freqs.weight": _llama3_divisors(rope, head_size)} if rope["rope_type"] == "llama3" else {}
    return replace(network, changes=dict(changes), computed=computed)


def _llama3_divisors(rope: Json, head_size: int) -> np.ndarray:
    """Frequencies that turn seldom in the original context are divided by the factor, and quick ones stay."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _qwen(config: Json, architecture: str, layer_weights: int) -> Network:
    _require(config, "hidden_act", "silu", "swish")
    slides = "sliding_attention" in (config.get("layer_types") or [])
    if slides or (config.get("use_sliding_window") and not config.get("layer_types")):
        raise NotConvertible("it has sliding windows, but llama.cpp would let every layer see the whole context.")
    return _decoder(config, architecture, _rope(config), layer_weights)


def _qwen2(config: Json, _: str | None) -> Network:
    _require(config, "head_dim", config["hidden_size"] // config["num_attention_heads"])
    return _qwen(config, "qwen2", layer_weights=9)


def _qwen3(config: Json, splitting: str | None) -> Network:
    """Ollama splits the text of any qwen3 by Qwen's own rule, which gives another tokenizer ids that it never saw.

    dots1 has the same layers, but for its experts and for having no shared heads. There, Ollama uses the file's rule.
    """
    _require(config, "attention_bias", False)
    network = _qwen(config, "qwen3", layer_weights=11)
    if splitting == "qwen2":
        return network
    settings = network.settings
    heads, shared = settings["attention.head_count"], settings["attention.head_count_kv"]
    no_experts = {"expert_feed_forward_length": 0, "expert_shared_count": 0, "expert_weights_scale": 1.0}
    dense = no_experts | {"leading_dense_block_count": settings["block_count"], "attention.head_count_kv": heads}

    def for_each_head(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(shared, -1).repeat(heads // shared, axis=0).reshape(-1, rows.shape[1])

    changes: dict[str, Change] = dict.fromkeys(("attn_k.weight", "attn_v.weight"), for_each_head)
    return replace(network, architecture="dots1", settings=settings | dense, changes=changes, needs_head=True)


def _gemma3(config: Json, splitting: str | None) -> Network:
    _require(config, "hidden_activation", *TANH_GELU)
    _require(config, "attention_bias", False)
    _require(config, "use_bidirectional_attention", False)
    _require(config, "attn_logit_softcapping", None)
    if splitting not in (None, "gpt-2"):
        raise NotConvertible("Ollama would split its text by GPT-2's rule, which is not its tokenizer's.")
    network = _decoder(config, "gemma3", rope := _rope(config), layer_weights=13)
    settings, depth = network.settings, config["num_hidden_layers"]
    usual = ["sliding_attention" if (layer + 1) % GEMMA_PERIOD else "full_attention" for layer in range(depth)]
    _require(config, "layer_types", usual)
    _require(config, "sliding_window_pattern", GEMMA_PERIOD)
    local = (config.get("rope_parameters") or {}).get("sliding_attention") or {}
    _require(local, "rope_type", "default")
    slides = config["sliding_window"] < settings["context_length"]
    if slides and depth in GEMMA_SCALED_LAYERS and rope.get("factor") != 8:
        raise NotConvertible(f"Ollama scales the positions of any Gemma 3 of {depth} layers by 8.")
    local_base = float(local.get("rope_theta") or config["rope_local_base_freq"])
    # llama.cpp reads the first name, and Ollama the second.
    own = {"rope.freq_base_swa": local_base, "rope.local.freq_base": local_base}
    own |= {"attention.sliding_window": config["sliding_window"]}
    if cap := config.get("final_logit_softcapping"):
        own["final_logit_softcapping"] = float(cap)
    width_per_head = config["hidden_size"] // config["num_attention_heads"]
    assumed = width_per_head if depth == GEMMA_27B_LAYERS else config["head_dim"]
    query_scale = math.sqrt(assumed / config["query_pre_attn_scalar"])
    # Gemma stores each norm's weight less one. The queries' norm also takes in what their scale differs by.
    changes: dict[str, Change] = {
        "attn_q_norm.weight": lambda weight: (weight + 1) * query_scale,
        "norm.weight": lambda weight: weight + 1,
    }
    return replace(network, settings=settings | own, changes=changes)


def _gpt2(config: Json, _: str | None) -> Network:
    _require(config, "activation_function", *TANH_GELU)
    _require(config, "scale_attn_weights", True)
    _require(config, "scale_attn_by_inverse_layer_idx", False)
    _require(config, "add_cross_attention", False)
    settings = {
        "block_count": config["n_layer"],
        "context_length": config["n_positions"],
        "embedding_length": config["n_embd"],
        "feed_forward_length": config.get("n_inner") or 4 * config["n_embd"],
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": float(config["layer_norm_epsilon"]),
    }
    matrices = ("attn_qkv.weight", "attn_output.weight", "ffn_up.weight", "ffn_down.weight")
    return Network("gpt2", settings, 6, config["tie_word_embeddings"], dict.fromkeys(matrices, np.transpose))


QWEN_DEFAULTS = {"rope_theta": 10_000, "max_position_embeddings": 32_768}
GEMMA_DEFAULTS = {
    "rope_theta": 1_000_000, "rope_local_base_freq": 10_000, "max_position_embeddings": 131_072, "sliding_window": 4096,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
}  # fmt: skip
# By transformers' model_type: the conversion, and transformers' values for the keys that real configs leave out.
ARCHITECTURES: dict[str, tuple[Callable[[Json, str | None], Network], Json]] = {
    "llama": (_llama, {"rope_theta": 10_000, "max_position_embeddings": 2048}),
    "qwen2": (_qwen2, QWEN_DEFAULTS),
    "qwen3": (_qwen3, QWEN_DEFAULTS | {"head_dim": 128}),
    "gemma3_text": (_gemma3, GEMMA_DEFAULTS),
    "gpt2": (_gpt2, {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}),
}
