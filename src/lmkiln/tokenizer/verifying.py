"""Checks a written tokenizer against the engine that its source was made for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from lmkiln.errors import KilnError
from lmkiln.tokenizer.definition import TOKENIZER_FILE, Definition, Json
from lmkiln.tokenizer.importers.imported import Encode, Imported, Original

MISMATCHES_SHOWN = 3


@dataclass(frozen=True)
class Verified:
    texts: int
    ties: int


def verify(folder: Path, imported: Imported, batches: Iterable[list[str]]) -> Verified:
    definition, original = imported.definition, imported.original
    written = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    _check_added_tokens(written, definition)
    written.encode_special_tokens = True
    encode = _around_added_tokens(original, definition) if original.is_foreign else original.encode
    # One character cannot be kept apart from its own token.
    guarded = {own for text, own in definition.special_ids.items() if len(text) > 1} - {definition.unknown_id}
    count, ties, mismatches = 0, 0, []
    for texts in batches:
        count += len(texts)
        encodings = written.encode_batch_fast(texts, add_special_tokens=False)
        for text, expected, got in zip(texts, encode(texts), (encoding.ids for encoding in encodings), strict=True):
            # Where the original takes a spelled special token for the real one, the conversion is meant to differ.
            if guarded.isdisjoint(got) and (expected == got or not guarded.isdisjoint(expected)):
                continue
            if expected != got and original.is_tie(expected, got):
                ties += 1
            else:
                mismatches.append((text, expected, got))
    if mismatches:
        raise KilnError(_describe(mismatches, count, original.name))
    return Verified(count, ties)


def _check_added_tokens(written: Tokenizer, definition: Definition) -> None:
    def ids_of(text: str, framed: bool = False) -> list[int]:
        return written.encode(text, add_special_tokens=framed).ids

    for token in definition.added_tokens:
        # A normalizer may rightly make two spellings one.
        got = [written.token_to_id(token["content"])] if token["normalized"] else ids_of(token["content"])
        if got != [token["id"]]:
            raise KilnError(
                f"The added token {token['content']!r} should have id {token['id']}, but tokenizer.json would give it "
                f"{got}. Nothing was written. Check the ids in the files beside the source for gaps."
            )
    before, after = definition.frame()
    if (got := ids_of("a b", framed=True)) != (expected := before + ids_of("a b") + after):
        raise KilnError(f"With its start and end, 'a b' should be {expected}, but would be {got}. Nothing was written.")


def _around_added_tokens(original: Original, definition: Definition) -> Encode:
    """sentencepiece and tiktoken know nothing of ordinary added tokens, so they are given the text between them."""
    encode, encode_later = original.encode, original.encode_after_token or original.encode
    ordinary = {token["content"]: token for token in definition.added_tokens if not token["special"]}
    if not ordinary:
        return encode
    finder = re.compile(f"({'|'.join(_finding(ordinary[text]) for text in sorted(ordinary, key=len, reverse=True))})")

    def encode_one(text: str) -> list[int]:
        first, *rest = finder.split(text)
        ids = encode([first])[0]
        for found, between in zip(rest[::2], encode_later(rest[1::2]) if rest else [], strict=True):
            ids += [(ordinary.get(found) or ordinary[found.strip()])["id"], *between]
        return ids

    return lambda texts: list(map(encode_one, texts))


def _finding(token: Json) -> str:
    pattern = re.escape(token["content"])
    if token["single_word"]:
        pattern = rf"(?<!\w){pattern}(?!\w)"
    return r"\s*" * token["lstrip"] + pattern + r"\s*" * token["rstrip"]


def _describe(mismatches: list[tuple[str, list[int], list[int]]], count: int, engine: str) -> str:
    lines = [f"The conversion differs from {engine} on {len(mismatches):,} of {count:,} texts, so nothing was written."]
    for text, expected, got in sorted(mismatches, key=lambda mismatch: len(mismatch[0]))[:MISMATCHES_SHOWN]:
        lines += ["", f"  {'text':<15} {text!r}", f"  {engine:<15} {expected}", f"  {TOKENIZER_FILE:<15} {got}"]
    return "\n".join([*lines, "", "Use another form of this tokenizer if there is one, and report the texts above."])
