import json

import pytest
import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.importers.sidecars import read_sidecars


@pytest.fixture
def with_files(sentencepiece_folder):
    def make(**files):
        folder = sentencepiece_folder(model_type="bpe")
        for name, content in files.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder

    return make


def alone(folder):
    """tokenizer.json with no config to help it."""
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("config", "before", "after"),
    [
        ({}, [], []),
        ({"add_bos_token": True, "add_eos_token": True}, [1], [2]),
        ({"tokenizer_class": "LlamaTokenizer"}, [1], []),
        ({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}, [], []),
        ({"add_eos_token": True, "eos_token": {"content": "<|end|>", "__type": "AddedToken"}}, [], [600]),
    ],
)
def test_the_start_and_end_rule_goes_into_tokenizer_json(config, before, after, with_files, converted):
    source = with_files(tokenizer_config=config)
    folder, plain = converted(source), sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    expected = before + plain.encode("the value") + after
    assert (
        alone(folder).encode("the value").ids
        == AutoTokenizer.from_pretrained(folder)("the value").input_ids
        == expected
    )


def test_added_tokens_keep_their_ids_and_kinds(with_files, converted, reload):
    folder = converted(
        with_files(
            added_tokens={"<pad>": 600, "<word>": 610},
            special_tokens_map={"pad_token": "<pad>", "additional_special_tokens": ["<extra>"]},
            tokenizer_config={"added_tokens_decoder": {"605": {"content": "<m>", "lstrip": True, "rstrip": True}}},
        )
    )
    assert alone(folder).encode("<pad><word><extra> <m> ").ids == [600, 610, 611, 605]
    assert {token for token in reload(folder).encode("<pad><word><extra>").ids if token >= 600} == {610}
    assert AutoTokenizer.from_pretrained(folder).pad_token_id == 600


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"added_tokens": {"<new>": 50}}, "'<new>' is given id 50, which"),
        ({"added_tokens": {"<new>": "many"}}, "have the entry 'many'"),
        ({"added_tokens": {"<new>": 10**12}}, "have the entry 1000000000000"),
        ({"special_tokens_map": {"eos_token": {"text": "x"}}}, "have the entry"),
        ({"tokenizer_config": []}, "should hold a JSON object"),
    ],
)
def test_a_faulty_declaration_is_named(files, message, with_files, converted):
    with pytest.raises(KilnError, match=message):
        converted(with_files(**files))


def test_an_id_that_tokenizer_json_cannot_keep_is_refused(sentencepiece_folder, converted):
    source = sentencepiece_folder(model_type="unigram")
    (source / "added_tokens.json").write_text('{"<far>": 700}')
    with pytest.raises(KilnError, match=r"'<far>' should have id 700, but tokenizer\.json would give it \[600\]"):
        converted(source)


def test_a_chat_template_saved_on_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes("é {{ messages }}\r\n".encode("utf-8-sig"))
    assert read_sidecars(tmp_path).settings["chat_template"] == "é {{ messages }}\n"
    (tmp_path / "chat_template.jinja").write_bytes("é {{ messages }}".encode("cp1252"))
    with pytest.raises(KilnError, match="Save it as UTF-8"):
        read_sidecars(tmp_path)
