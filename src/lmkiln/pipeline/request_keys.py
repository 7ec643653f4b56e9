"""Checksums of what a recipe asks for. Sources count by their bytes, and speed and place not at all."""

from typing import Any

from lmkiln.data.cleaning import resolve_cleaning
from lmkiln.pipeline.preparation import Inputs
from lmkiln.recipe.data import ClusterSettings, Origin
from lmkiln.recipe.model import Base
from lmkiln.recipe.schema import Recipe, Retention
from lmkiln.recipe.training import Execution
from lmkiln.store.checksums import value_checksum
from lmkiln.store.stage import Stage, fingerprint


def request_tag(spec: Recipe, inputs: Inputs) -> str:
    """The run that has it has reached a verdict on this very data and recipe, with these defaults and stages."""
    from lmkiln.data.preprocessing import preprocess
    from lmkiln.data.tokenizing import tokenize
    from lmkiln.evaluation.stage import evaluated
    from lmkiln.models.export import exported_model
    from lmkiln.tokenizer.stages import converted_tokenizer, trained_tokenizer
    from lmkiln.training.stage import trained_weights

    stages: list[Stage[Any]] = [
        preprocess,
        converted_tokenizer,
        trained_tokenizer,
        tokenize,
        trained_weights,
        exported_model,
        evaluated,
    ]
    parts = [
        _settings(spec, inputs, with_defaults=True),
        fingerprint([inputs.data, inputs.holdout, spec.sampling]),
        [each.version for each in stages],
        gate_request(spec),
    ]
    return f"lmkiln.request.{value_checksum(parts)[:32]}"


def standing_tag(champion: int | None) -> str:
    """The value of that tag: the verdict stands while this is the champion."""
    return f"champion {champion}"


def recipe_request(spec: Recipe, inputs: Inputs) -> str:
    """What the user has asked of the model. Neither new data nor an upgrade changes it."""
    return value_checksum(_settings(spec, inputs, with_defaults=False))


def gate_request(spec: Recipe) -> str:
    from lmkiln.evaluation.gate import GATE_VERSION

    return f"version {GATE_VERSION}, tolerance {spec.gate.tolerance}"


def _settings(spec: Recipe, inputs: Inputs, with_defaults: bool) -> list[Any]:
    places = dict.fromkeys([*Origin.model_fields, *ClusterSettings.model_fields, "clean"], True)
    left_out: Any = {
        **dict.fromkeys(["name", "sampling", "gate", "export", "publish"], True),
        "data": places | {"holdout": {"source", "split"}},
        "tokenizer": {"source", "revision"},
        "model": set(Base.model_fields),
        "train": set(Execution.model_fields),
        "retrain": set(Retention.model_fields),
    }
    settings = spec.model_dump(mode="json", exclude_defaults=not with_defaults, exclude=left_out)
    # A section that holds only what is left out counts as none.
    stated = {
        name: {key: value for key, value in (part or {}).items() if value != {}} for name, part in settings.items()
    }
    found = fingerprint([resolve_cleaning(spec.data), inputs.tokenizer, inputs.model])
    return [{name: part for name, part in stated.items() if part}, found]


def tokenizer_request(spec: Recipe, inputs: Inputs) -> str:
    settings = spec.tokenizer.model_dump(exclude_defaults=True, exclude={"source", "revision"})
    return value_checksum([settings, fingerprint(inputs.tokenizer)])


def model_request(spec: Recipe, inputs: Inputs) -> str:
    """Without LoRA or QLoRA, which is merged and so leaves the model's shape as it was."""
    settings = spec.model.model_dump(
        mode="json", exclude_defaults=True, exclude={*Base.model_fields, "lora", "quantize"}
    )
    return value_checksum([settings, fingerprint(inputs.model)])
