"""Checksums of what a recipe asks for. Sources count by their bytes, and speed and place not at all."""

from lmkiln.corpus.cleaning import resolve_cleaning
from lmkiln.recipe.model import Base
from lmkiln.recipe.preparation import Spreading
from lmkiln.recipe.reading import Origin
from lmkiln.recipe.retraining import Keeping
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.training import Execution
from lmkiln.store.checksums import value_checksum
from lmkiln.store.keys import fingerprint
from lmkiln.tasks.download import Inputs


def request_tag(spec: Recipe, inputs: Inputs) -> str:
    """A run that has it has reached a verdict on this very data and recipe."""
    places = dict.fromkeys([*Origin.model_fields, *Spreading.model_fields, "clean"], True)
    parts = [
        spec.model_dump(exclude_defaults=True, exclude={"data", "tokenizer", "model", "train", "retrain", "publish"}),
        spec.data.model_dump(mode="json", exclude_defaults=True, exclude=places | {"holdout": True}),
        spec.data.holdout.model_dump(exclude_defaults=True, exclude={"source", "split"}),
        spec.train.model_dump(exclude_defaults=True, exclude=set(Execution.model_fields)),
        spec.retrain.model_dump(exclude_defaults=True, exclude=set(Keeping.model_fields)),
        fingerprint([inputs.data, inputs.holdout, resolve_cleaning(spec.data), spec.model.lora]),
        tokenizer_request(spec, inputs),
        model_request(spec, inputs),
    ]
    return f"lmkiln.request.{value_checksum(parts)[:32]}"


def tokenizer_request(spec: Recipe, inputs: Inputs) -> str:
    settings = spec.tokenizer.model_dump(exclude_defaults=True, exclude={"source", "revision"})
    return value_checksum([settings, fingerprint(inputs.tokenizer)])


def model_request(spec: Recipe, inputs: Inputs) -> str:
    """Without LoRA, which is merged and so leaves the model's shape as it was."""
    settings = spec.model.model_dump(mode="json", exclude_defaults=True, exclude={*Base.model_fields, "lora"})
    return value_checksum([settings, fingerprint(inputs.model)])
