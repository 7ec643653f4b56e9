import base64
import random

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tiktoken_ext.openai_public import r50k_pat_str

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.importers.tiktoken_files import PATTERNS, import_ranks

BYTES = {bytes([byte]): byte for byte in range(256)}


def engine_of(ranks, pattern):
    return tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


@pytest.mark.parametrize("pattern", ["gpt2", "cl100k", "o200k", r"^.|\p{L}{1,4}+|\s+$"])
def test_any_pattern_gives_tiktokens_ids(pattern, ranks, write_ranks, converted, reload, ids_of, texts, tmp_path):
    written = reload(converted(write_ranks(tmp_path / "x.tiktoken", ranks), pattern=pattern))
    engine = engine_of(ranks, PATTERNS.get(pattern, pattern))

    @given(texts)
    @settings(max_examples=40)
    def check(batch):
        assert ids_of(written, batch) == list(map(engine.encode_ordinary, batch))

    check()


@given(st.lists(st.text("abc", min_size=2, max_size=5), unique=True, max_size=30))
def test_ranks_in_any_order_give_tiktokens_ids(ids_of, tmp_path_factory, tokens):
    ranks = BYTES | {token.encode(): 256 + index for index, token in enumerate(tokens)}
    written = import_ranks(tmp_path_factory.getbasetemp(), ranks, PATTERNS["gpt2"]).definition.build()
    draw = random.Random(0)
    words = tokens + ["".join(draw.choices("abc", k=length % 14)) for length in range(100)]
    assert ids_of(written, words) == list(map(engine_of(ranks, r50k_pat_str).encode_ordinary, words))


@pytest.mark.parametrize(("name", "pattern"), [("gpt2", None), ("multilingual", "gpt2")])
def test_published_ranks_match_on_every_multilingual_line(
    name, pattern, shared_data, multilingual_lines, converted, reload, ids_of, texts
):
    path = shared_data / "tokenizers" / "tiktoken" / f"{name}.tiktoken"
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, path.read_text().splitlines())}
    written, engine = reload(converted(path, pattern=pattern)), engine_of(ranks, r50k_pat_str)
    assert ids_of(written, multilingual_lines) == list(map(engine.encode_ordinary, multilingual_lines))
    assert written.token_to_id("<|endoftext|>") == (50256 if name == "gpt2" else None)

    @given(texts)
    @settings(max_examples=40)
    def check(batch):
        assert ids_of(written, batch) == list(map(engine.encode_ordinary, batch))

    check()


@pytest.mark.parametrize(
    ("ranks", "pattern", "message"),
    [
        (BYTES, None, "Give --pattern"),
        (BYTES, "cl100", "Did you mean cl100k"),
        (BYTES, "(a", "not a regular expression"),
        (BYTES, "a*", "matches empty text"),
        ({b"a": 0}, "gpt2", "no token for the byte 0x00"),
        (BYTES | {b"ab": 5}, "gpt2", "the same rank"),
        (BYTES | {b"ab": -5}, "gpt2", "line 257"),
    ],
)
def test_unusable_ranks_name_their_fault(ranks, pattern, message, write_ranks, converted, tmp_path):
    with pytest.raises(KilnError, match=message):
        converted(write_ranks(tmp_path / "x.tiktoken", ranks), pattern=pattern)
