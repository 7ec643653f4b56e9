"""A model to train or to use: a new one, or one from a folder."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from lmkiln.errors import KilnError, first_line
from lmkiln.models.configuring import SLSTM_ARCHITECTURE, config_class, slstm_config_class
from lmkiln.models.trial import is_causal, try_out

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY_KEYS = ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size")


def new_model(architecture: str, values: dict[str, Any], vocab_size: int, dropout: float = 0) -> PreTrainedModel:
    kind = config_class(architecture)
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    try:
        config = kind(**no_tokens | values | {key: vocab_size for key in VOCABULARY_KEYS if hasattr(kind, key)})
        _set_dropout(config, dropout, but=values)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if model.device.type != "meta":
            try_out(model)
    except Exception as error:  # transformers and its validators raise many kinds
        if "allocate memory" in str(error):
            raise
        raise KilnError(
            f"{architecture} does not work as a language model with these sizes: {_one_line(error)}\n"
            f"Change them in model.config (the keys are those of {kind.__name__}), or choose another architecture."
        ) from error
    return model


def load_model(folder: Path, dropout: float = 0) -> PreTrainedModel:
    config = load_config(folder)
    _set_dropout(config, dropout, but={})
    try:
        # By default transformers would fetch kernels from the Hub and run them.
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            output_loading_info=True,
        )
    except (OSError, ValueError) as error:
        raise KilnError(f"{folder} does not load as a causal language model: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise KilnError(f"{folder} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    if not is_causal(model):
        raise KilnError(f"{folder} is not a causal language model: its tokens see later ones. Choose one like GPT-2.")
    return model


def load_config(folder: Path) -> PreTrainedConfig:
    try:
        if PreTrainedConfig.get_config_dict(folder)[0].get("model_type") == SLSTM_ARCHITECTURE:
            slstm_config_class()
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise KilnError(f"{folder} has no config.json that transformers reads: {first_line(error)}") from error


def context_limit(config: PreTrainedConfig) -> int | None:
    return getattr(config, "max_position_embeddings", None)


@torch.no_grad()
def fit_vocabulary(model: PreTrainedModel, vocab_size: int) -> None:
    """New tokens start from the mean of the old ones, and so leave the model's predictions nearly as they were."""
    known = len(model.get_input_embeddings().weight)
    if vocab_size > known:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            table[known:] = table[:known].mean(dim=0)


def _set_dropout(config: PreTrainedConfig, rate: float, but: dict[str, Any]) -> None:
    for name, value in config.to_dict().items():
        if re.search("dropout|pdrop", name) and type(value) in (int, float) and name not in but:
            setattr(config, name, float(rate))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
