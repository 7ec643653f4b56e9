"""A model to train or to use: a new one, or one from a folder."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion

from lmkiln.models.architectures import SLSTM_ARCHITECTURE, config_class, slstm_config_class
from lmkiln.models.devices import CPU, Hardware
from lmkiln.models.files import VOCABULARY_KEYS
from lmkiln.models.frozen import FrozenLinear, freeze, place, thaw
from lmkiln.models.loss import balance_weight
from lmkiln.models.weight_files import read_tensors, stored_in, usual_type
from lmkiln.runtime.errors import KilnError, first_line

TOKENS = 8
# Experts take their tokens in groups, whose sizes change the rounding.
TOLERANCE = 1e-4
# Of a GPU's free memory. The rest is for scoring and generating.
SHARE_FOR_WEIGHTS = 0.8

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# Where checkpoints with a vision part keep the text part's weights, as transformers 4 and 5 write them.
TEXT_PART_NAMES = {r"^language_model\.": "", r"^model\.language_model\.": "model."}


def try_out(model: PreTrainedModel) -> None:
    """Raises whatever the model does."""
    model.eval()
    if not is_causal(model):
        raise ValueError("its tokens see later ones.")
    ids = _ids(model)[None, :2]
    if balance_weight(model):
        _try_routing(model, ids)
    options = GenerationConfig(max_new_tokens=2, do_sample=False)
    model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=options)
    model.train()


@torch.no_grad()
def is_causal(model: PreTrainedModel) -> bool:
    """Whether the first half of a text is scored the same when the second half changes."""
    ids, half = _ids(model), TOKENS // 2
    rows = torch.stack([ids, torch.cat([ids[:half], ids[:half]])])
    first, second = model(input_ids=rows, use_cache=False).logits[:, :half]
    return not (first - second).norm() > TOLERANCE * first.norm()


@torch.no_grad()
def _try_routing(model: PreTrainedModel, ids: torch.Tensor) -> None:
    try:
        model(input_ids=ids, use_cache=False, output_router_logits=True)
    except IndexError as error:
        raise ValueError("it has too few layers for any of them to route tokens to experts.") from error


def _ids(model: PreTrainedModel) -> torch.Tensor:
    return torch.arange(TOKENS, device=model.device) % model.config.get_text_config().vocab_size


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


def load_model(
    folder: Path, dropout: float = 0, device: torch.device = CPU, room: float | None = None
) -> PreTrainedModel:
    """Frozen: its weights keep their type, and it computes in fp32. They take at most `room` bytes of the device."""
    model = load_as_stored(folder, dropout)
    freeze(model)
    place(model, device, SHARE_FOR_WEIGHTS * Hardware(device).free_memory if room is None else room)
    try:
        causal = is_causal(model)
    except RuntimeError as error:
        if not re.search("dtype|scalar type", str(error)):
            raise
        # It multiplies by a layer's matrix without calling the layer, as Mamba does.
        causal = is_causal(thaw(model).to(device, torch.float32).requires_grad_(False))
    if not causal:
        raise KilnError(f"{folder} is not a causal language model: its tokens see later ones. Choose one like GPT-2.")
    return model


def load_as_stored(folder: Path, dropout: float = 0) -> PreTrainedModel:
    """Each weight in the type that it has in the files, which are mapped and not read.

    Of a model that also sees or hears, the text part alone.
    """
    whole = _stored_config(folder)
    config = _text_part(whole)
    _set_dropout(config, dropout, but={})
    try:
        stored = stored_in(folder)
        # By default transformers would fetch kernels from the Hub and run them.
        options: dict[str, Any] = {"config": config, "dtype": usual_type(stored), "use_kernels": False}
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            trust_remote_code=False,
            output_loading_info=True,
            key_mapping=None if config is whole else TEXT_PART_NAMES,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            **options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise _does_not_load(folder, error) from error
    if missing := sorted(report["missing_keys"]):
        raise KilnError(f"{folder} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    if misshapen := sorted(name for name, *_ in report["mismatched_keys"]):
        raise KilnError(
            f"{len(misshapen)} of the weights in {folder}, such as {misshapen[0]}, have another shape than its "
            "config.json gives them. Name a model whose weights are whole, in 16 or 32 bits."
        )
    unrounded = _of_other_types(model, folder, {name for name in stored if stored[name][0] != options["dtype"]})
    if config is not whole:
        # transformers saves weights under the names by which it loaded them, which a text model would not find.
        model = type(model).from_pretrained(None, state_dict=model.state_dict(), **options)
    for name, tensor in unrounded.items():
        model.get_parameter_or_buffer(name).data = tensor
    return model


def _of_other_types(model: PreTrainedModel, folder: Path, names: set[str]) -> dict[str, torch.Tensor]:
    """transformers loads in one type, which rounds the few weights that a checkpoint keeps in fp32."""
    if not names:
        return {}
    stand_ins = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    own_names = {id(tensor): name for name, tensor in stand_ins.items()}
    found = {
        spelling: own_names[id(tensor)]
        for name, tensor in revert_weight_conversion(model, stand_ins).items()
        for spelling in (name, name.removeprefix(f"{model.base_model_prefix}."))
        if spelling in names and id(tensor) in own_names
    }
    return {found[name]: tensor for name, tensor in read_tensors(folder, set(found)).items()}


def stored_skeleton(folder: Path) -> PreTrainedModel:
    """The model without its weights, of which config.json alone may be there."""
    config = load_config(folder)
    try:
        dtype = usual_type(stored) if (stored := stored_in(folder)) else config.dtype or torch.float32
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=dtype)
    except (OSError, ValueError, SafetensorError) as error:
        raise _does_not_load(folder, error) from error


def _does_not_load(folder: Path, error: Exception) -> KilnError:
    return KilnError(f"{folder} does not load as a causal language model: {first_line(error)}")


def load_config(folder: Path) -> PreTrainedConfig:
    """That of the model which `load_model` gives."""
    return _text_part(_stored_config(folder))


def _stored_config(folder: Path) -> PreTrainedConfig:
    try:
        if PreTrainedConfig.get_config_dict(folder)[0].get("model_type") == SLSTM_ARCHITECTURE:
            slstm_config_class()
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise KilnError(f"{folder} has no config.json that transformers reads: {first_line(error)}") from error
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        raise KilnError(
            f"{folder} is quantized: its config.json has a quantization_config. lmkiln needs weights of 16 or 32 bits."
            "\nName the model that it was made from. model.quantize packs that one in 4 bits."
        )
    return config


def _text_part(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config itself, unless it holds a language model that can stand alone."""
    text = getattr(config, "text_config", None)
    if not isinstance(text, PreTrainedConfig) or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    # The head belongs to the whole, so the whole says whether it is tied.
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    return text


def context_limit(config: PreTrainedConfig) -> int | None:
    return getattr(config, "max_position_embeddings", None)


@torch.no_grad()
def fit_vocabulary(model: PreTrainedModel, vocab_size: int) -> None:
    """New tokens start from the mean of the old ones, and so leave the model's predictions nearly as they were."""
    known = len(model.get_input_embeddings().weight)
    if vocab_size > known:
        was_frozen = type(model.get_output_embeddings()) is FrozenLinear
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            table[known:] = sum(rows.float().sum(0) for rows in table[:known].split(4096)) / known
        if was_frozen:
            freeze(model)


def _set_dropout(config: PreTrainedConfig, rate: float, but: dict[str, Any]) -> None:
    for name, value in config.to_dict().items():
        if re.search("dropout|pdrop", name) and type(value) in (int, float) and name not in but:
            setattr(config, name, float(rate))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
