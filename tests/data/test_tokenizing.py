import json
import shutil
from itertools import groupby

import psutil
import pytest
from xxhash import xxh3_64_intdigest

from lmkiln.data import dedup, preprocessing, tokenizing
from lmkiln.data.tokens import open_tokens
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.repos import resolve_repo
from lmkiln.store.checksums import read_checksum, value_checksum
from lmkiln.tokenizer.stages import imported_tokenizer

START, END = 50257, 50256


def test_loss_falls_on_the_text_and_the_end_token(prepare, captions, conditioned):
    prepared = prepare(captions, conditioned)
    reference = prepared.reference
    for split_name in ("train", "holdout"):
        for text, (ids, mask) in zip(prepared.texts(split_name), prepared.examples(split_name), strict=True):
            prompt_length = len(reference.encode(text[: text.index("Query:") + 6]).ids)
            assert ids == [*reference.encode(text).ids, END]
            assert mask == [False] * prompt_length + [True] * (len(ids) - prompt_length)


@pytest.mark.parametrize("template", [None, "<|startoftext|>{title}: {text}"])
def test_a_spelled_special_token_stays_text(prepare, template):
    row = {"title": "<|endoftext|>{text}", "text": "a <|endoftext|> b <|startoftext|> {title}"}
    prepared = prepare([row], {"data.text": "text", "prompt": template and {"template": template}}, holdout=[row])
    [(ids, _)] = prepared.examples("train")
    assert [token for token in ids if token >= END] == ([START, END] if template else [END])
    assert prepared.reference.decode(ids) == (f"{row['title']}: " if template else "") + row["text"]


@pytest.mark.parametrize(
    ("template", "tokens", "learned"),
    [
        ("{text}", "<|endoftext|>cat<|endoftext|>", "cat<|endoftext|>"),
        ("A: {text}\n", "A: cat<|endoftext|>", " cat<|endoftext|>"),
        ("A: {text}<|endoftext|>", "A: cat<|endoftext|>", " cat<|endoftext|>"),
        ("{{A}} {text} over", "{A} cat over<|endoftext|>", " cat<|endoftext|>"),
    ],
)
def test_an_example_opens_without_loss_and_ends_once(prepare, template, tokens, learned):
    prepared = prepare(["cat"], {"prompt.template": template}, holdout=["dog"])
    [(ids, mask)] = prepared.examples("train")
    assert prepared.encoder.decode(ids) == tokens
    assert prepared.encoder.decode([token for token, loss in zip(ids, mask, strict=True) if loss]) == learned


@pytest.mark.parametrize("tokenizer", ["gpt2", "llama_like"])
def test_passages_join_up_to_the_ids_of_the_uncut_text(prepare, book, request, tokenizer):
    prepared = prepare(book(4000), tokenizer=request.getfixturevalue(tokenizer))
    views, reference, encoder = prepared.views(), prepared.reference, prepared.encoder
    runs = [
        (split_name, "".join(view["text"] for view in run))
        for split_name, run in groupby(views, lambda view: view["split"])
    ]
    expected = [(split_name, reference.encode(text, add_special_tokens=False).ids) for split_name, text in runs]
    expected[0][1][:0] = [] if encoder.start_id is None else [encoder.start_id]
    expected[-1][1].append(encoder.end_id)
    shown = prepared.views(with_tokens=True)
    assert "".join(view["text"] for view in shown) == book(4000)
    for split_name in ("train", "holdout"):
        tokens = open_tokens(prepared.tokens, split_name)
        stream = [token for run_side, ids in expected if run_side == split_name for token in ids]
        assert tokens.stream(0, tokens.stream_length).tolist() == stream
        assert [token for view in shown if view["split"] == split_name for token in view["ids"]] == stream
        assert tokens.total_text_bytes == sum(len(text.encode()) for run_side, text in runs if run_side == split_name)


def test_a_token_that_starts_and_ends_documents_stands_once_between_them(prepare, llama_like, tmp_path):
    shutil.copy(llama_like.path / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "<s>"}')
    prepared = prepare(["cat", "dog"], tokenizer=imported_tokenizer(resolve_repo(str(tmp_path)), []), holdout=["mat"])
    assert prepared.encoder.decode(open_tokens(prepared.tokens, "train").stream(0, 99)) == "cat<s> dog<s>"
    assert prepared.views(with_tokens=True)[0]["loss_mask"] == [0, 1, 1]


