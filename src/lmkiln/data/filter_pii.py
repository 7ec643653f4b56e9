"""Personal details that have a form of their own, and their masks. Names and street addresses have none."""

import html
import ipaddress
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy
from lmkiln.runtime.formatting import EXCERPT_CHARACTERS, excerpt

# Only ASCII counts as a neighbour, since Chinese sets no space around a number. A \n spelled out in JSON is none.
START = r"(?:(?<![0-9A-Za-z_\\])(?<!\d[.,-])|(?<=\\[nrt]))"
END = r"(?![0-9A-Za-z_]|[.,-]\d)"
GAP = "[ .\u00a0\u2010-\u2013/-]"
HEX = "[0-9a-fA-F]"
DECIMAL = re.compile(r"\+?\d+\.\d+")
LETTERS = "0-9A-Za-zÀ-ÖØ-öø-ɏЀ-ӿ"
PHONE_WORDS = (
    r"(?i:(?<![a-z])(?:tel|(?:tele|cell)?phone|telefon|mobile|fax|call|whatsapp)(?![a-z])"
    r"|phone_?n|电话|電話|手机|手機|전화)"
)
DATE = re.compile(
    r"\d\d?([./-])\d\d?\1\d\d(\d\d)?(?![\d./-])|\d{4}([./-])\d\d\3\d\d(?![\d./-])|(19|20)\d\d.(19|20)\d\d$"
)
# So much text fills an excerpt even if it is all details.
EXCERPT_FROM = 4000
# Is told of each kind of detail that was masked in a text: the kind, the text's index, how many, and the masked line.
Tell = Callable[[str, int, int, str], None]


def _digits(text: str) -> list[int]:
    return [int(character) for character in text if character.isdecimal()]


def _is_card(text: str) -> bool:
    """By Luhn's check digit."""
    digits = _digits(text)[::-1]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _is_iban(text: str) -> bool:
    plain = text.replace(" ", "")
    return len(plain) >= 15 and int("".join(str(int(each, 36)) for each in plain[4:] + plain[:4])) % 97 == 1


def _is_public_address(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).is_global
    except ValueError:
        return False


@dataclass(frozen=True)
class Detail:
    kind: str
    mask: str
    hint: str
    """For RE2, which picks the few lines that Python has to look at."""
    pattern: str
    """If it has a group, only that is masked."""
    is_real: Callable[[str], bool] = bool

    @cached_property
    def compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def masked(self, line: str) -> str:
        def replacement(found: re.Match[str]) -> str:
            group = self.compiled.groups
            return line[found.start() : found.start(group)] + self.mask if self.is_real(found[group]) else found[0]

        return self.compiled.sub(replacement, line)


SEVEN_DIGITS = r"(\p{Nd}[ ().\x{a0}\x{2010}-\x{2013}/-]{0,3}){7}"


def _phone(pattern: str, fewest_digits: int) -> Detail:
    def is_real(text: str) -> bool:
        return fewest_digits <= len(_digits(text)) <= 15 and not DATE.match(text) and not DECIMAL.fullmatch(text)

    return Detail("phone numbers", "[PHONE]", SEVEN_DIGITS, pattern, is_real)


# In order: the stricter forms come before those that could take a part of them.
DETAILS = (
    Detail(
        "e-mail addresses",
        "[EMAIL]",
        r"[@＠][\pL\pN]",
        rf"(?:(?<![{LETTERS}\\])|(?<=\\[nrt]))[{LETTERS}][{LETTERS}._%+'-]{{0,63}}"
        rf"[@＠](?:[{LETTERS}-]{{1,63}}\.){{1,8}}[A-Za-zЀ-ӿ]{{2,24}}",
        lambda text: not re.search(r"@\dx\.(png|jpe?g|gif|svg|webp)$", text),
    ),
    Detail(
        "IP addresses",
        "[IP]",
        rf"[23]{HEX}{{3}}:{HEX}+:",
        rf"{START}[23]{HEX}{{3}}(?!::)(?::{HEX}{{1,4}}|::{HEX}{{0,4}}){{1,7}}(?![0-9A-Za-z])",
        _is_public_address,
    ),
    Detail(
        "IP addresses",
        "[IP]",
        r"\d\.\d+\.\d+\.\d",
        r"(?:(?<![0-9A-Za-z\\])(?<!\d\.)|(?<=\\[nrt]))(?<![Vv]ersion )(?<!==)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)",
        _is_public_address,
    ),
    Detail(
        "bank accounts",
        "[IBAN]",
        r"[A-Z]{2}\d\d ?[0-9A-Z]{4}",
        rf"{START}[A-Z]{{2}}[0-9]{{2}}(?: ?[0-9A-Z]{{4}}){{2,7}}(?: ?[0-9A-Z]{{1,3}})?{END}",
        _is_iban,
    ),
    Detail(
        "card numbers",
        "[CARD]",
        SEVEN_DIGITS,
        rf"{START}(?:[2-6]\d{{3}}(?:[ -]?\d{{4}}){{3}}|3[47]\d\d[ -]?\d{{6}}[ -]?\d{{5}}){END}",
        _is_card,
    ),
    Detail("social security numbers", "[SSN]", SEVEN_DIGITS, rf"{START}\d{{3}}-\d\d-\d{{4}}{END}"),
    # North American; with a country code; with a trunk prefix; and any that is called a phone number.
    _phone(rf"{START}(?:\+?1{GAP}?)?(?:\(\d{{3}}\){GAP}?\d{{3}}{GAP}|\d{{3}}{GAP}\d{{3}}(?! ){GAP})\d{{4}}{END}", 10),
    _phone(rf"{START}\+[1-9](?:(?:{GAP}|{GAP}?\(|\){GAP}?)?\d){{7,14}}(?!\d)", 8),
    _phone(rf"{START}(?:\(0\d{{1,4}}\) ?|0\d{{1,4}}{GAP})\d{{1,8}}(?:{GAP}\d{{2,8}}){{0,3}}{END}", 10),
    _phone(rf"{PHONE_WORDS}[^\d\n\[]{{0,20}}?{START}(\(?\d(?:(?:{GAP}|\){GAP}?)?\d){{6,14}})(?!\d)", 7),
)
ANY_HINT = "|".join(dict.fromkeys(detail.hint for detail in DETAILS))


