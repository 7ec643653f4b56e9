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
        fingerprint([inputs.parts, spec.sampling, inputs.tasks]),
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

    return f"version {GATE_VERSION}, {spec.gate.model_dump_json()}"


def _settings(spec: Recipe, inputs: Inputs, with_defaults: bool) -> list[Any]:
    places = dict.fromkeys([*Origin.model_fields, *ClusterSettings.model_fields, "clean", "map"], True)
    left_out: Any = {
        **dict.fromkeys(["name", "sampling", "evaluate", "gate", "export", "publish"], True),
        "data": places | {"holdout": {"source", "split"}, "mix": True},
        "tokenizer": {"source", "revision"},
        "model": set(Base.model_fields),
        "train": set(Execution.model_fields),
        "retrain": set(Retention.model_fields),
    }
    parts = []
    for name, part in spec.parts.items():
        settings = part.model_dump(mode="json", exclude_defaults=not with_defaults, exclude=left_out)
        # A section that holds only what is left out counts as none.
        stated = {
            title: {key: value for key, value in (keys or {}).items() if value != {}}
            for title, keys in settings.items()
        }
        sections = {title: keys for title, keys in stated.items() if keys}
        parts.append([name, spec.shares[name], sections, fingerprint(resolve_cleaning(part.data))])
    # The questions are kept out of the text.
    questions = [value_checksum(task.exam.questions) for task in inputs.tasks.values() if task.exam.questions]
    return [parts, questions, fingerprint([inputs.tokenizer, inputs.model])]


def tokenizer_request(spec: Recipe, inputs: Inputs) -> str:
    settings = spec.tokenizer.model_dump(exclude_defaults=True, exclude={"source", "revision"})
    return value_checksum([settings, fingerprint(inputs.tokenizer)])


def model_request(spec: Recipe, inputs: Inputs) -> str:
    """Without LoRA or QLoRA, which is merged and so leaves the model's shape as it was."""
    settings = spec.model.model_dump(
        mode="json", exclude_defaults=True, exclude={*Base.model_fields, "lora", "quantize"}
    )
    return value_checksum([settings, fingerprint(inputs.model)])
