import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from tokenizers import Tokenizer
from transformers import AutoTokenizer, LlamaTokenizer

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.converting import convert
from lmkiln.tokenizer.encoder import load_encoder

SYMBOLS = {"user_defined_symbols": ["<sep>", "ab", "abcd", "\n", "…", "▁▁"], "control_symbols": ["[CLS]", "cd"]}
VARIETIES = {
    "plain": {},
    "bytes, no dummy space": {"byte_fallback": True, "add_dummy_prefix": False, "remove_extra_whitespaces": False},
    "symbols, NFKC": SYMBOLS | {"normalization_rule_name": "nmt_nfkc"},
    "symbols, bytes": SYMBOLS | {"byte_fallback": True, "split_by_whitespace": False, "add_dummy_prefix": False},
    "space last, folded case": {"treat_whitespace_as_suffix": True, "normalization_rule_name": "nmt_nfkc_cf"},
}


def count_ties(engine, texts, rows):
    """Any other difference fails."""
    ties = 0
    for text, expected, got in zip(texts, engine.encode(texts), rows, strict=True):
        if expected != got:
            assert "".join(engine.id_to_piece(expected)) == "".join(engine.id_to_piece(got)), text
            assert sum(engine.get_score(expected)) == pytest.approx(sum(engine.get_score(got)), rel=1e-6), text
            ties += 1
    return ties


@pytest.fixture
def check_random_unicode(reload, ids_of, texts):
    def run(model, folder, may_tie):
        engine, written = sentencepiece.SentencePieceProcessor(str(model)), reload(folder)

        @given(texts.filter(len))
        @settings(max_examples=50)
        def check(batch):
            assert count_ties(engine, batch, ids_of(written, batch)) == 0 or may_tie

        check()

    return run


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize("variety", VARIETIES)
def test_any_variety_gives_sentencepieces_ids(
    variety, model_type, sentencepiece_folder, converted, check_random_unicode
):
    source = sentencepiece_folder(model_type=model_type, **VARIETIES[variety])
    check_random_unicode(source / "tokenizer.model", converted(source), may_tie=model_type == "unigram")


def test_a_character_map_of_ones_own_is_followed(sentencepiece_folder, converted, check_random_unicode, tmp_path):
    rules = {"a": "A", "ab": "x", "abc": "a", "12": "", "th": "a b", "\r\n": "\n", "…": "..."}
    columns = [
        [" ".join(f"{ord(character):X}" for character in split_name) for split_name in rule] for rule in rules.items()
    ]
    (tmp_path / "rules.tsv").write_text("".join(f"{old}\t{new}\n" for old, new in columns))
    options = {"normalization_rule_name": "user_defined", "normalization_rule_tsv": str(tmp_path / "rules.tsv")}
    source = sentencepiece_folder(model_type="bpe", byte_fallback=True, **options)
    check_random_unicode(source / "tokenizer.model", converted(source), may_tie=False)


@pytest.mark.parametrize(("name", "ties"), [("mistral-v1", 0), ("mistral-v3", 0), ("spm-unigram", 2), ("t5", 31)])
def test_published_models_match_on_every_multilingual_line(
    name, ties, shared_data, multilingual_lines, reload, ids_of, check_random_unicode, tmp_path
):
    source = "google-t5/t5-small" if name == "t5" else str(shared_data / "tokenizers" / name)
    model = hf_hub_download(source, "spiece.model") if name == "t5" else Path(source, "tokenizer.model")
    convert(resolve_repo(source), tmp_path)
    rows = ids_of(reload(tmp_path), multilingual_lines)
    assert count_ties(sentencepiece.SentencePieceProcessor(str(model)), multilingual_lines, rows) <= ties
    check_random_unicode(model, tmp_path, may_tie=ties > 0)


