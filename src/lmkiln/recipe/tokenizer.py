"""Which tokenizer is imported or trained."""

from typing import Literal

from lmkiln.recipe.section import Section


class Tokenizer(Section):
    kind: Literal["pretrained", "bpe", "unigram", "whitespace"] | None = None
    """By default pretrained if there is a source or a pretrained model, else bpe."""
    source: str | None = None
    """The file, folder or Hub repo of a pretrained tokenizer. By default the pretrained model's."""
    revision: str | None = None
    """The branch, tag or commit of that Hub repo."""
    vocab_size: int | None = None
    """The number of tokens to train."""
    special_tokens: list[str] = []
    """Tokens to add for the template's use."""
