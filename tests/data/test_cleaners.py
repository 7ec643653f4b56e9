import ftfy
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lmkiln.data.cleaners import CLEANERS

TEXTS = st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\t\xa0\x1c\u2003.&;")), min_size=1)


def clean(name, texts):
    return CLEANERS[name](pa.array(texts, pa.large_string())).to_pylist()


@given(TEXTS)
def test_whitespace_collapses_as_python_splits(texts):
    assert clean("collapse_whitespace", texts) == [" ".join(text.split()) for text in texts]


@given(TEXTS | st.lists(st.text(st.characters(codec="ascii")), min_size=1))
@example(["cafÃ©", "a &amp; b", "ﬁne ①", "plain", "\x1b[1mbold\r\n"])
def test_ftfy_is_skipped_only_where_it_would_change_nothing(texts):
    assert clean("ftfy", texts) == [ftfy.fix_text(text, normalization="NFKC") for text in texts]


def test_only_the_final_period_goes():
    texts = ["A café.", "Mr. Lee", "A dog .", "So...", ".", "日本"]
    assert clean("strip_final_period", texts) == ["A café", "Mr. Lee", "A dog", "So..", "", "日本"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a well @-@ known 1 @,@ 000 @.@ 5 m", "a well-known 1,000.5 m"),
        ("Yes , he said : no ; why ? Go ! End . Next", "Yes, he said: no; why? Go! End. Next"),
        ("it ( the cat ) , [ sic ] and { x } .", "it (the cat), [sic] and {x}."),
        ('he said " go home " and " stay " .', 'he said "go home" and "stay".'),
        ("a ' small ' cat 's toy and the dogs ' bowl", "a 'small' cat's toy and the dogs' bowl"),
        ("at 30 ° C", "at 30°C"),
        (" = = History = = \n \n Text . \n", " == History ==\n\nText.\n"),
        ("the N train", "the N train"),
        ("a .5 share", "a .5 share"),
    ],
)
def test_wikitext_spacing_is_undone(text, expected):
    assert clean("wikitext", [text]) == [expected]