def test_a_tie_is_counted_and_accepted(sentencepiece_folder, reload, ids_of, tmp_path):
    source = sentencepiece_folder(model_type="unigram")
    texts = [f"{'the value ' * words}{sign * length}" for words in range(20) for sign in "=-*" for length in range(40)]
    alone = convert(resolve_repo(str(source)), tmp_path)
    counts = convert(resolve_repo(str(source)), tmp_path, checks=[texts])
    engine = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    assert counts["ties"] - alone["ties"] == count_ties(engine, texts, ids_of(reload(tmp_path), texts)) > 0


def test_t5_keeps_its_sentinels_and_its_end_rule(converted):
    loaded = AutoTokenizer.from_pretrained(converted("google-t5/t5-small"))
    original, text = Tokenizer.from_pretrained("google-t5/t5-small"), "The <extra_id_0> walks in <extra_id_99> park"
    assert loaded(text).input_ids == original.encode(text).ids


def test_a_lone_model_adds_nothing_and_decodes_back(sentencepiece_folder, converted):
    source = sentencepiece_folder(model_type="bpe", byte_fallback=True, remove_extra_whitespaces=False)
    loaded, text = AutoTokenizer.from_pretrained(converted(source)), "  the 語 value\n"
    assert loaded(text).input_ids == sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model")).encode(text)
    assert (loaded.decode(loaded(text).input_ids), loaded.eos_token_id) == (text, 2)


def test_reserved_pieces_take_the_names_and_roles_declared_beside_them(sentencepiece_folder, converted, reload):
    source = sentencepiece_folder(model_type="bpe", control_symbols=["[c]"], user_defined_symbols=["<turn>", "<b>"])
    declared = {3: ("[TOOL]", True), 4: ("<turn>", True), 5: ("<b>", False)}
    decoder = {index: {"content": content, "special": special} for index, (content, special) in declared.items()}
    (source / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": decoder}))
    folder = converted(source)
    assert AutoTokenizer.from_pretrained(folder)("[TOOL]<turn>").input_ids == [3, 4]
    assert set(reload(folder).encode("[TOOL]<turn><b>").ids) & set(declared) == {5}


def test_a_word_model_is_refused(sentencepiece_folder, converted):
    with pytest.raises(KilnError, match="Only BPE and unigram"):
        converted(sentencepiece_folder(model_type="word", vocab_size=100))


@pytest.mark.parametrize(
    ("version", "legacy", "files"),
    [("v1", False, "model"), ("v3", False, "both"), ("v1", True, "both")],
)
def test_a_chat_for_mistral_has_the_ids_of_apply_chat_template(shared_data, tmp_path, version, legacy, files):
    (source := tmp_path / "source").mkdir()
    shutil.copyfile(shared_data / f"tokenizers/mistral-{version}/tokenizer.model", source / "tokenizer.model")
    space = " " if version == "v1" else ""
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}_[INST] {{ m.content }}_[/INST]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ).replace("_[", f"{space}[")
    theirs = LlamaTokenizer.from_pretrained(source, legacy=legacy, chat_template=template)
    theirs.add_tokens(["<plain>"])
    theirs.save_pretrained(source)
    config = json.loads((source / "tokenizer_config.json").read_bytes()) | {"legacy": legacy}
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = AutoTokenizer.from_pretrained(source)
    if files == "model":
        (source / "tokenizer.json").unlink()
    counts = convert(resolve_repo(str(source)), tmp_path / "out", training_tokens=[])
    encoder, exported = load_encoder(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    turns = ["Name a river.", "The Nile.", "And 2 more?\n", "語 and é"]
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    for messages in (chat[:2], chat):
        ids, _, learned = encoder.encode_pieces(encoder.chat_template.examples([Chat(messages)])[0][0])
        assert ids.tolist() == theirs.apply_chat_template(messages).input_ids
        assert ids.tolist() == exported.apply_chat_template(messages).input_ids
    assert encoder.decode(ids[learned]) == "The Nile.</s> 語 and é</s>"
    assert counts["file"] == "tokenizer.model"
    spaced = theirs.encode("  A b", add_special_tokens=False)
    assert exported.decode(spaced) == theirs.decode(spaced)
    assert version == "v1" or len(exported.apply_chat_template(chat[:2]).input_ids) == 12
