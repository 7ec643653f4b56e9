"""Byte-level BPE in the form of tokenizer.json, and its splitting patterns in the dialect of Oniguruma."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lmkiln.tokenizer.definition import Definition, Json

# An escape, a character class (which may nest once), a possessive count, or an anchor.
RUST_SYNTAX = re.compile(
    r"\\[xu]\{\w+\}|\\.|\[\^?\]?(?:\\.|\[(?:\\.|[^\]\\])*\]|[^\]\\])*\]|(?P<count>\{\d+(?:,\d*)?\})\+|[$^]"
)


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


def from_rust(pattern: str) -> str:
    """Oniguruma reads {1,3}+ as a repeated count, and takes ^ and $ for the ends of a line, not of the text."""
    anchors = {"^": r"\A", "$": r"\z"}
    return RUST_SYNTAX.sub(lambda found: found["count"] or anchors.get(found[0], found[0]), pattern)


def literal(text: str) -> str:
    return "".join(
        re.escape(character) if character.isprintable() else f"\\x{{{ord(character):X}}}" for character in text
    )


def any_character(characters: Iterable[str]) -> str:
    return f"[{literal(''.join(sorted(characters)))}]"


def longest_of(texts: Iterable[str]) -> str:
    """Matches the longest of the texts. Common beginnings and endings are written once, so 200,000 texts stay small."""
    endings = defaultdict(list)
    for text in texts:
        endings[text[:1]].append(text[1:])
    may_stop = endings.pop("", None) is not None
    beginnings = defaultdict(list)
    for first, rests in endings.items():
        beginnings[longest_of(rests) if rests != [""] else ""].append(first)
    choices = "|".join(sorted(any_character(firsts) + rest for rest, firsts in beginnings.items()))
    if len(beginnings) > 1 or (may_stop and choices):
        return f"(?:{choices}){'?' * may_stop}"
    return choices


def split_step(pattern: str, behavior: str, invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def cut_spellings(definition: Definition, places: dict[str, int], anchored: bool = False) -> None:
    """Cut each spelling at its place before the model sees it, which would otherwise take it for a token of its own."""
    if not places:
        return
    end = r"\z" if anchored else ""
    cuts = "|".join(f"{literal(text[:place])}(?={literal(text[place:])}{end})" for text, place in places.items())
    step = split_step(rf"\A(?:{cuts})" if anchored else cuts, "MergedWithPrevious")
    earlier = definition.spec["pre_tokenizer"]
    definition.spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [earlier, step]} if earlier else step