def mask_texts(texts: pa.Array, tell: Tell) -> pa.Array:
    is_suspect = as_numpy(pc.match_substring_regex(texts, ANY_HINT).fill_null(False))
    if not is_suspect.any():
        return texts
    split = pc.split_pattern(texts.filter(is_suspect), "\n")
    lines, owners = split.flatten(), np.flatnonzero(is_suspect)[as_numpy(pc.list_parent_indices(split))]
    is_hinted = as_numpy(pc.match_substring_regex(lines, ANY_HINT))
    some = lines.filter(is_hinted)
    hints = {hint: pc.match_substring_regex(some, hint).to_pylist() for hint in {each.hint for each in DETAILS}}
    masked = [
        _mask_line(line, [each for each in DETAILS if hints[each.hint][number]], owner, tell)
        for number, (line, owner) in enumerate(zip(some.to_pylist(), owners[is_hinted].tolist(), strict=True))
    ]
    lines = pc.replace_with_mask(lines, is_hinted, pa.array(masked, lines.type))
    joined = pc.binary_join(type(split).from_arrays(split.offsets, lines), pa.scalar("\n", lines.type))
    return pc.replace_with_mask(texts, is_suspect, joined)


def mask_json(texts: pa.Array, tell: Tell) -> pa.Array:
    """Value by value, so that it stays JSON. A key such as phone says what its value is."""

    def masked(value: Any, key: str, index: int) -> Any:
        if isinstance(value, dict):
            return {masked(name, "", index): masked(item, name, index) for name, item in value.items()}
        if isinstance(value, list):
            return [masked(item, key, index) for item in value]
        if not isinstance(value, str | int):
            return value
        cue = "phone: " if re.search(PHONE_WORDS, key) else ""
        result = _mask_line(f"{cue}{value}", DETAILS, index, tell).removeprefix(cue)
        return value if result == str(value) else result

    is_suspect = as_numpy(pc.match_substring_regex(texts, ANY_HINT))
    values = (masked(json.loads(texts[index].as_py()), "", index) for index in np.flatnonzero(is_suspect).tolist())
    return pc.replace_with_mask(
        texts, is_suspect, pa.array([json.dumps(each, ensure_ascii=False) for each in values], texts.type)
    )


def masked_excerpt(text: str) -> str:
    """Masked before it is cut, and as ftfy would spell it, so that no part of a detail shows."""
    start = unicodedata.normalize("NFKC", html.unescape(text[:EXCERPT_FROM]))
    return excerpt(_mask_line(start, DETAILS, 0, lambda *_: None))


def masked_quotation(text: str) -> str:
    """For an excerpt that was cut already, maybe in the middle of a detail."""
    return _mask_line(re.sub(r"(\S+|[\d ()+./-]+)\.\.\.(?=['\"]$)", "...", text), DETAILS, 0, lambda *_: None)


def _mask_line(line: str, details: Sequence[Detail], index: int, tell: Tell) -> str:
    masked = line
    for detail in details:
        masked = detail.masked(masked)
    if masked != line:
        for kind, mask in {detail.kind: detail.mask for detail in details}.items():
            if count := masked.count(mask) - line.count(mask):
                tell(kind, index, count, masked[max(masked.index(mask) - EXCERPT_CHARACTERS // 2, 0) :])
    return masked
