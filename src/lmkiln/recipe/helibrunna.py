"""Turns Helibrunna's YAML files into a recipe. docs/other-tools.md has the table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmkiln.recipe.loading import MAX_RECIPE_BYTES, Settings, merge
from lmkiln.recipe.mistakes import describe_mistakes
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.yaml_text import parse_yaml
from lmkiln.runtime.errors import KilnError

SECTIONS = {"training", "model", "dataset", "tokenizer"}
# OmegaConf, which reads these files, lets one value stand for another.
REFERENCE = re.compile(r"\$\{([\w.]+)\}")
LARGEST = 10**15
KINDS = {int: "a whole number", float: "a number", str: "a text", bool: "true or false", list: "a list"}

XLSTM = "xLSTMLMModel"
MOST_BLOCKS = 10_000
FLAGS = {"tie_word_embeddings", "use_bias"}
FRACTIONS = ("dropout", "eps", "factor", "range", "theta")

PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
ACCELERATE_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
TOKENIZERS = {kind: kind for kind in ("whitespace", "bpe", "pretrained")}
REASONS = {
    r"training\.output_dir": "models are kept under LMKILN_HOME, and registered in MLflow",
    r"training\.wandb_project": "runs are tracked in MLflow, under the recipe's name",
    r"training\.log_every_step": "a recipe does not set how often the curves get a point",
    r"tokenizer\.fill_token": "padding carries no loss, so it needs no token",
    r"tokenizer\.pretrained_class": "a tokenizer's own files say what it is",
    r"model\.(\w+_token_id|vocab_size)": "the tokenizer decides it",
    r"model\.base_model": "a card names a base model only if model.pretrained does",
    r"model\..*": "no counterpart is known; model.config takes transformers' own keys",
    r".*": "a recipe has no such setting",
}


class Keys:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.values: dict[str, Any] = {}
        self.files: dict[str, Path] = {}
        self.reasons: dict[str, str] = {}
        self._taken: set[str] = set()
        for path in paths:
            given = dict(_leaves(_read(path)))
            # An xLSTM's file names no type, and still replaces that of an earlier file.
            if any(key.startswith("model.mlstm_block.") for key in given):
                self.values.pop("model.type", None)
            self.values |= given
            self.files |= dict.fromkeys(given, path)

    def peek(self, key: str) -> Any:
        value = self.values.get(key)
        reference = isinstance(value, str) and REFERENCE.fullmatch(value)
        return self.values.get(reference[1], value) if reference else value

    def take(self, key: str, *kinds: type) -> Any:
        """The value, which now counts as carried over, or None if there is none."""
        self._taken.add(key)
        value = self.peek(key)
        if value is not None and type(value) not in kinds and not (type(value) is int and float in kinds):
            raise self.mistake(key, f"should be {' or '.join(KINDS[kind] for kind in kinds)}")
        if type(value) in (int, float) and not abs(value) < LARGEST:
            raise self.mistake(key, f"should be a number under {LARGEST:.0e}")
        return value

    def take_choice(self, key: str, choices: dict[str, Any]) -> Any:
        value = self.take(key, str)
        if value is not None and value not in choices:
            raise self.mistake(key, f"should be one of {', '.join(choices)}")
        return choices.get(value)

    def leave(self, key: str, reason: str) -> None:
        self._taken.discard(key)
        self.reasons[key] = reason

    def left(self) -> list[str]:
        return [key for key in self.values if key not in self._taken]

    def mistake(self, key: str, problem: str) -> KilnError:
        return KilnError(f"{self.files[key]}: {key} is {self.values[key]!r:.80}, but {problem}.")


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise KilnError(f"{path} is not a file. Name Helibrunna's YAML files, in the order that it was given them.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise KilnError(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, too large for one of Helibrunna's files.")
    settings = parse_yaml(path.read_bytes(), str(path))
    if isinstance(settings, dict) and {"name", "data", "train"} & set(settings):
        raise KilnError(f"{path} is a recipe already. Run it with lmkiln train.")
    if not isinstance(settings, dict) or not SECTIONS & set(settings):
        raise KilnError(f"{path} is not one of Helibrunna's files: it has none of {', '.join(sorted(SECTIONS))}.")
    return settings


def _leaves(settings: dict[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{section}{name}.")
        else:
            yield f"{section}{name}", value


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


@dataclass(frozen=True)
class Imported:
    recipe: Settings
    not_carried: dict[str, str]  # Helibrunna's key, and why
    notes: list[str]


def import_helibrunna(paths: Sequence[Path]) -> Imported:
    """Later files go over earlier ones. The result may be a part of a recipe, as a file may be a part of a job."""
    keys = Keys(paths)
    sections = {
        "name": _name(keys),
        "data": _data(keys),
        "tokenizer": _tokenizer(keys),
        "model": model_section(keys),
        "train": _train(keys),
        "publish": _card(keys),
    }
    recipe = _without_gaps(sections)
    _validate(recipe, paths)
    return Imported(recipe, {key: _reason(keys, key) for key in keys.left()}, _notes(recipe))


def _name(keys: Keys) -> str | None:
    name = keys.take("training.model_name", str)
    return name and re.sub(r"[^\w.-]+", "-", name).strip(".-")


def _data(keys: Keys) -> Settings:
    given = keys.take("dataset.hugging_face_ids", list, str) or keys.take("dataset.hugging_face_id", str) or []
    sources = [f"hf://datasets/{repo}" for repo in ([given] if isinstance(given, str) else given)]
    return {"source": sources[0] if len(sources) == 1 else sources, "text": "text"} if sources else {}


def _tokenizer(keys: Keys) -> Settings:
    kind = keys.take_choice("tokenizer.type", TOKENIZERS)
    if kind == "pretrained":
        return {"kind": kind, "source": keys.take("tokenizer.pretrained_id", str)}
    return {"kind": kind, "vocab_size": keys.take("tokenizer.vocab_size", int)}


def _train(keys: Keys) -> Settings:
    if not any(key.startswith("training.") for key in keys.values):
        return {}
    batch = keys.take("training.batch_size", int)
    saves = keys.take("training.save_every_step", int)
    if saves is not None and saves < 1:
        keys.leave("training.save_every_step", "checkpoints cannot be turned off, since a run resumes from them")
    if keys.take("training.lr_decay_until_steps", int, str) not in (None, "auto"):
        keys.leave("training.lr_decay_until_steps", "the rate always falls until the last step")
    return {
        "epochs": keys.take("training.num_epochs", float),
        "batch_size": batch and batch * (keys.take("training.gradient_accumulation_steps", int) or 1),
        "optimizer": "adamw",
        "lr": keys.take("training.lr", float),
        "weight_decay": keys.take("training.weight_decay", float),
        "warmup": keys.take("training.lr_warmup_steps", int, str),
        "schedule": "cosine",
        "final_lr_fraction": keys.take("training.lr_decay_factor", float),
        "precision": _precision(keys),
        "weight_precision": _weight_precision(keys),
        "compile": keys.take("training.torch_compile", bool),
        "checkpoint_every": saves if saves and saves > 0 else None,
    }


def _card(keys: Keys) -> Settings:
    card = {"description": keys.take("description", str)}
    for name in ("tags", "languages"):
        given = keys.take(f"model.{name}", str, list)
        card[name] = [word.strip() for word in given.split(",") if word.strip()] if isinstance(given, str) else given
    return card


def _precision(keys: Keys) -> str | None:
    """There are two switches for it, and the one that names a half precision to accelerate goes first."""
    launched = keys.take_choice("training.mixed_precision", ACCELERATE_PRECISIONS)
    enabled = keys.take("training.enable_mixed_precision", bool)
    named = keys.take_choice("training.amp_precision", PRECISIONS)
    own = "fp32" if enabled is False else named
    chosen = launched if launched in ("bf16", "fp16") else own or launched
    if enabled is not False and named and named != chosen:
        keys.leave("training.amp_precision", f"training.mixed_precision asks for {chosen}")
    return chosen


def _weight_precision(keys: Keys) -> str | None:
    precision = keys.take_choice("training.weight_precision", PRECISIONS)
    if precision != "fp16":
        return precision
    keys.leave("training.weight_precision", "weights are kept in fp32 or bf16, since small updates vanish in fp16")
    return None


def _without_gaps(settings: Settings) -> Settings:
    inner = {key: _without_gaps(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in inner.items() if value not in (None, {})}


def _validate(recipe: Settings, paths: Sequence[Path]) -> None:
    try:
        Recipe.model_validate(merge({"name": "part", "data": {"source": "part"}}, recipe))
    except ValidationError as error:
        place = f"The recipe made from {', '.join(map(str, paths))}"
        raise KilnError(describe_mistakes(error, lambda key: place)) from None


def _reason(keys: Keys, key: str) -> str:
    usual = next(reason for pattern, reason in REASONS.items() if re.fullmatch(pattern, key, re.DOTALL))
    return keys.reasons.get(key, usual)


def _notes(recipe: Settings) -> list[str]:
    notes = []
    if missing := [key for key in ("name", "data.source") if key.partition(".")[0] not in recipe]:
        notes.append(
            f"The recipe still needs {' and '.join(missing)}: import the job's other files with it, or add that."
        )
    if "batch_size" in recipe.get("train", {}):
        notes.append("train.batch_size counts all devices. If the job ran on several, multiply it by their number.")
    if recipe.get("model", {}).get("architecture") == WITH_SLSTM.architecture:
        notes.append("sLSTM blocks need an extra: pip install 'lmkiln[xlstm]'.")
    return notes
