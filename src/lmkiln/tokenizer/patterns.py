"""Regular expressions for Oniguruma, the engine inside tokenizer.json."""

import re
from collections import defaultdict
from collections.abc import Iterable

from lmkiln.tokenizer.definition import Definition, Json

# An escape, a character class (which may nest once), a possessive count, or an anchor.
RUST_SYNTAX = re.compile(
    r"\\[xu]\{\w+\}|\\.|\[\^?\]?(?:\\.|\[(?:\\.|[^\]\\])*\]|[^\]\\])*\]|(?P<count>\{\d+(?:,\d*)?\})\+|[$^]"
)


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
