"""Undoes the spaces that WikiText puts around every token."""

import pyarrow as pa
import pyarrow.compute as pc

# In order. No rule reaches over a line end, so a stray quote or bracket spoils one line at most.
RULES = (
    (r" @([-,.])@ ", r"\1"),
    (r" ([:;.,!?])( |\n|$)", r"\1\2"),
    # Once more for marks that follow each other, whose space the first match took.
    (r" ([:;.,!?])( |\n|$)", r"\1\2"),
    (r"\( *([^)\n]*?) *\)", r"(\1)"),
    (r"\[ *([^\]\n]*?) *\]", r"[\1]"),
    (r"\{ *([^}\n]*?) *\}", r"{\1}"),
    (r'" *([^"\n]*?) *"', r'"\1"'),
    (r" '(s|t|d|m|ll|re|ve)\b", r"'\1"),
    (r"(?m)(^| )' ([^\n]*?) '( |$|[:;.,!?)])", r"\1'\2'\3"),
    (r"s ' ", "s' "),
    (r" ° ", "°"),
    (r"= = = =", "===="),
    (r"= = =", "==="),
    (r"= =", "=="),
    (r" ?\n ?", "\n"),
)


def detokenize_wikitext(texts: pa.Array) -> pa.Array:
    for pattern, replacement in RULES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts
