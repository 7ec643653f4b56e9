"""Turns Helibrunna's YAML files into a recipe. docs/helibrunna.md has the table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from lmkiln.errors import KilnError
from lmkiln.recipe.helibrunna_keys import Keys
from lmkiln.recipe.helibrunna_models import WITH_SLSTM, model_section
from lmkiln.recipe.merging import Settings, merge
from lmkiln.recipe.mistakes import describe_mistakes
from lmkiln.recipe.schema import Recipe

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
