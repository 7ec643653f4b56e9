"""The quality rules of Gopher (Rae et al. 2021, appendix A.1) and C4 (Raffel et al. 2020, section 2.2), by the batch.

Where a paper leaves room, the rules count as datatrove does. Those that hold only for English spare other languages.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, keep_rows, lengths_of
from lmkiln.data.filter_language import is_not_in
from lmkiln.data.filter_words import THAI_AND_LAO, UNSPACED, Words, ranges_of, words_of

# For each reason, in order, the texts to which it applies.
Faults = dict[str, np.ndarray]

FEWEST_WORDS = 50
STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
# The largest share of a text's characters in its commonest phrase of n words, and in all that repeat an earlier one.
COMMONEST_PHRASE = {2: 0.2, 3: 0.18, 4: 0.16}
REPEATED_PHRASES = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}

FEWEST_SENTENCES = 5
LONGEST_WORD = 1000
OTHER_FULL_STOPS = "。？！।॥؟۔።။។།։"
THAI = ranges_of(THAI_AND_LAO)
CITATION = r"\[(\d*|edit|citation needed)\]"
POLICY = r"(?i)terms of use|(privacy|cookie) policy|use(s| of)? cookies"


@dataclass(frozen=True)
class Verdict:
    faults: Faults
    texts: pa.Array | None = None
    """If the filter has changed them."""
    removed: dict[str, tuple[np.ndarray, pa.Array]] = field(default_factory=dict)
    """For each reason, the lines that were taken out, after the indices of their texts."""


def gopher(texts: pa.Array) -> Verdict:
    texts = _with_line_feeds(texts)
    words, lines = words_of(texts), _Parts.of(pc.split_pattern(texts, "\n"))
    faults = _quality(texts, words, lines) | _repeated_lines(texts, lines)
    return Verdict(faults | _repeated_phrases(texts, words, ~_any(faults), COMMONEST_PHRASE, REPEATED_PHRASES))


def loops(texts: pa.Array) -> np.ndarray:
    """Whether a text is mostly repetition. Gopher's own thresholds would take tables, lists and code for that."""
    words = words_of(texts)
    is_long = words.sums(~words.is_mark) >= FEWEST_WORDS
    return _any(_repeated_phrases(texts, words, is_long, commonest={}, repeated={10: 0.5}))


def c4(texts: pa.Array) -> Verdict:
    parts = _Parts.of(pc.split_pattern(_with_line_feeds(texts), "\n"))
    lines, owners = pc.utf8_trim_whitespace(parts.values), parts.owners
    faults: Faults = {}
    removed: dict[str, tuple[np.ndarray, pa.Array]] = {}

    def remove(unwanted: np.ndarray, reason: str = "") -> None:
        nonlocal lines, owners
        if reason and unwanted.any():
            removed[reason] = owners[unwanted], lines.filter(unwanted)
        lines, owners = keep_rows(lines, ~unwanted), owners[~unwanted]

    def in_any_line(pattern: str) -> np.ndarray:
        return np.bincount(owners[_matches(lines, pattern)], minlength=len(texts)) > 0

    remove(lengths_of(lines) == 0)
    remove(_has_overlong_word(lines), f"a word of over {LONGEST_WORD:,} characters")
    lines = pc.replace_substring_regex(lines, CITATION, "")
    remove(~_ends_sentence(lines), "no end of a sentence")
    remove(~_matches(lines, rf"[\s\pZ][^\s\pZ]+[\s\pZ]|[{UNSPACED}].*[{UNSPACED}]{{5}}"), "under 3 words")
    faults["lorem ipsum"] = in_any_line("(?i)lorem ipsum")
    remove(_matches(lines, "(?i)javascript"), "the word JavaScript")
    faults["a curly bracket"] = in_any_line(r"\{")
    remove(_matches(lines, POLICY), "a notice on cookies or terms")
    counts = np.bincount(owners, minlength=len(texts))
    # Each line is a sentence at least, so only texts with few lines need a closer look.
    is_doubtful = (counts < FEWEST_SENTENCES)[owners]
    more = np.bincount(owners[is_doubtful], _further_sentences(lines.filter(is_doubtful)), len(texts))
    faults[f"under {FEWEST_SENTENCES} sentences"] = counts + more < FEWEST_SENTENCES
    kept = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(counts)), lines)
    return Verdict(faults, pc.utf8_trim_whitespace(pc.binary_join(kept, pa.scalar("\n", lines.type))), removed)


