"""The cleaners by name. Each maps a column of texts to another, with null for a document that it drops."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.corpus.wikitext import detokenize_wikitext

Cleaner = Callable[[pa.Array], pa.Array]
# Anything but printable ASCII, and the ampersand that begins an HTML entity.
FTFY_COULD_CHANGE = r"[^\t\n -%'-~]"


def fix_with_ftfy(texts: pa.Array) -> pa.Array:
    import ftfy

    suspect = pc.match_substring_regex(texts, FTFY_COULD_CHANGE)
    fixed = [ftfy.fix_text(text, normalization="NFKC") for text in texts.filter(suspect).to_pylist()]
    return pc.replace_with_mask(texts, suspect, pa.array(fixed, texts.type))


def collapse_whitespace(texts: pa.Array) -> pa.Array:
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(texts))
    return pc.binary_join(words, pa.scalar(" ", texts.type))


def strip_final_period(texts: pa.Array) -> pa.Array:
    without_last = pc.utf8_rtrim_whitespace(pc.utf8_slice_codeunits(texts, 0, -1))
    return pc.if_else(pc.ends_with(texts, "."), without_last, texts)


CLEANERS: dict[str, Cleaner] = {
    "ftfy": fix_with_ftfy,
    "wikitext": detokenize_wikitext,
    "collapse_whitespace": collapse_whitespace,
    "strip_final_period": strip_final_period,
}
