"""What every importer returns."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lmkiln.tokenizer.definition import Definition

Encode = Callable[[list[str]], list[list[int]]]


@dataclass(frozen=True)
class Original:
    """The engine that the source was made for, and that the conversion must match."""

    name: str
    encode: Encode
    # Not the tokenizers library: its vocabulary was translated, and it knows nothing of added tokens.
    is_foreign: bool = True
    # A unigram model may split the same text in two ways at one score.
    is_tie: Callable[[list[int], list[int]], bool] = lambda expected, got: False
    # For the text after an added token, if that is not encoded like a whole one.
    encode_after_token: Encode | None = None


@dataclass(frozen=True)
class Imported:
    definition: Definition
    original: Original
    notes: list[str] = field(default_factory=list)
