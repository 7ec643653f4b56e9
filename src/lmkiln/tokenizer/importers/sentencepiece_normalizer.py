"""SentencePiece's normalizer, as steps of tokenizer.json.

SentencePiece replaces the longest entry of its character map at each place. The library's `Precompiled` step instead
replaces a whole grapheme by its shortest entry, which drops combining marks. So each entry is fenced off, its
characters are mapped one by one, and NFC puts them together again. The few entries for which that gives another
result are replaced by name.
"""

import base64
from collections import defaultdict
from typing import Any

import sentencepiece
from tokenizers.normalizers import NFC

from lmkiln.tokenizer.definition import Json
from lmkiln.tokenizer.patterns import any_character, literal, longest_of

SPACE = "▁"
FIRST_PLACEHOLDER = 0xF0000
MOST_OWN_SEQUENCES = 1000


def normalizer_of(proto: Any, user_symbols: list[str]) -> Json:
    spec = proto.normalizer_spec
    space = SPACE if spec.escape_whitespaces else " "
    table, mapping = {}, []
    if spec.precompiled_charsmap:
        table = dict(sentencepiece.SentencePieceNormalizer(model_proto=proto.SerializeToString()).decompile())
        mapping = _mapping_steps(table, spec.precompiled_charsmap, user_symbols)
    is_suffix = spec.add_dummy_prefix and proto.trainer_spec.treat_whitespace_as_suffix
    dummy = [_replace_matches(r"(?m:.)\K\z", " ") if is_suffix else _prepend(" ")] if spec.add_dummy_prefix else []
    collapse = _replace_matches(r"\A +(?=[^ ])|(?<= ) +", "")
    trailing = rf"[ {space}]+\z"
    if not spec.remove_extra_whitespaces:
        steps = [*dummy, *mapping]
    elif is_suffix:
        # Only a text of nothing but spaces goes without its dummy space.
        spaces = {" ", *(key for key, value in table.items() if value == " " and key not in user_symbols)}
        blank = _replace_matches(rf"\A{any_character(spaces)}+\z", "")
        steps = [blank, *dummy, *mapping, collapse, _replace_matches(trailing, " ")]
    else:
        steps = [*mapping, collapse, _replace_matches(trailing, ""), *dummy]
    return {"type": "Sequence", "normalizers": [*steps, _replace(" ", space)]}


def _mapping_steps(table: dict[str, str], compiled: bytes, user_symbols: list[str]) -> list[Json]:
    sequences = [key for key in table if len(key) > 1]
    followers = any_character({character for key in sequences for character in key[1:]} or "\u0301")
    # A control character ends a grapheme and stops NFC. The text's own copies of `escape` are hidden like any unit.
    escape, *tags = [control for control in map(chr, range(0x80, 0xA0)) if control not in table][:3]
    fence, gap = (escape + tag for tag in tags)
    placeholders = {escape: escape + chr(FIRST_PLACEHOLDER)}
    # A map with only a few sequences is somebody's own, and has nothing to do with NFC.
    composes = len(sequences) > MOST_OWN_SEQUENCES
    exceptions = _exceptions(table, user_symbols, composes)
    for value in sorted(exceptions):
        if _mapped_one_by_one(value, table, composes) != value or len(value) > 1:
            placeholders[value] = escape + chr(FIRST_PLACEHOLDER + len(placeholders))
    symbols = longest_of([placeholders[escape], *user_symbols])
    entries = [f"(?=(?m:.){followers}){longest_of(sequences)}"] if sequences else []
    plain_run = rf"(?:(?!{symbols})[\n -~](?!{followers}))+"
    return [
        _replace(escape, placeholders[escape]),
        _replace_matches(rf"(?:{'|'.join([symbols, *entries, plain_run, '(?m:.)'])})\K", fence),
        _prepend(fence),
        *(
            _replace_matches(f"(?<={literal(fence)}){longest_of(keys)}(?={literal(fence)})", placeholders.get(to, to))
            for to, keys in sorted(exceptions.items())
        ),
        _replace_matches(f"(?<!{literal(fence)})(?={followers})", gap),
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(compiled).decode()},
        _replace(gap, ""),
        *([{"type": "NFC"}] if composes else []),
        _replace(fence, ""),
        *(_replace(placeholder, value) for value, placeholder in reversed(placeholders.items())),
    ]


def _exceptions(table: dict[str, str], user_symbols: list[str], composes: bool) -> dict[str, list[str]]:
    """By their right result, the units that mapping one character at a time gets wrong. User symbols never change."""
    exceptions = defaultdict(list)
    for key, value in (table | {symbol: symbol for symbol in user_symbols}).items():
        if _mapped_one_by_one(key, table, composes) != value:
            exceptions[value].append(key)
    return exceptions


def _mapped_one_by_one(text: str, table: dict[str, str], composes: bool) -> str:
    mapped = "".join([table.get(character, character) for character in text])
    return NFC().normalize_str(mapped) if composes else mapped


def _prepend(text: str) -> Json:
    return {"type": "Prepend", "prepend": text}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _replace_matches(pattern: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": new}
