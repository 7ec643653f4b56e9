import csv
import random
from pathlib import Path

import pytest
from datasets import load_from_disk

import lmkiln
from lmkiln.runtime.errors import KilnError

END = 50256
PLAIN = "name: plain\ndata: {source: texts}\ntokenizer: {source: openai-community/gpt2}\n"


@pytest.fixture
def coco(tmp_path):
    """The coco recipe's arguments, on a small table."""
    rng = random.Random(0)
    with (tmp_path / "captions.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["texts", "image_ids", "faiss_sim", "aesthetics", "IQAs"])
        table.writerows([f"A cat{' naps' * (n % 9)} {n}.", n // 2, *(rng.random() for _ in "abc")] for n in range(100))
    return ["dataset", "coco", "data.source=captions.csv", "--out", "out"]


@pytest.fixture
def plain(tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "recipe.yaml").write_text(PLAIN)
    texts = ["".join(f"Line {n} of the long book.\n\n" for n in range(9000)), "A short one.", "Another."]
    for number, text in enumerate(texts):
        (tmp_path / "texts" / f"{number}.txt").write_text(text)
    return texts


def test_rows_hold_the_prompt_the_text_and_the_conditions(export, coco):
    from transformers import AutoTokenizer

    export(*coco)
    saved, tokenizer = load_from_disk("out"), AutoTokenizer.from_pretrained("out")
    assert len(saved["train"]) + len(saved["test"]) == 100
    for row in (*saved["train"], *saved["test"]):
        learned = [*tokenizer(" " + row["text"]).input_ids, END]
        assert row["prompt"].startswith(f"<|startoftext|>Similarity: {row['sim']}, Aesthetic: {row['aes']}")
        assert row["input_ids"] == [*tokenizer(row["prompt"] + row["text"]).input_ids, END]
        assert row["labels"] == [-100] * (len(row["input_ids"]) - len(learned)) + learned
        assert row["attention_mask"] == [1] * len(row["input_ids"])


def test_padding_has_no_loss_and_a_cut_example_is_not_taught_to_end(export, coco):
    export(*coco)
    whole = [row for split in load_from_disk("out").values() for row in split]
    result = export(*coco, "--pad-to", 30)
    padded = [row for split in load_from_disk("out").values() for row in split]
    assert 0 < result["cut"] == sum(len(row["labels"]) > 30 for row in whole) < 100
    for name, filler in (("input_ids", END), ("attention_mask", 0), ("labels", -100)):
        assert [row[name] for row in padded] == [(row[name] + [filler] * 30)[:30] for row in whole]


def test_another_export_does_not_meet_the_cached_maps_of_the_first(export, coco):
    def lengths(pad_to):
        lmkiln.export_dataset("coco", {"data.source": "captions.csv"}, out="out", pad_to=pad_to)
        train = load_from_disk("out")["train"]
        return train._fingerprint, set(train.map(lambda row: {"length": len(row["labels"])})["length"])

    (first, short), (second, long) = lengths(30), lengths(40)
    assert (short, long) == ({30}, {40})
    assert first != second
    with pytest.raises(KilnError, match="at least 2"):
        lengths(0)


def test_transformers_trainer_takes_a_step_on_it(export, coco):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    export(*coco, "--pad-to", 40)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50258, n_layer=1, n_head=1, n_embd=8))
    before = model.lm_head.weight.clone()
    arguments = TrainingArguments("trainer", max_steps=1, save_strategy="no", report_to=[], use_cpu=True)
    assert 10 < Trainer(model, arguments, train_dataset=load_from_disk("out")["train"]).train().training_loss < 12
    assert not model.lm_head.weight.equal(before)


def test_plain_text_has_a_row_for_each_document_and_side(export, plain, reference):
    export("dataset", "recipe.yaml", "--out", "out")
    saved = load_from_disk("out")
    [held], (book, *short) = saved["test"], saved["train"]
    assert [row["text"] for row in short] == plain[1:]
    assert sorted((book["text"] + held["text"]).split("\n")) == sorted(plain[0].split("\n"))
    assert book["input_ids"] == book["labels"] == [*reference.encode(book["text"]).ids, END]
    assert held["input_ids"] == reference.encode(held["text"]).ids


def test_padded_plain_text_continues_in_the_next_row(export, plain):
    export("dataset", "recipe.yaml", "--out", "whole")
    export("dataset", "recipe.yaml", "--out", "out", "--pad-to", 100)
    whole, padded = (load_from_disk(name)["train"] for name in ("whole", "out"))
    assert {len(ids) for ids in padded["input_ids"]} == {100}
    assert [n for row in padded["labels"] for n in row if n != -100] == [n for row in whole["labels"] for n in row]
    assert "".join(padded["text"]) == "".join(whole["text"])


def test_an_empty_holdout_still_loads(export, plain):
    export("dataset", "recipe.yaml", "data.source=texts/1.txt", "--out", "out")
    assert load_from_disk("out").num_rows == {"train": 1, "test": 0}


def test_a_folder_of_other_files_is_left_alone(export, plain):
    with pytest.raises(KilnError, match="already holds other files"):
        export("dataset", "recipe.yaml", "--out", "texts")
    assert len(list(Path("texts").iterdir())) == 3


def test_prompts_that_fill_the_rows_are_an_error(export, coco):
    with pytest.raises(KilnError, match="Raise --pad-to"):
        export(*coco, "--pad-to", 8)
