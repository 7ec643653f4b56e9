import gzip
import json
import re
import shlex

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from lmkiln.recipe.loading import split_arguments
from lmkiln.runtime.errors import KilnError

ASK, ANSWER = {"role": "user", "content": "Name a river."}, {"role": "assistant", "content": "The Nile."}
BAD = {"role": "assistant", "content": "No idea at all."}
SHAREGPT = [{"from": "human", "value": "Name a river."}, {"from": "gpt", "value": "The Nile."}]
QUESTION = {"question": "Name a river.", "answer": "The Nile."}


@pytest.fixture
def read_rows(read, tmp_path):
    def read_rows(rows, suffix="jsonl", **settings):
        path, names = tmp_path / f"a.{suffix}", dict.fromkeys(key for row in rows for key in row)
        if writer := {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}.get(suffix):
            writer(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
        else:
            path.write_text(json.dumps(rows) if suffix == "json" else "".join(json.dumps(row) + "\n" for row in rows))
        return read(path, **settings)

    return read_rows


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Name a river.", "response": "Nile"}, "texts and their answers"),
        ({"chosen": "Nile", "rejected": "Etna"}, "no prompt, nor a common start"),
        ({"chosen": [ASK, ANSWER], "rejected": [ASK | {"content": "Hi"}, BAD]}, "different prompts, from message 1"),
        ({"messages": [ASK, ANSWER], "label": "rivers"}, "label 'rivers'"),
        ({"messages": [ASK, ANSWER], "weight": 0.5}, "weight '0.5'"),
        ({"messages": [ASK, ANSWER], "tools": [{"about": "f"}]}, "a tool in tools .* has no name"),
        ({"messages": ASK}, "no assistant's turn"),
        ({**QUESTION, "choices": ["Etna", "Nile"]}, "choices .* belongs to the prompt"),
        ({**QUESTION, "solution": "Look at a map."}, "both answer and solution"),
        ({"messages": [ASK, ANSWER], "history": [["Hi", "Hello"]]}, "history .* belongs to the prompt"),
        ({"messages": [ANSWER], "prompt": "Name a river."}, "prompt .* belongs to the prompt"),
    ],
)
def test_a_known_shape_stops_with_its_place_and_cause(read_rows, suffix, row, cause):
    with pytest.raises(KilnError, match=rf"a\.{suffix}, (line|record|row) 1: .*{cause}") as error:
        read_rows([row, row], suffix)
    assert not re.search(r"data\.text=(rejected|prompt|question|system|tools)", str(error.value))


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"prompt": "Name a river.", "completion": "Nile"}, "Name a river. Nile"),
        ({"instruction": "Add.", "input": "1 2", "output": "3", "system": "Hi."}, "Hi. Add. 1 2 3"),
        ({"prompt": "Name a river.", "chosen": "Nile", "rejected": "No idea at all."}, "Name a river. Nile"),
    ],
)
def test_following_the_hint_learns_the_answer_to_the_whole_prompt(read_rows, prepare, row, example):
    with pytest.raises(KilnError) as error:
        read_rows([row], text="txt")
    settings = shlex.split(str(error.value).rpartition(", set ")[2].removesuffix("."))
    overrides = split_arguments(["text", *settings])[1]
    assert prepare([row], overrides | {"data.holdout.fraction": 1e-9}).texts() == [example]


@pytest.mark.parametrize(
    "row",
    [
        {"frage": "Nenne einen Fluss.", "antwort": "Nil"},
        {"query": "Which is a river?", "choices": ["Nile", "Etna"], "gold": 0},
        {"system": "Be brief.", "turns": SHAREGPT},
        {"id": 1, "source": "coco-30k"},
        {"id": 1, "rejected": "No idea at all."},
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_other_columns_are_not_guessed_between(read_rows, row, suffix):
    with pytest.raises(KilnError, match=r"data\.text=COLUMN"):
        read_rows([row, row], suffix)


def test_rejected_answers_cannot_be_named_as_the_text(read_rows):
    with pytest.raises(KilnError, match=r"(?s)should not give.*data\.text=chosen"):
        read_rows([{"chosen": "Nile", "rejected": "Etna"}], text="rejected")


def test_one_sharegpt_chat_is_no_table_of_its_turns(read):
    assert read("a.json", json.dumps({"conversations": SHAREGPT}, indent=1)).texts == ["Name a river.\nThe Nile."]


def test_any_text_that_follows_a_question_is_an_answer(read_rows):
    with pytest.raises(KilnError, match="label 'False'"):
        read_rows([{"prompt": "Name a river.", "text": "Etna.", "label": False}], columns=["prompt"])


def test_a_label_beside_plain_text_marks_nothing(read_rows):
    assert read_rows([{"text": "A dull film.", "label": 0}]).texts == ["A dull film."]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize(
    ("late", "cause"),
    [
        ({"query": "Why?", "answer": "So.", "topic": "a"}, "reads question, but this row has query in its place"),
        ({"answer": "So.", "topic": "a"}, "reads question, but this row has none"),
        ({**QUESTION, "subject": "a"}, "reads topic, but this row has subject in its place"),
        ({"question": "Why?", "reply": "So.", "topic": "a"}, "reads answer, but this row has reply in its place"),
        ({**QUESTION, "topic": "a", "label": False}, "label '[Ff]alse'"),
        ({**QUESTION, "topic": "a", "system": "Be brief."}, "system .* is not in the template"),
    ],
)
def test_a_row_far_down_is_held_to_the_template(read_rows, shrink, suffix, late, cause):
    shrink(BATCH_BYTES=8000)
    rows, columns = [*[{**QUESTION, "topic": "a"}] * 700, late], ["question", "topic"]
    with pytest.raises(KilnError, match=rf" 70[12]: .*{cause}"):
        read_rows(rows, suffix, columns=columns)
    assert read_rows(rows, suffix, columns=columns, on_error="skip").texts == ["The Nile."] * 700


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("field", ["input", "hint"])
def test_an_optional_field_may_be_missing_and_is_counted(read_rows, suffix, field):
    row = {"instruction": "Add.", "output": "It is 3.", "source": "a book"}
    result = read_rows([row | {field: "1 2"}, row, row | {field: ""}], suffix, columns=["instruction", field])
    assert result.texts == ["It is 3."] * 3
    assert f"{field} is empty in 2 of the rows" in result.report


def test_the_recipe_may_call_any_field_optional(read_rows):
    rows = [QUESTION, {"answer": "So."}]
    assert read_rows(rows, columns=["question"], optional=["question"]).texts == ["The Nile.", "So."]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_every_unused_key_is_listed_however_late_it_comes(read_rows, shrink, suffix):
    shrink(BATCH_BYTES=8000)
    row = {"text": "a b", "meta": {"year": 1}}
    result = read_rows([*[row] * 700, row | {"meta": {"year": 1, "by": "x"}, "note": [1]}, *[row] * 700], suffix)
    assert sorted(result.counts["unused"]) == ["meta.by", "meta.year", "note"]


def test_the_chosen_strings_of_a_real_export_can_be_read_as_text(read, shared_data):
    pairs = shared_data / "chats/harmless-base-test.jsonl.gz"
    lines = gzip.decompress(pairs.read_bytes()).splitlines()
    assert read(pairs, text="chosen").texts == [json.loads(line)["chosen"] for line in lines]
