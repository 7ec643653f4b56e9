"""Byte-level BPE in the form of tokenizer.json, where a printable character stands for each byte."""

import math
from collections.abc import Iterable
from itertools import pairwise

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lmkiln.tokenizer.definition import Definition


def _byte_characters() -> str:
    """A byte that Latin-1 prints stands for itself. The others take the characters from U+0100 on."""
    spare = iter(range(256, 512))
    return "".join(chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256))


BYTE_CHARACTERS = _byte_characters()


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(BYTE_CHARACTERS)


def byte_level_bpe(vocab: dict[str, int], merges: Iterable[tuple[str, str]]) -> Definition:
    """With GPT-2's way of splitting text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    definition = Definition.of(tokenizer)
    definition.spec["model"] |= {"vocab": vocab, "merges": list(merges)}
    return definition


def bpe_from_ranks(ranks: dict[bytes, int]) -> Definition:
    """Ranks let any two neighbours merge that spell a token, while tokenizer.json lists the pairs.

    Until a token forms, its bytes merge among themselves just as they would alone, whatever surrounds them.
    So each token only ever forms from one pair, and that list of pairs encodes exactly like the ranks.
    """
    vocab = {spell(token): rank for token, rank in sorted(ranks.items(), key=lambda item: item[1])}
    return byte_level_bpe(vocab, filter(None, (_last_merge(token, vocab) for token in vocab)))


def _last_merge(token: str, ranks: dict[str, int]) -> tuple[str, str] | None:
    parts = list(token)
    gains = [ranks.get(left + right, math.inf) for left, right in pairwise(parts)]
    while len(parts) > 2:
        if (best := min(gains)) == math.inf:
            return None
        place = gains.index(best)
        parts[place] += parts.pop(place + 1)
        del gains[place]
        if place > 0:
            gains[place - 1] = ranks.get(parts[place - 1] + parts[place], math.inf)
        if place < len(gains):
            gains[place] = ranks.get(parts[place] + parts[place + 1], math.inf)
    return (parts[0], parts[1]) if len(parts) == 2 else None
