import pickle
import pickletools

import pyarrow as pa
import pytest
import tiktoken
from hypothesis import given, settings
from transformers import AutoTokenizer

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.encoder import load_encoder

PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)


def test_documents_begin_with_bos_which_also_ends_them(ranks, converted, tmp_path):
    specials = {"<|bos|>": len(ranks), "<|user_start|>": len(ranks) + 7}
    engine = tiktoken.Encoding("rustbpe", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer" / "tokenizer.pkl").write_bytes(pickle.dumps(engine))
    folder = converted(tmp_path, training_tokens=[])
    loaded, encoder, text = AutoTokenizer.from_pretrained(folder), load_encoder(folder), "<|user_start|>It's 12345"
    assert loaded(text).input_ids == engine.encode(f"<|bos|>{text}", allowed_special="all")
    assert encoder.start_id == encoder.end_id == loaded.eos_token_id == specials["<|bos|>"]
    assert encoder.encode(pa.array([text]))[0].tolist() == engine.encode_ordinary(text)


def test_a_pickle_that_holds_code_is_refused_and_nothing_runs(converted, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "tokenizer.pkl").write_bytes(pickle.dumps(MakesAFile()))
    with pytest.raises(KilnError, match=r"io\.open, which could run code"):
        converted(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"not a pickle", pickle.dumps({"pat_str": "a"})])
def test_any_other_pickle_is_refused(content, converted, tmp_path):
    (tmp_path / "tokenizer.pkl").write_bytes(content)
    with pytest.raises(KilnError, match="Only a pickled tiktoken Encoding"):
        converted(tmp_path)


def test_the_published_pickle_matches_on_every_multilingual_line(
    shared_data, multilingual_lines, converted, reload, ids_of, texts
):
    path = shared_data / "tokenizers" / "nanochat-32k" / "tokenizer.pkl"
    values = [arg for code, arg, _ in pickletools.genops(path.read_bytes()) if code.arg and code.name != "FRAME"]
    ranks = {token: values[place + 1] for place, token in enumerate(values) if isinstance(token, bytes)}
    engine = tiktoken.Encoding(
        "x", pat_str=values[values.index("pat_str") + 1], mergeable_ranks=ranks, special_tokens={}
    )
    written = reload(converted(path))
    assert ids_of(written, multilingual_lines) == list(map(engine.encode_ordinary, multilingual_lines))

    @given(texts)
    @settings(max_examples=40)
    def check(batch):
        assert ids_of(written, batch) == list(map(engine.encode_ordinary, batch))

    check()
