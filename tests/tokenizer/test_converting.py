import json
import shutil

import pytest
import sentencepiece
from transformers import AutoTokenizer

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer import stages
from lmkiln.tokenizer.converting import convert
from lmkiln.tokenizer.encoder import load_encoder
from lmkiln.tokenizer.importers import sentencepiece_model, tiktoken_files


def test_a_faulty_conversion_shows_the_text_and_both_id_lists_and_writes_nothing(
    monkeypatch, sentencepiece_folder, tmp_path
):
    source = sentencepiece_folder(model_type="bpe", remove_extra_whitespaces=False)
    monkeypatch.setattr(
        sentencepiece_model, "normalizer_of", lambda proto, symbols: {"type": "Prepend", "prepend": "▁"}
    )
    with pytest.raises(KilnError) as raised:
        convert(resolve_repo(str(source)), tmp_path / "out")
    expected = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model")).encode(" ")
    assert f"text            ' '\n  sentencepiece   {expected}\n  tokenizer.json  [" in str(raised.value)
    assert not (tmp_path / "out").exists()


def test_a_unigram_split_at_another_score_is_no_tie(monkeypatch, sentencepiece_folder, converted):
    real = sentencepiece_model.define_model

    def with_one_piece_marked_down(proto):
        definition = real(proto)
        definition.spec["model"]["vocab"][definition.ids["▁the"]][1] = -99
        return definition

    monkeypatch.setattr(sentencepiece_model, "define_model", with_one_piece_marked_down)
    with pytest.raises(KilnError, match="differs from sentencepiece"):
        converted(sentencepiece_folder(model_type="unigram"))


def test_the_built_in_text_catches_a_pattern_left_untranslated(monkeypatch, ranks, write_ranks, converted, tmp_path):
    monkeypatch.setattr(tiktoken_files, "from_rust", lambda pattern: pattern)
    source = write_ranks(tmp_path / "x.tiktoken", ranks | {b"34": 5000})
    with pytest.raises(KilnError, match="differs from tiktoken"):
        converted(source, pattern="cl100k")


def test_the_users_own_text_is_checked_too(monkeypatch, ranks, write_ranks, converted, tmp_path):
    monkeypatch.setattr(tiktoken_files, "from_rust", lambda pattern: f"zq t|{pattern}")
    source = write_ranks(tmp_path / "x.tiktoken", ranks)
    converted(source, pattern="cl100k")
    with pytest.raises(KilnError, match="'zq the'"):
        converted(source, pattern="cl100k", checks=[["fine", "zq the"]])


def test_another_tokenizer_in_the_way_is_kept_unless_asked(trained, tmp_path):
    shutil.copytree(trained["unigram"], tmp_path, dirs_exist_ok=True)
    repo = resolve_repo(str(trained["bpe"]))
    with pytest.raises(KilnError, match="would be lost"):
        convert(repo, tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() == (trained["unigram"] / "tokenizer.json").read_bytes()
    convert(repo, tmp_path, overwrite=True)
    convert(repo, tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() == (trained["bpe"] / "tokenizer.json").read_bytes()


def test_gpt2_keeps_its_ids_and_gains_the_recipes_special_token(gpt2):
    loaded, original = AutoTokenizer.from_pretrained(gpt2), AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert loaded("<|start|>A dog's  day.").input_ids == [50257, *original("A dog's  day.").input_ids]
    assert (load_encoder(gpt2).start_id, load_encoder(gpt2).end_id, loaded.eos_token_id) == (None, 50256, 50256)


def test_merges_are_written_in_the_form_that_old_releases_read(gpt2):
    assert json.loads((gpt2 / "tokenizer.json").read_text())["model"]["merges"][0] == "Ġ t"


def test_a_special_token_that_is_an_ordinary_one_is_refused(trained, converted):
    with pytest.raises(KilnError, match="'the', which is an ordinary token"):
        converted(trained["whitespace"], training_tokens=["the"])


def test_a_file_beside_a_named_source_is_part_of_its_key(trained, tmp_path):
    shutil.copy(trained["bpe"] / "tokenizer.json", tmp_path)

    def imported():
        return stages.imported_tokenizer(resolve_repo(str(tmp_path / "tokenizer.json")), [])

    first = imported()
    (tmp_path / "notes.txt").write_text("unrelated")
    assert imported().cached
    (tmp_path / "added_tokens.json").write_text('{"<new>": 1500}')
    assert imported().counts["vocab_size"] == first.counts["vocab_size"] + 1
