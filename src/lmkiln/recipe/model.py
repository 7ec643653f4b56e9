"""Which model is trained."""

import json
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from lmkiln.recipe.section import Section


class Base(Section):
    pretrained: str | None = None
    """The folder or Hub repo of a model to fine-tune."""
    revision: str | None = None
    """The branch, tag or commit of that Hub repo."""


class Lora(Section):
    rank: PositiveInt
    """Train adapters of this rank, and leave the pretrained weights as they are."""
    alpha: PositiveInt | None = None
    """The adapters count alpha over rank times. By default twice the rank."""
    targets: list[str] | None = None
    """The names of the layers to adapt, such as q_proj. By default all linear ones but the head."""


class Shape(Section):
    depth: PositiveInt | None = None
    """Layers of a model trained from scratch. Sets its width, rates, batch and horizon. By default suits the corpus."""
    architecture: str | None = None
    """The `model_type` of any causal model of transformers. By default qwen3."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Values for that architecture's transformers config, over those that the depth sets."""
    context_length: PositiveInt | None = None
    """The most tokens that the model sees at once. By default enough for the longest example."""
    lora: Lora | None = None
    """Fine-tune with LoRA."""

    @field_validator("config")
    @classmethod
    def _is_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """It reaches the trainer as JSON, where an infinity would turn into null."""
        try:
            return json.loads(json.dumps(config, allow_nan=False))
        except (TypeError, ValueError):
            raise ValueError("it may hold only texts, finite numbers, true, false, null, lists and mappings.") from None


class Model(Base, Shape):
    @model_validator(mode="after")
    def _is_pretrained_or_new(self) -> Self:
        if self.pretrained and (self.depth or self.architecture or self.config):
            raise ValueError("Give pretrained, or depth, architecture and config, but not both.")
        if self.lora and not self.pretrained:
            raise ValueError("lora adapts a pretrained model. Name one in model.pretrained.")
        return self