@dataclass(frozen=True)
class _Parts:
    """Lines or paragraphs, and for each the index of its text."""

    values: pa.Array
    owners: np.ndarray
    texts: int

    @classmethod
    def of(cls, lists: pa.Array) -> "_Parts":
        return cls(lists.flatten(), as_numpy(pc.list_parent_indices(lists)), len(lists))

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, values, self.texts)

    @property
    def is_first(self) -> np.ndarray:
        return np.diff(self.owners, prepend=-1) != 0

    @property
    def is_last(self) -> np.ndarray:
        return np.diff(self.owners, append=-1) != 0


def _quality(texts: pa.Array, words: Words, lines: _Parts) -> Faults:
    everything, real = np.diff(words.borders), words.sums(~words.is_mark)
    characters, lettered = words.sums(words.lengths * ~words.is_mark), words.sums(words.matching(r"\pL"))
    stop_word = as_numpy(pc.index_in(words.vocabulary, pa.array(STOP_WORDS, texts.type)).fill_null(-1))[words.ids]
    has_stop_word = np.zeros((len(texts), len(STOP_WORDS) + 1), bool)
    has_stop_word[words.owners, stop_word] = True
    has_odd_words = (characters < 3 * real) | (characters > 10 * real)
    lacks_letters, stop_words = lettered < 0.8 * everything, has_stop_word[:, :-1].sum(axis=1)
    lacks_stop_words, is_english = stop_words < 2, np.ones(len(texts), bool)
    # The language is looked up only where it matters and is in doubt.
    is_asked = (has_odd_words | lacks_letters | lacks_stop_words) & (real >= FEWEST_WORDS) & (stop_words < 4)
    is_english[is_asked] = ~is_not_in(["en"], texts.filter(is_asked), needs_proof=True)
    trimmed = pc.utf8_trim_whitespace(lines.values)
    line_count = lines.sums(~lines.is_last | (lengths_of(lines.values) > 0))
    return {
        f"under {FEWEST_WORDS} words": real < FEWEST_WORDS,
        "words too short or too long": has_odd_words & is_english,
        "too many hash signs": as_numpy(pc.count_substring_regex(texts, "#")) > 0.1 * everything,
        "too many ellipses": as_numpy(pc.count_substring_regex(texts, r"\.\.\.|…")) > 0.1 * everything,
        "too many bullet points": lines.sums(_matches(trimmed, "^[•-]")) > 0.9 * line_count,
        "too many lines end in an ellipsis": lines.sums(_ends_with(trimmed, "...", "…")) > 0.3 * line_count,
        # Other languages have more marks to a word.
        "too few words with letters": np.where(is_english, lacks_letters, lettered < 0.8 * real),
        "too few common words": lacks_stop_words & is_english,
    }


def _repeated_lines(texts: pa.Array, lines: _Parts) -> Faults:
    paragraphs = _Parts.of(pc.split_pattern_regex(pc.utf8_trim_whitespace(texts), r"\n\n+"))
    faults = {}
    for name, parts, counts in (
        ("paragraphs", paragraphs, np.ones(len(paragraphs.owners), bool)),
        ("lines", lines, (lengths_of(lines.values) > 0) | lines.is_first | lines.is_last),
    ):
        ids = as_numpy(parts.values.dictionary_encode().indices)
        repeats = counts & _is_repeat(_numbered(parts.owners * len(ids) + ids))
        characters = parts.sums(as_numpy(pc.utf8_length(parts.values)) * repeats)
        are_many = parts.sums(repeats) > 0.3 * parts.sums(counts)
        faults[f"repeated {name}"] = are_many | (characters > 0.2 * as_numpy(pc.utf8_length(texts)))
    return faults


