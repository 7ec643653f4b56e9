"""Checks a written tokenizer against the engine that its source was made for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.definition import TOKENIZER_FILE, Definition, Json
from lmkiln.tokenizer.importers.sidecars import Encode, Imported, Original

MISMATCHES_SHOWN = 3

SPACING = [
    *("", " ", "  ", "\n", "\t", "\r\n", " lead", "  two lead", "trail ", "trail  ", "a  b   c", " \n a \n\n b\n"),
    *(
        "one\r\ntwo\rthree\n\n\n",
        "\tindented\n    four\n        eight\n",
        "end of line \nnext",
        "a\x0bb\x0cc\x1cd\x85e",
    ),
    *(
        "no\xa0break\u2009thin\u3000wide\u2028line\u200bzero\ufeffmark\xadsoft",
        "▁",
        "▁lead",
        " ▁ a▁b ▁",
        "a\x00b\x01\x7f",
    ),
    *(f"a{' ' * count}b" for count in range(2, 70)),
]
DIGITS_AND_SIGNS = [
    *("1 12 123 1234 12345 1234567890123", "3.14159 1,000,000 -7e-10 0x1F 2024-01-02", "a1b22c333", "٠١٢٣ ०१२३ １２３"),
    *("½ ² Ⅻ ① ㎏ ™ … ﬁ ﬃ ﷺ", "I'm you're it's we'll HE'D THEY'VE don't 'tis o'clock it’s 'ſ", "<0x41> <0x0A>"),
    *(
        "def f(x):\n\treturn {x: [1, 2]}  # ok\n",
        "https://example.org/a?b=c&d=%20#e",
        "!!!???...---===***\n\n",
        "\\n $^",
    ),
]
EMOJI_AND_MARKS = [
    *("🙂", "a🙂b 👍🏽 👨‍👩‍👧‍👦 🇩🇪🇯🇵 ❤️ 1️⃣", "e\u0301 é \u0301 o\u0323\u0302 o\u0302\u0323 Z\u0351\u036b\u0343a\u0336"),
    *(
        "\uff21\u0301 ｶﾞｷﾞ か\u3099 \u1112\u1161\u11ab \u212b ª\u0300 \xa0\u0301",
        "\ufffd \ue000 \uffff \U0010ffff \x80\x81\x82",
    ),
]
SCRIPTS = [
    *(
        "Größere Äpfel, œufs brûlés, İstanbul'da ılık, tiếng Việt",
        "Съешь ещё этих булок",
        "ΟΔΟΣ οδός ᾯ",
        "Բարեւ გამარჯობა",
    ),
    *("اللُّغَةُ العربية لا ﻻ", "שָׁלוֹם עולם", "नमस्ते दुनिया क़ क्षि", "বাংলা தமிழ் తెలుగు ಕನ್ನಡ മലയാളം සිංහල", "น้ำใจ ภาษาไทย ລາວ ខ្មែរ"),
    *("你好，世界。漢字𠮷", "こんにちは、カタカナー", "안녕하세요 ㄱㅏ", "ሰላም ᏣᎳᎩ བོད་ မြန်မာ 𐌰𐌱 𝐀𝔅"),
]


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


def hard_texts(definition: Definition) -> list[str]:
    """The fixed texts, and the added tokens' spellings in context."""
    fixed = [*SPACING, *DIGITS_AND_SIGNS, *EMOJI_AND_MARKS, *SCRIPTS]
    added = [token["content"] for token in definition.added_tokens]
    spelled = [form.format(token) for token in added for form in ("{}", "a{}b", "a {0} b {0}{0}")]
    return [*fixed, " ".join(fixed), *spelled]


def vocabulary_texts(definition: Definition) -> list[str]:
    """Every token's own text, alone and run together with its neighbours', which puts each merge and score to use."""
    own = definition.build().decode_batch([[token_id] for token_id in definition.model_ids.values()], False)
    runs = ["".join(own[start : start + 3]) for start in range(0, len(own), 3)]
    return own + runs
