import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from lmkiln.sources.repos import resolve_repo
from lmkiln.tokenizer.byte_level import bpe_from_ranks
from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.encoder import Encoder, load_encoder
from lmkiln.tokenizer.fast_engine import is_supported
from lmkiln.tokenizer.special_tokens import add_special_tokens
from lmkiln.tokenizer.stages import imported_tokenizer

KINDS = ["gpt2", "bpe", "unigram", "whitespace"]


@pytest.fixture(scope="module")
def folders(trained, gpt2):
    return trained | {"gpt2": gpt2}


def rows(values, offsets):
    return [values[start:stop].tolist() for start, stop in pairwise(offsets)]


def encoded(folder, texts):
    return rows(*load_encoder(folder).encode(pa.array(texts, pa.string())))


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_those_of_tokenizer_json_on_random_unicode(kind, folders, reload, ids_of, texts):
    reference = reload(folders[kind])

    @given(texts)
    @settings(max_examples=60)
    def check(batch):
        assert encoded(folders[kind], batch) == ids_of(reference, batch)

    check()


@pytest.mark.parametrize("kind", ["gpt2", "bpe"])
def test_the_fast_path_matches_on_every_multilingual_line(kind, folders, reload, ids_of, multilingual_lines):
    assert is_supported(Definition.read(folders[kind]))
    assert encoded(folders[kind], multilingual_lines) == ids_of(reload(folders[kind]), multilingual_lines)


def test_every_short_arrangement_of_character_classes_matches_at_any_alignment(gpt2, reload, ids_of):
    short = ["".join(parts) for parts in product(" \n'sl1!é\xa0", repeat=5)]
    # The fast engine scans long text in blocks, by other code than short text.
    texts = short + ["".join(short[start::997]) for start in range(997)]
    assert encoded(gpt2, texts) == ids_of(reload(gpt2), texts)


def test_the_fast_path_matches_where_digits_are_cut_apart_and_bytes_are_missing(ids_of, multilingual_lines):
    folder = imported_tokenizer(resolve_repo("HuggingFaceTB/SmolLM2-135M-Instruct"), []).path
    definition = Definition.read(folder)
    assert is_supported(definition)
    short = ["".join(parts) for parts in product(" \n's12é²\x04\U00040000", repeat=4)]
    texts = [
        "",
        *short,
        "",
        "".join(each for each in short if each.isascii() and "\x04" not in each),
        *multilingual_lines[::9],
    ]
    assert encoded(folder, texts) == ids_of(definition.build(), texts)
    encoder, rows = load_encoder(folder), [["<|im_start|>7", f"{each}<|im_end|>", "8"] for each in short[::7]]
    slow = Encoder(definition)
    slow._fast = None
    assert all(map(np.array_equal, encoder.encode_pieces(rows), slow.encode_pieces(rows)))