def _repeated_phrases(
    texts: pa.Array, words: Words, is_judged: np.ndarray, commonest: dict[int, float], repeated: dict[int, float]
) -> Faults:
    sizes, before = as_numpy(pc.utf8_length(texts)), np.append(0, np.cumsum(words.lengths))
    has_refrain, repeats_itself = np.zeros((2, len(texts)), bool)
    for n, starts, ids in _recurring_phrases(words, is_judged, max(repeated)):
        owners, characters = words.owners[starts], before[starts + n] - before[starts]
        if n in commonest:
            counts, most = np.bincount(ids)[ids], np.zeros(len(texts), np.int64)
            np.maximum.at(most, owners, counts)
            # Of equally common phrases, the first counts.
            tops = np.flatnonzero(counts == most[owners])
            tops = tops[np.diff(owners[tops], prepend=-1) != 0]
            has_refrain[owners[tops]] |= counts[tops] * (characters[tops] + n - 1) > commonest[n] * sizes[owners[tops]]
        if n in repeated:
            again = starts[_is_repeat(ids)]
            covered = before[np.minimum(again + n, np.append(again[1:], len(words.ids)))] - before[again]
            is_suspect = np.bincount(words.owners[again], covered, len(texts)) > repeated[n] * sizes
            for text in np.flatnonzero(is_suspect & ~has_refrain & ~repeats_itself):
                own = slice(*np.searchsorted(starts, words.borders[text : text + 2]))
                total = _characters_repeated(starts[own].tolist(), ids[own].tolist(), characters[own].tolist(), n)
                repeats_itself[text] = total > repeated[n] * sizes[text]
    return {"one phrase too common": has_refrain, "repeated phrases": repeats_itself}


def _recurring_phrases(
    words: Words, is_judged: np.ndarray, longest: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each length, where the phrases start that one text has more than once, and their ids.

    A phrase recurs only if the two shorter ones in it do, so each round has less to look at.
    """
    starts = np.flatnonzero(is_judged[words.owners])
    ids = words.owners[starts] * len(words.vocabulary) + words.ids[starts]
    for n in range(2, longest + 1):
        goes_on = np.flatnonzero((np.diff(starts) == 1) & (np.diff(words.owners[starts]) == 0))
        starts = starts[goes_on]
        ids = _numbered(ids[goes_on] * len(words.vocabulary) + words.ids[starts + n - 1])
        recurs = np.bincount(ids)[ids] > 1
        starts, ids = starts[recurs], ids[recurs]
        yield n, starts, ids


def _characters_repeated(starts: list[int], ids: list[int], characters: list[int], n: int) -> int:
    """In repeats that do not overlap."""
    seen, total, free = set(), 0, 0
    for start, phrase, length in zip(starts, ids, characters, strict=True):
        if start >= free and phrase in seen:
            total, free = total + length, start + n
        elif start >= free:
            seen.add(phrase)
    return total


def _any(faults: Faults) -> np.ndarray:
    return np.logical_or.reduce(list(faults.values()))


def _numbered(keys: np.ndarray) -> np.ndarray:
    """Equal keys get one number, in the order in which they first appear."""
    return as_numpy(pa.array(keys).dictionary_encode().indices).astype(np.int64)


def _is_repeat(numbers: np.ndarray) -> np.ndarray:
    return numbers <= np.maximum.accumulate(np.append(-1, numbers))[:-1]


def _has_overlong_word(lines: pa.Array) -> np.ndarray:
    found = lengths_of(lines) > LONGEST_WORD
    runs = _Parts.of(pc.ascii_split_whitespace(lines.filter(found)))
    is_overlong = lengths_of(runs.values) > LONGEST_WORD
    is_overlong[is_overlong] = ~_matches(runs.values.filter(is_overlong), f"[{UNSPACED}]")
    found[found] = runs.sums(is_overlong) > 0
    return found


def _ends_sentence(lines: pa.Array) -> np.ndarray:
    """Thai and Lao have no full stop."""
    return _matches(lines, rf"([.?!\"']|[{OTHER_FULL_STOPS}{THAI}][」』”’）]?)$") & ~_ends_with(lines, "...")


def _further_sentences(lines: pa.Array) -> np.ndarray:
    """How many begin inside each line: at a word with a full stop among the marks before it."""
    words = words_of(lines)
    real = np.flatnonzero(~words.is_mark)
    stops = np.cumsum(words.matching(f"^[.?!{OTHER_FULL_STOPS}]$"))[real]
    owners = words.owners[real]
    begun = np.bincount(owners[1:][(np.diff(stops) > 0) & (np.diff(owners) == 0)], minlength=len(lines))
    return begun + as_numpy(pc.count_substring_regex(lines, f"[{THAI}] [{THAI}]"))


def _with_line_feeds(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, r"\r\n?", "\n")


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return as_numpy(pc.match_substring_regex(texts, pattern))


def _ends_with(texts: pa.Array, *endings: str) -> np.ndarray:
    return np.logical_or.reduce([as_numpy(pc.ends_with(texts, ending)) for ending in endings])
