import hashlib
import json
import random
from itertools import product

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer, pre_tokenizers
from transformers import AutoTokenizer

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer import training
from lmkiln.tokenizer.byte_level import BYTE_CHARACTERS
from lmkiln.tokenizer.comparing import count_round_trip_losses, measure_fit
from lmkiln.tokenizer.encoder import Encoder, load_encoder
from lmkiln.tokenizer.training import train

KINDS = ["bpe", "unigram", "whitespace"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_text_gives_the_same_bytes_however_it_is_batched(kind, trained, prose, tmp_path):
    train(kind, [pa.array(prose[:7]), pa.array(prose[7:])], 1500, ["<|start|>"])[0].write(tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() == (trained[kind] / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(("kind", "pinned"), [("bpe", "0fb92f47f3f7"), ("whitespace", "0cebe5c1e547")])
def test_the_output_changes_only_with_the_stages_version(kind, pinned, tmp_path):
    draw = random.Random(0)
    text = "".join(draw.choices(["the ", "cat", "s ", "é", "\n\n", "12", "  "], k=3000))
    train(kind, [pa.array([text])], 300, ["<|start|>"])[0].write(tmp_path)
    assert hashlib.sha256((tmp_path / "tokenizer.json").read_bytes()).hexdigest()[:12] == pinned


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_it_with_the_asked_size_and_the_same_ids(kind, trained, prose):
    loaded, encoder = AutoTokenizer.from_pretrained(trained[kind]), load_encoder(trained[kind])
    assert (len(loaded), encoder.vocab_size, loaded.eos_token_id) == (1500, 1500, encoder.end_id)
    assert loaded(prose[0]).input_ids == encoder.encode(pa.array(prose[:1]))[0].tolist()


@given(st.lists(st.text()))
def test_bpe_decodes_any_text_back(trained, texts):
    assert count_round_trip_losses(load_encoder(trained["bpe"]), [pa.array(texts, pa.string())]) == 0


@given(st.lists(st.text().map(lambda text: text.replace("▁", " "))))
def test_unigram_falls_back_to_bytes(trained, texts):
    assert count_round_trip_losses(load_encoder(trained["unigram"]), [pa.array(texts, pa.string())]) == 0


def test_bpe_compresses_as_well_as_the_tokenizers_trainer(trained, prose):
    peer = ByteLevelBPETokenizer()
    peer.train_from_iterator(prose, vocab_size=1498, show_progress=False)
    ours = len(load_encoder(trained["bpe"]).encode(pa.array(prose))[0])
    assert ours == pytest.approx(sum(map(len, peer.encode_batch(prose))), rel=0.002)
    assert set(BYTE_CHARACTERS) == set(pre_tokenizers.ByteLevel.alphabet())


@given(st.lists(st.text("ab \n\t'sé1!", min_size=1, max_size=30), min_size=1, max_size=4))
def test_bpe_learns_exactly_the_words_that_it_will_be_given(texts):
    definition, _ = train("bpe", [pa.array(texts)], 1000, [])
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(text)}
    assert words <= definition.ids.keys()
    assert all(any(token in word for word in words) for token in definition.model_ids if len(token) > 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_corpus_gets_a_smaller_vocabulary_and_a_line(kind):
    definition, notes = train(kind, [pa.array(["one two three two one"])], 5000, [])
    assert definition.vocab_size < 300
    assert notes == [f"The text has only enough for {definition.vocab_size} of the 5,000 tokens asked."]


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_learned_from_the_spelling_of_a_special_token(kind):
    definition, _ = train(kind, [pa.array(["<|zzz|>a cat <|endoftext|>"] * 50)], None, ["<|zzz|>"])
    assert not [token for token in definition.model_ids if "zz" in token or "end" in token]


def test_a_vocabulary_without_room_for_the_bytes_is_refused():
    with pytest.raises(KilnError, match="needs at least 258"):
        train("bpe", [pa.array(["text"])], 100, ["<|start|>"])


def test_unigram_says_how_many_tokens_the_characters_need():
    with pytest.raises(KilnError, match=r"characters alone need [\d,]+ tokens"):
        train("unigram", [pa.array([chr(0x4E00 + number) * 3 for number in range(900)])], 400, [])


def test_whitespace_keeps_the_commonest_words_and_counts_the_rest_as_unknown():
    definition, _ = train("whitespace", [pa.array(["a a\u3000a b\nb c\x1fd"])], 4, [])
    assert definition.ids == {"<unk>": 0, "a": 1, "b": 2, "<|endoftext|>": 3}
    fit = measure_fit(Encoder(definition), [pa.array(["a b z zz"])])
    assert (fit.bytes_per_token, fit.unknown_rate) == (2, 0.5)


def test_whitespace_has_a_token_for_each_musical_event(shared_data):
    lines = (shared_data / "music" / "jsfakes_4bars.jsonl").read_text().splitlines()
    pieces = pa.array([json.loads(line)["text"] for line in lines])
    definition, _ = train("whitespace", [pieces], None, [])
    assert definition.vocab_size == 112 + 2
    assert count_round_trip_losses(Encoder(definition), [pieces[:100]]) == 0


def test_bpe_takes_an_even_share_of_much_text_without_spaces(monkeypatch):
    monkeypatch.setattr(training, "MOST_UNSPACED_BYTES", 4 * 64)
    unspaced, _ = train("bpe", [pa.array([letter * 64 for letter in "abcdefgh"])], 1000, [])
    spaced, _ = train("bpe", [pa.array([f"{letter}{letter} " * 64 for letter in "abcdefgh"])], 1000, [])
    doubles = {letter * 2 for letter in "abcdefgh"}
    assert doubles & unspaced.ids.keys() == {"aa", "cc", "ee", "gg"}
    assert all(any(double in token for token in spaced.ids) for double in doubles)


@pytest.mark.parametrize(("corpus_bytes", "size"), [(10**6, 1024), (45 * 10**6, 4096), (2 * 10**9, 32768)])
def test_the_default_size_follows_the_corpus_and_not_the_sample(corpus_bytes, size):
    words = ["".join(letters) for letters in product("abcdefghijklmnopqrstuvwxyz", repeat=4)][::9]
    assert train("bpe", [pa.array([" ".join(words)])], None, [], corpus_bytes)[0].vocab_size == size
