"""Texts as numbered words and marks, for the filters that count them.

Each distinct run of non-space characters is taken apart once, so Python sees only a batch's vocabulary.
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy

# Scripts without spaces between words: the first and last character of each block.
CHINESE_AND_JAPANESE = ("\u3041\u30fa", "\u30fc\u30ff", "\u3400\u9fff")
THAI_AND_LAO = ("\u0e01\u0eff",)
SOUTH_EAST_ASIAN = (*THAI_AND_LAO, "\u0f40\u0fbc", "\u1000\u1049", "\u1780\u17d3")

EITHER_END = "…,:;!?¿؟¡()[]{}<>_#*&。？！，、；：～·।،۔؛٪'\"”“`‘´’‚„»«「」『』（）〔〕【】《》〈〉—–"
OPENING, CLOSING = EITHER_END + "§%=$£€¥", EITHER_END + ".%"
LETTER = r"[^\W\d_]"
MARK = re.compile(r"\.\.+|.")
ABBREVIATION = re.compile(
    rf"(?:{LETTER}\.){{0,5}}{LETTER}|Mrs?|Ms|Messrs|Dr|Prof|St|Mt|Jr|Gen|Gov|Rev|Sen|Rep|Co|Corp|Inc|Ltd|Bros|vs"
    r"|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec"
)
CONTRACTION = re.compile(r"(?i)(?<=[a-z])(?:n['’]t|['’](?:s|m|d|ll|re|ve)|(?<=^can)not)$")
ADDRESS = re.compile(r"\w{2,10}://|www\.")
INSIDE = re.compile(
    rf"(\.\.+|…|[\u2600-\u27bf\U0001f300-\U0001faff]|(?<=\d)[-+*^](?=[\d-])|(?<=[a-z\"'”’])\.(?=[A-Z\"'“‘])"
    rf"|(?<={LETTER}),(?={LETTER})|(?<=[^\W_])(?:-{{1,3}}|—{{1,2}}|[–~:<>=/])(?={LETTER}))"
)


def ranges_of(blocks: tuple[str, ...]) -> str:
    """For a character class."""
    return "".join(f"{first}-{last}" for first, last in map(tuple, blocks))


UNSPACED = ranges_of(CHINESE_AND_JAPANESE + SOUTH_EAST_ASIAN)
HAS_UNSPACED = re.compile(f"[{UNSPACED}]")


@dataclass(frozen=True)
class Words:
    """A mark of punctuation counts as a word, as it does in datatrove, for whose counts the thresholds are known."""

    ids: np.ndarray
    vocabulary: pa.Array
    borders: np.ndarray
    """Where each text's words start, and where the last one's end."""

    @cached_property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.borders) - 1), np.diff(self.borders))

    @cached_property
    def lengths(self) -> np.ndarray:
        return as_numpy(pc.utf8_length(self.vocabulary))[self.ids]

    @cached_property
    def is_mark(self) -> np.ndarray:
        return self.matching(r"^[\pP$+<=>^`|~´]+$")

    def matching(self, pattern: str) -> np.ndarray:
        return as_numpy(pc.match_substring_regex(self.vocabulary, pattern))[self.ids]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each text."""
        return np.diff(np.append(0, np.cumsum(values))[self.borders])


def words_of(texts: pa.Array) -> Words:
    runs = pc.utf8_split_whitespace(texts)
    distinct = runs.flatten().dictionary_encode()
    parts = list(map(_parts, distinct.dictionary.to_pylist()))
    words = pa.array(list(chain.from_iterable(parts)), pa.large_string()).dictionary_encode()
    sizes, chosen = np.fromiter(map(len, parts), np.int64, len(parts)), as_numpy(distinct.indices)
    counts = sizes[chosen]
    starts = np.append(0, np.cumsum(counts))
    places = np.repeat((np.cumsum(sizes) - sizes)[chosen] - starts[:-1], counts) + np.arange(starts[-1])
    return Words(as_numpy(words.indices)[places], words.dictionary, starts[as_numpy(runs.offsets)])


def _parts(run: str) -> list[str]:
    if not run.isascii() and HAS_UNSPACED.search(run):
        return [part for word, rest in _unspaced_words().findall(run) for part in ([word] if word else _parts(rest))]
    if run.isalpha() and run != "cannot":
        return [run]
    rest = run.lstrip(OPENING)
    word = rest.rstrip(CLOSING)
    before, after = run[: len(run) - len(rest)], rest[len(word) :]
    if after[:1] == "." and after[:2] != ".." and ABBREVIATION.fullmatch(word):
        return [*before, f"{word}.", *MARK.findall(after[1:])]
    if word.isalpha() and word != "cannot":
        return [*before, word, *MARK.findall(after)]
    end = found.start() if (found := CONTRACTION.search(word, max(len(word) - 3, 0))) else len(word)
    inner = [word] if ADDRESS.match(word) else [*INSIDE.split(word[:end]), word[end:]]
    return [*before, *filter(None, inner), *MARK.findall(after)]


@cache
def _unspaced_words() -> re.Pattern[str]:
    """Stretches about as long as the script's words. Certain characters end one, so equal phrases are cut alike."""

    def stretch(blocks: tuple[str, ...], usual: int) -> str:
        codes = (code for first, last in map(tuple, blocks) for code in range(ord(first), ord(last) + 1))
        going_on = "".join(chr(code) for code in codes if code % usual)
        return f"[{going_on}]{{0,{2 * usual}}}[{ranges_of(blocks)}]"

    return re.compile(f"({stretch(CHINESE_AND_JAPANESE, 3)}|{stretch(SOUTH_EAST_ASIAN, 5)})|([^{UNSPACED}]+)")
