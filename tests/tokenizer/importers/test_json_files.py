import json
import shutil

import pyarrow as pa
import pytest
from tokenizers import BertWordPieceTokenizer, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.encoder import load_encoder


@pytest.fixture
def vocab_and_merges(trained, tmp_path):
    Tokenizer.from_file(str(trained["bpe"] / "tokenizer.json")).model.save(str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n"])
def test_vocab_and_merges_give_the_ids_of_their_tokenizer(saved, vocab_and_merges, trained, converted, reload, prose):
    for path in vocab_and_merges.iterdir():
        path.write_bytes(saved(path.read_text()).encode())
    written = reload(converted(vocab_and_merges / "vocab.json"))
    assert written.encode(prose[0]).ids == reload(trained["bpe"]).encode(prose[0]).ids


def test_the_class_in_the_config_decides_how_they_split_text(vocab_and_merges, converted, reload, trained, prose):
    (vocab_and_merges / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    got = reload(converted(vocab_and_merges)).encode(prose[0]).ids
    assert got == AutoTokenizer.from_pretrained(vocab_and_merges)(prose[0]).input_ids
    assert got != reload(trained["bpe"]).encode(prose[0]).ids


def test_a_class_that_needs_its_own_code_is_refused(vocab_and_merges, converted):
    (vocab_and_merges / "tokenizer_config.json").write_text('{"tokenizer_class": "HomeMadeTokenizer"}')
    with pytest.raises(KilnError, match="only their own code"):
        converted(vocab_and_merges)


def test_saved_truncation_padding_and_dropout_are_dropped(trained, converted, reload, prose, tmp_path):
    tokenizer = reload(trained["bpe"])
    expected = tokenizer.encode(prose[0]).ids
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=5000)
    tokenizer.model.dropout = 0.5
    tokenizer.save(str(tmp_path / "mine.json"))
    assert reload(converted(tmp_path / "mine.json")).encode(prose[0]).ids == expected


@pytest.mark.parametrize(
    "model",
    [
        models.WordLevel({"[UNK]": 0, "[EOS]": 1, "a": 2}, unk_token="[UNK]"),
        models.Unigram([("[UNK]", 0.0), ("[EOS]", 0.0), ("a", -1.0)], unk_id=0),
    ],
)
def test_a_model_that_lists_its_end_token_no_longer_finds_it_in_text(model, converted, tmp_path):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["[UNK]", "[EOS]"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    encoder = load_encoder(converted(tmp_path))
    assert encoder.end_id == 1
    assert set(encoder.encode(pa.array(["a [EOS] a"]))[0].tolist()) == {0, 2}


def test_a_wordpiece_tokenizer_keeps_its_frame_and_ends_documents_with_sep(converted, prose, tmp_path):
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator(prose[:3], vocab_size=500, show_progress=False)
    original = BertWordPieceTokenizer(tokenizer.get_vocab())
    original.save(str(tmp_path / "tokenizer.json"))
    folder = converted(tmp_path)
    assert AutoTokenizer.from_pretrained(folder)(prose[0]).input_ids == original.encode(prose[0]).ids
    assert [load_encoder(folder).start_id, load_encoder(folder).end_id] == original.encode("").ids


def test_a_chat_template_is_carried_over(trained, converted, tmp_path):
    shutil.copy(trained["bpe"] / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert json.loads((converted(tmp_path) / "tokenizer_config.json").read_text())["chat_template"].endswith("}}!")