def test_the_stream_and_the_examples_reach_across_shards(prepare, sentences, small_reads, monkeypatch):
    small_reads(2000, range_bytes=5000)
    prepared = prepare(sentences(600))
    tokens, reference = open_tokens(prepared.tokens, "train"), prepared.reference
    open_files = psutil.Process().num_fds()
    expected = [[*reference.encode(text).ids, END] for text in prepared.texts("train")]
    stream = [token for ids in expected for token in ids]
    assert [ids for ids, _ in prepared.examples("train")] == expected
    assert tokens.longest == max(map(len, expected))
    assert tokens.count_longer(tokens.longest - 3) == sum(len(ids) > tokens.longest - 3 for ids in expected)
    monkeypatch.setattr("lmkiln.data.tokens.FIRST_SORTED", 5)
    hashes = [xxh3_64_intdigest(text.encode()) for text in prepared.texts("train")]
    assert list(tokens.by_hash()) == sorted(range(len(hashes)), key=hashes.__getitem__)
    for start in range(0, len(stream) + 500, 997):
        assert tokens.stream(start, start + 3000).tolist() == stream[start : start + 3000]
    assert psutil.Process().num_fds() <= open_files


def test_ids_above_65535_survive(prepare, gpt2, tmp_path):
    spec = json.loads((gpt2.path / "tokenizer.json").read_text(encoding="utf-8"))
    spec["model"]["vocab"] |= {f"unused{n}": n for n in range(START, 70_000)} | {"Ġcat": 70_000, "unusedcat": 3797}
    spec["added_tokens"] = spec["added_tokens"][:1]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    prepared = prepare(["a cat"], tokenizer=imported_tokenizer(resolve_repo(str(tmp_path)), []), holdout=["dog"])
    assert prepared.examples("train")[0][0] == [64, 70_000, END]


def test_the_distinct_token_filter_judges_whole_documents(prepare, sentences, book):
    rows = [
        "la la la la la la",
        "one two three four",
        "".join(f"{'ab ' * n}\n" for n in range(150)),
        book(300),
        "x y z",
    ]
    prepared = prepare(rows, {"data.min_unique_tokens": 5, "data.holdout.fraction": 0.3})
    assert "".join(prepared.texts()) == book(300)
    assert prepared.tokens.counts["dropped"]["under data.min_unique_tokens"]["count"] == 4
    assert prepare(rows, {"data.min_unique_tokens": 4}).tokens.counts["documents"] == 3
    kept = sum(open_tokens(prepared.tokens, split_name).total_text_bytes for split_name in ("train", "holdout"))
    assert kept == len(book(300).encode())


def test_a_corpus_without_a_holdout_is_prepared_but_cannot_be_scored(prepare):
    prepared = prepare(["One small document."])
    assert "No text fell into the holdout" in prepared.report()
    with pytest.raises(KilnError, match=r"raise data\.holdout\.fraction"):
        open_tokens(prepared.tokens, "holdout")


def test_adding_one_file_to_a_hundred_costs_one_shard(prepare, book, tmp_path, monkeypatch):
    monkeypatch.setattr("lmkiln.data.shards.BUCKET_BYTES", 1 << 20)
    for number in range(100):
        (tmp_path / f"{number}.txt").write_text(book(20, number), encoding="utf-8")
    assert len(prepare(tmp_path).tokens.parts) > 5
    (tmp_path / "50-new.txt").write_text(book(20, 100), encoding="utf-8")
    again = prepare(tmp_path)
    assert [sum(not part.cached for part in stage.parts) for stage in (again.documents, again.tokens)] == [1, 1]


def test_a_new_wording_reads_nothing_again(prepare, captions, conditioned):
    assert not prepare(captions, conditioned).tokens.cached
    reworded = prepare(captions, conditioned | {"prompt.template": "{sim}: {text}"})
    assert (reworded.documents.cached, reworded.tokens.cached) == (True, False)
    assert prepare(captions, conditioned).tokens.cached


def test_other_output_needs_another_version(prepare, captions, conditioned, book, sentences):
    """When this fails on purpose, raise the stage's version, and only then pin the new digest beside it."""
    messy = [" cafÃ© @-@ ( x ) . ", *sentences(40, words=99), *(f"{text} too" for text in sentences(9, words=99))]
    cleaners = ["ftfy", "wikitext", "collapse_whitespace", "strip_final_period"]
    runs = [
        prepare(captions, conditioned),
        prepare([book(2000), " ".join(sentences(2000))]),
        prepare(messy, {"data.clean": cleaners, "data.dedup": "near", "data.min_unique_tokens": 9}),
    ]
    documents = value_checksum([[run.views(), run.documents.counts | {"reading": None}] for run in runs])
    files = [path for run in runs for part in (run.tokens, *run.tokens.parts) for path in sorted(part.path.iterdir())]
    tokens = value_checksum([list(map(read_checksum, files)), [run.tokens.counts for run in runs]])
    assert (preprocessing.VERSION, dedup.sign_shard.version, documents[:12]) == (6, 2, "1e20b87f3fcf")
    assert (tokenizing.VERSION, tokens[:12]) == (4, "9e715b0fdcab")
