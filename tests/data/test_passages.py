from itertools import accumulate

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.data.split_rule import LONG_DOCUMENT_BYTES, cut_passages, ends_passage

LINES = st.builds(str.__mul__, st.text("ab é日\n", min_size=1, max_size=8), st.integers(1, 900))


@given(st.lists(st.lists(LINES, min_size=1, max_size=8).map("\n".join), min_size=2, max_size=5))
def test_passages_are_those_of_the_rule_applied_line_by_line(texts):
    passages, owners = cut_passages(pa.array(texts, pa.large_string())[1:], np.zeros(len(texts) - 1, bool))
    for index, text in enumerate(text.encode() for text in texts[1:]):
        lines = text.splitlines(keepends=True) if len(text) > LONG_DOCUMENT_BYTES else [text]
        ends = [end for line, end in zip(lines, accumulate(map(len, lines)), strict=True) if ends_passage(line)]
        own = [passage.encode() for passage in passages.filter(owners == index).to_pylist()]
        assert b"".join(own) == text
        assert list(accumulate(map(len, own))) == sorted({*ends, len(text)})


def passages_of(text):
    return cut_passages(pa.array([text], pa.large_string()), np.zeros(1, bool))[0].to_pylist()


def test_a_long_line_without_spaces_is_cut_where_its_content_says():
    text = "".join(map(chr, np.random.default_rng(0).integers(0x4E00, 0x5E00, 200_000)))
    passages = passages_of(text)
    assert "".join(passages) == text
    assert 1000 < len(text.encode()) / len(passages) < 2500
    assert set(passages[1:]) <= set(passages_of(f"新{text}"))


def test_a_run_of_one_character_does_not_fall_apart():
    assert max(len(passages_of(chr(code) * 22_000)) for code in range(0x4E00, 0x5400)) <= 3