def test_a_slice_and_several_threads_give_the_same_rows(gpt2, prose, reload, ids_of):
    texts = [*prose, "a\u088f's", ""]
    column, encoder = pa.array(texts, pa.large_string()), load_encoder(gpt2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda start: rows(*encoder.encode(column[start:])), range(8)))
    expected = ids_of(reload(gpt2), texts)
    assert results == [expected[start:] for start in range(8)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_that_spells_a_special_token_stays_text(kind, folders):
    encoder = load_encoder(folders[kind])
    ids, _ = encoder.encode(pa.array(["<|endoftext|>", "a <|start|> b<|endoftext|>"]))
    assert {encoder.end_id, encoder.special_ids["<|start|>"]}.isdisjoint(ids.tolist())


@pytest.mark.parametrize("kind", KINDS)
def test_framed_rows_are_tokenized_whole_and_the_text_is_marked(kind, folders):
    reference = Tokenizer.from_file(str(folders[kind] / "tokenizer.json"))
    reference.post_processor = None
    value = st.text("ab é'\n\u088f語", max_size=6)

    @given(st.lists(st.tuples(value, value), min_size=1, max_size=6))
    @settings(max_examples=60)
    def check(pairs):
        levels, captions = (pa.array(column) for column in zip(*pairs, strict=True))
        ids, offsets, marks = load_encoder(folders[kind]).encode_framed(
            ["<|start|>t", levels], captions, ["he <|start|>"]
        )
        for (level, caption), row, row_marks in zip(pairs, rows(ids, offsets), rows(marks, offsets), strict=True):
            first = len(f"<|start|>t{level}")
            expected = reference.encode(f"<|start|>t{level}{caption}he <|start|>")
            span = set(range(first, first + len(caption)))
            assert row == expected.ids
            assert row_marks == [not span.isdisjoint(range(*place)) for place in expected.offsets]

    check()


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_template_can_spell_a_special_token(kind, folders):
    encoder, spelled = load_encoder(folders[kind]), pa.array(["x <|start|>", "<|start|>"])
    ids, offsets, _ = encoder.encode_framed(["<|start|>", spelled, " <|st"], pa.array(["art|>", " <|start|>"]))
    assert np.flatnonzero(ids == encoder.special_ids["<|start|>"]).tolist() == offsets[:-1].tolist()


def test_a_template_token_strips_spaces_if_tokenizer_json_says_so(trained, tmp_path):
    definition = Definition.read(trained["bpe"])
    definition.added_tokens[-1]["rstrip"] = True
    definition.write(tmp_path)
    ids, _, _ = load_encoder(tmp_path).encode_framed(["<|start|>  "], pa.array(["the"]))
    assert ids.tolist() == Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("<|start|>  the").ids


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec.update(normalizer={"type": "Lowercase"}),
        lambda spec: spec["pre_tokenizer"].update(use_regex=False),
        lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True),
        lambda spec: spec["added_tokens"][-1].update(special=False),
        lambda spec: spec["model"]["merges"].append(spec["model"]["merges"][0]),
    ],
)
def test_settings_that_the_fast_engine_would_miss_are_honoured(change, trained, prose, ids_of):
    definition = Definition.read(trained["bpe"])
    change(definition.spec)
    texts = [*prose[:3], "Some<|start|>"]
    assert rows(*Encoder(definition).encode(pa.array(texts))) == ids_of(definition.build(), texts)


@given(st.lists(st.text("abc", min_size=2, max_size=5), unique=True, max_size=30), st.booleans(), st.randoms())
def test_the_fast_path_matches_for_merges_in_any_order_and_words_of_any_length(ids_of, tokens, is_shuffled, draw):
    ranks = {
        token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *map(str.encode, tokens)])
    }
    definition = bpe_from_ranks(ranks)
    definition.spec["model"]["ignore_merges"] = is_shuffled
    if is_shuffled:
        draw.shuffle(definition.spec["model"]["merges"])
    words = tokens + ["".join(random.Random(length).choices("abc", k=length)) for length in (*range(40), 300, 5000)]
    assert is_supported(definition)
    assert rows(*Encoder(definition).encode(pa.array(words))) == ids_of(definition.build(), words)


def test_a_gap_in_the_ids_does_not_turn_a_word_into_a_template_token():
    definition = Definition.of(Tokenizer(models.WordLevel({"<s>": 0, "?": 1, "far": 3}, unk_token="?")))
    add_special_tokens(definition, ["<s>"])
    assert Encoder(definition).encode_framed(["<s>"], pa.array(["far"]))[0].tolist() == [0, 3]


def test_ids_above_65535_survive_the_fast_path_and_decode_back(ranks, write_ranks, converted, tmp_path, prose):
    lifted = {token: rank + 70_000 * (rank >= 256) for token, rank in ranks.items()}
    folder = converted(write_ranks(tmp_path / "big.tiktoken", lifted), pattern="gpt2", training_tokens=[])
    encoder = load_encoder(folder)
    ids, _ = encoder.encode(pa.array([" the", prose[0]]))
    assert (ids.dtype, ids[0], encoder.end_id) == (np.uint32, lifted[b" the"], max(lifted.values()) + 1)
    assert encoder.decode(ids) == f" the{prose[0]}"


def test_token_text_keeps_a_leading_space(sentencepiece_folder, converted):
    encoder = load_encoder(converted(sentencepiece_folder(model_type="bpe")))
    assert [encoder.token_text(token) for token in encoder.encode(pa.array(["of the"]))[0]] == [" of", " the"]


def test_a_changed_folder_is_loaded_again(trained, tmp_path):
    shutil.copytree(trained["bpe"], tmp_path, dirs_exist_ok=True)
    before = load_encoder(tmp_path).end_id
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|start|>"}))
    assert load_encoder(tmp_path).end_id == before + 1


def test_encoding_imports_neither_torch_nor_transformers(trained):
    program = (
        "import sys, pathlib, pyarrow; from lmkiln.tokenizer.encoder import load_encoder;"
        f"load_encoder(pathlib.Path({str(trained['bpe'])!r})).encode(pyarrow.array(['é']));"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
