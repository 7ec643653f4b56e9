"""The recipe's `model` and `tokenizer`."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from lmkiln.recipe.section import Section

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# How special tokens are usually spelled.
SPECIAL_SPELLING = r"<\|\w+\|>"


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
    quantize: Literal["nf4"] | None = Field(default=None, exclude_if=lambda packing: packing is None)
    """With lora, keep the frozen matrices in 4 bits while training (QLoRA)."""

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
        if self.quantize and not self.lora:
            raise ValueError("Weights in 4 bits cannot be trained themselves. Set lora.rank too, or remove quantize.")
        return self


class Tokenizer(Section):
    kind: Literal["pretrained", "bpe", "unigram", "whitespace"] | None = None
    """By default pretrained if there is a source or a pretrained model, else bpe."""
    source: str | None = None
    """The file, folder or Hub repo of a pretrained tokenizer. By default the pretrained model's."""
    revision: str | None = None
    """The branch, tag or commit of that Hub repo."""
    pattern: str | None = None
    """How a .tiktoken source splits text: gpt2, cl100k, o200k or a regular expression."""
    vocab_size: Annotated[int, Field(ge=3, le=2**24)] | None = None
    """The number of tokens to train, special ones included. By default suits the corpus."""
    sample_mb: PositiveFloat | None = None
    """The most text to train on, in MB. By default 64, or 16 for unigram."""
    seed: NonNegativeInt = 0
    """Chooses that sample."""
    special_tokens: list[Annotated[str, Field(min_length=2)]] = Field(default_factory=list)
    """Tokens to add for the template's use."""
    chat_template: str | None = None
    """For chats: chatml, or a Jinja template. By default the tokenizer's own."""

    @field_validator("chat_template")
    @classmethod
    def _is_a_template(cls, template: str | None) -> str | None:
        if template not in (None, "chatml") and not ("{" in str(template) and "messages" in str(template)):
            raise ValueError("Give chatml, or the text of a Jinja template that writes out `messages`.")
        return template

    @property
    def all_special_tokens(self) -> list[str]:
        """With those that the chat template spells."""
        template = CHATML if self.chat_template == "chatml" else self.chat_template or ""
        return list(dict.fromkeys([*self.special_tokens, *re.findall(SPECIAL_SPELLING, template)]))

    @model_validator(mode="after")
    def _is_imported_or_trained(self) -> Self:
        if self.source and self._asks_for_training:
            raise ValueError("A tokenizer from a source is not trained. Give source, or kind and vocab_size.")
        if self.kind == "pretrained" and self.vocab_size:
            raise ValueError("A pretrained tokenizer keeps its size. Remove vocab_size, or set kind to bpe.")
        if (self.revision or self.pattern) and not self.source:
            raise ValueError("revision and pattern describe a source. Give source too, or remove them.")
        return self

    @property
    def _asks_for_training(self) -> bool:
        return self.kind not in (None, "pretrained") or self.vocab_size is not None

    def check_against(self, model: Base) -> None:
        if model.pretrained and self._asks_for_training:
            raise ValueError(
                f"{model.pretrained} knows only the ids of its own tokenizer, so a new one cannot be trained for it. "
                "Remove tokenizer.kind and tokenizer.vocab_size, or train from scratch with model.depth."
            )
        if self.kind == "pretrained" and not self.repo_for(model):
            raise ValueError("tokenizer.kind is pretrained, but which one? Set tokenizer.source or model.pretrained.")

    def repo_for(self, model: Base) -> tuple[str, str | None] | None:
        """The location and revision to import, or None when a tokenizer is trained."""
        if self.source:
            return self.source, self.revision
        return (model.pretrained, model.revision) if model.pretrained else None
