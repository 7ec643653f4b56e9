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


def normalizer_of(proto: Any, user_symbols: list[str]) -> Json:
    spec = proto.normalizer_spec
    space = SPACE if spec.escape_whitespaces else " "
    steps = _character_map_steps(proto, user_symbols) if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [_replace_matches(r"\A +|(?<= ) +", ""), _replace_matches(rf"[ {space}]+\z", "")]
    if spec.add_dummy_prefix:
        is_suffix = proto.trainer_spec.treat_whitespace_as_suffix
        dummy = _replace_matches(r"(?m:.)\K\z", " ") if is_suffix else _prepend(" ")
        # A text that the map empties still gets its dummy space, unless spaces are stripped.
        steps.insert(len(steps) if spec.remove_extra_whitespaces else 0, dummy)
    return {"type": "Sequence", "normalizers": [*steps, _replace(" ", space)]}


def _character_map_steps(proto: Any, user_symbols: list[str]) -> list[Json]:
    table = dict(sentencepiece.SentencePieceNormalizer(model_proto=proto.SerializeToString()).decompile())
    sequences = [key for key in table if len(key) > 1]
    followers = any_character({character for key in sequences for character in key[1:]} or "\u0301")
    # A control character ends a grapheme and stops NFC. The text's own copies of `escape` are hidden like any unit.
    escape, *tags = [control for control in map(chr, range(0x80, 0xA0)) if control not in table][:3]
    fence, gap = (escape + tag for tag in tags)
    placeholders = {escape: escape + chr(FIRST_PLACEHOLDER)}
    exceptions = _exceptions(table, user_symbols, composes=bool(sequences))
    for value in sorted(exceptions):
        if _mapped_one_by_one(value, table, bool(sequences)) != value or len(value) > 1:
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
        {"type": "Precompiled", "precompiled_charsmap": _encoded_map(proto)},
        _replace(gap, ""),
        *([{"type": "NFC"}] if sequences else []),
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


def _encoded_map(proto: Any) -> str:
    return base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()


def _prepend(text: str) -> Json:
    return {"type": "Prepend", "prepend": text}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _replace_matches(pattern: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": new}
