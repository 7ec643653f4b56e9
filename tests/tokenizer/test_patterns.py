from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, normalizers

from lmkiln.tokenizer.byte_level import from_rust, longest_of

WORDS = st.text("ab]^\\-&. \n語\x80", min_size=1, max_size=4)


@given(st.lists(WORDS, min_size=1, max_size=12), WORDS)
def test_longest_of_matches_the_longest_text_at_a_place(words, text):
    longest = max((word for word in words if text.startswith(word)), key=len, default="")
    assert normalizers.Replace(Regex(rf"\A{longest_of(words)}"), "").normalize_str(text) == text[len(longest) :]


def test_only_real_anchors_and_counts_are_rewritten():
    assert (
        from_rust(r"^a{1,3}+|\s++$|[^$^]\$|\p{N}+|[a[^b]$]|\x{41}+")
        == r"\Aa{1,3}|\s++\z|[^$^]\$|\p{N}+|[a[^b]$]|\x{41}+"
    )
