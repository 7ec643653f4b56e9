"""Which tokenizer is imported or trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from lmkiln.recipe.model import Base
from lmkiln.recipe.section import Section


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
