"""One chat in every export's format and every kind of file; pairs, marks and data.map."""

import csv
import gzip
import json
import random

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from lmkiln.data.chats import chats_of
from lmkiln.data.documents import read_documents
from lmkiln.data.readers.chats import read_chats
from lmkiln.data.readers.row_formats import matching_formats
from lmkiln.data.tokens import open_tokens
from lmkiln.exports.dataset import export_dataset
from lmkiln.runtime.errors import KilnError
from tests.data.test_messages import chat, learned


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def share_gpt(*turns):
    return [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


RULE, QUESTION, GOOD, BAD = "Be brief.", 'Name a "rivière".\n\nIn Africa.', "The Nile.", "The Alps."
SYSTEM, ASK, ANSWER, WRONG = {"role": "system", "content": RULE}, user(QUESTION), assistant(GOOD), assistant(BAD)
EARLIER, SHARED = [user("Hi"), assistant("Hello")], share_gpt("human", "Hi", "gpt", "Hello", "human", QUESTION)
TRANSCRIPT = f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: {QUESTION}\n\nAssistant:"
INSTRUCTION, INPUT = QUESTION.split("\n\n")
SKY = {"name": "sky", "parameters": {"type": "object", "properties": {"days": {"type": "integer", "minimum": 1}}}}
SEA = {"name": "sea", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
WRAPPED = [{"type": "function", "function": each} for each in (SKY, SEA)]
CALL, SPELLED_CALL = {"name": "sky", "arguments": {"days": 2}}, {"name": "sky", "arguments": '{"days":2}'}
# The rows of each list mean the same.
SAME = {
    "plain": [
        {"messages": [SYSTEM, *EARLIER, ASK, ANSWER]},
        {"messages": [SYSTEM | {"role": "developer"}, *EARLIER, ASK, ANSWER | {"weight": 1}], "label": True},
        {
            "messages": [
                each | {"content": [{"type": "text", "text": each["content"]}]}
                for each in [SYSTEM, *EARLIER, ASK, ANSWER]
            ]
        },
        {"conversations": [*SHARED, *share_gpt("gpt", GOOD)], "system": RULE, "tools": "[]"},
        {"instruction": INSTRUCTION, "input": INPUT, "output": GOOD, "system": RULE, "history": [["Hi", "Hello"]]},
        {"Instruction": INSTRUCTION, "Context": INPUT, "Response": GOOD, "System": RULE, "History": EARLIER},
    ],
    "one turn": [
        {"messages": [ASK, ANSWER]},
        {"prompt": QUESTION, "completion": GOOD},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"instruction": QUESTION, "input": "", "output": GOOD},
    ],
    "reasoning": [
        {"messages": [ASK, assistant(f"<think>\nEgypt.\n</think>\n\n{GOOD}")]},
        {"messages": [ASK, ANSWER | {"reasoning_content": "Egypt."}]},
        {"prompt": QUESTION, "reasoning": "Egypt.", "response": GOOD},
    ],
    "marked turn": [
        {"prompt": [*EARLIER, ASK], "completion": [ANSWER]},
        *(
            {"messages": [EARLIER[0], EARLIER[1] | mark, ASK, ANSWER]}
            for mark in ({"weight": 0}, {"train": False}, {"loss_weight": 0.0})
        ),
    ],
    "tools": [
        {
            "messages": [
                ASK,
                assistant(None, tool_calls=[{"id": "c_1", "type": "function", "function": call}]),
                result,
                ANSWER,
            ],
            "tools": WRAPPED,
        }
        for call in (CALL, SPELLED_CALL)
        for result in [{"role": "tool", "tool_call_id": "c_1", "content": "Wet"}]
    ]
    + [
        {
            "conversations": share_gpt(
                "human", QUESTION, "function_call", json.dumps(CALL), "observation", "Wet", "gpt", GOOD
            ),
            "tools": json.dumps([SKY, SEA]),
        },
        {
            "messages": [
                ASK,
                assistant(None, function_call=SPELLED_CALL),
                {"role": "function", "name": "sky", "content": "Wet"},
                ANSWER,
            ],
            "functions": [SKY, SEA],
        },
    ],
    "pair": [
        {"chosen": [*EARLIER, ASK, ANSWER], "rejected": [*EARLIER, ASK, WRONG]},
        {
            "chosen": [*EARLIER, ASK, ANSWER],
            "rejected": [*EARLIER, ASK, WRONG],
            "prompt": "Hi",
            "messages": [*EARLIER, ASK, ANSWER],
        },
        {"prompt": [*EARLIER, ASK], "chosen": [ANSWER], "rejected": [WRONG]},
        {"messages": [*EARLIER, ASK], "chosen": GOOD, "rejected": BAD},
        {"conversations": SHARED, "chosen": share_gpt("gpt", GOOD)[0], "rejected": share_gpt("gpt", BAD)[0]},
        {"chosen": f"{TRANSCRIPT} {GOOD}", "rejected": f"{TRANSCRIPT} {BAD}"},
        {"prompt": TRANSCRIPT, "chosen": f" {GOOD}", "rejected": f" {BAD}"},
    ],
    "short pair": [
        {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD},
        {"chosen": f"{QUESTION} {GOOD}", "rejected": f"{QUESTION} {BAD}"},
    ],
}


def write_csv(path, rows, spell):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        cells = ([each if isinstance(each, str) else spell(each) for each in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])


def as_lines(rows):
    return "".join(json.dumps(row) + "\r\n" for row in rows)


WRITERS = {
    "lines.jsonl": lambda path, rows: path.write_text(as_lines(rows), "utf-8-sig"),
    "lines.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows).encode())),
    "array.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-16"),
    "pandas.json": lambda path, rows: path.write_text(
        json.dumps({key: {n: row[key] for n, row in enumerate(rows)} for key in rows[0]})
    ),
    "a.parquet": lambda path, rows: pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path),
    "a.arrow": lambda path, rows: pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path),
    "json.csv": lambda path, rows: write_csv(path, rows, json.dumps),
    "python.csv": lambda path, rows: write_csv(path, rows, repr),
}
NO_HOLDOUT = {"data.holdout.fraction": 1e-9}


@pytest.mark.parametrize("name", SAME)
def test_a_chat_gives_the_same_ids_and_mask_in_every_format_and_file(prepare, smollm, tmp_path, name):
    for number, row in enumerate(SAME[name]):
        for file, write in WRITERS.items():
            write(tmp_path / f"{number}-{file}", [row, row])
    examples = prepare(tmp_path, NO_HOLDOUT, smollm).examples("train")
    first = prepare(SAME[name][:1], NO_HOLDOUT, smollm).examples("train")
    assert examples == first * (2 * len(SAME[name]) * len(WRITERS))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", [["Hello", GOOD]]),
        ("marked turn", [[GOOD]]),
        ("tools", [['<tool_call>\n{"name": "sky", "arguments": {"days": 2}}\n</tool_call>', GOOD]]),
        ("pair", [[GOOD], [BAD]]),
    ],
)
def test_what_is_learned(prepare, smollm, name, expected):
    prepared = prepare(SAME[name][:1], NO_HOLDOUT, smollm)
    said = [learned(prepared.encoder, *example) for example in prepared.examples("train")]
    assert said == [[f"{answer}<|im_end|>" for answer in answers] for answers in expected]


def desirable(prepared, split_name="train"):
    tokens = open_tokens(prepared.tokens, split_name)
    return tokens.desirable.tolist()


def test_a_label_is_about_the_last_answer_unless_all_are_true(prepare, smollm):
    rows = [chat("a", "b", "c", "d") | {"label": False}, chat("e", "f", "g", "h") | {"label": True}]
    marked = prepare(rows, NO_HOLDOUT, smollm)
    assert (marked.tokens.feedback, desirable(marked)) == ("marks", [False, True])
    assert [learned(marked.encoder, *each) for each in marked.examples("train")] == [["d<|im_end|>"], ["h<|im_end|>"]]
    assert next(read_documents(marked.documents))["label"].to_pylist() == [False, True]
    assert "Of the chats, 1 are labelled false" in marked.report()
    all_true, plain = (prepare([row], NO_HOLDOUT, smollm).tokens for row in (rows[1], chat("e", "f", "g", "h")))
    assert (all_true.feedback, all_true.checksum) == ("none", plain.checksum)


@pytest.mark.parametrize("dedup", ["exact", "near"])
@pytest.mark.parametrize("kind", ["pairs", "marks"])
def test_rows_with_one_prompt_stay_together_and_are_no_duplicates(prepare, smollm, sentences, kind, dedup):
    verdicts = [{"chosen": "Yes", "rejected": each} for each in ("No", "Never", "No")]
    verdicts = verdicts if kind == "pairs" else [{"completion": "Yes", "label": each} for each in (True, False, True)]
    rows = [{"prompt": prompt} | verdict for prompt in sentences(30, words=80) for verdict in verdicts]
    prepared = prepare(rows, {"data.dedup": dedup, "data.holdout.fraction": 0.5}, smollm)
    assert prepared.dropped() == {f"{dedup} duplicate": 30}
    sides = [side for batch in read_documents(prepared.documents) for side in batch["holdout"].to_pylist()]
    assert sides[::2] == sides[1::2]
    for split_name in ("train", "holdout"):
        flags = desirable(prepared, split_name)
        assert flags == [True, False] * (len(flags) // 2) != []


def test_no_filter_parts_a_pair(prepare, smollm):
    answers = [("one two three", ""), ("same", "same"), ("a a", "a a a"), ("four five six", "no"), ("x " * 99, "y")]
    rows = [{"prompt": "Count.", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    prepared = prepare(rows, NO_HOLDOUT | {"data.min_unique_tokens": 3, "data.max_chars": 99}, smollm)
    said = [learned(prepared.encoder, *example) for example in prepared.examples("train")]
    assert said == [["four five six<|im_end|>"], ["no<|im_end|>"]]
    assert [view["desirable"] for view in prepared.views()] == [True, False]


@pytest.mark.parametrize(
    ("other", "cause"),
    [(SAME["pair"][0], "mixes pairs and single chats"), (chat("c", "d") | {"label": False}, "without a label")],
)
def test_a_corpus_of_several_kinds_is_refused(prepare, smollm, other, cause):
    with pytest.raises(KilnError, match=cause):
        prepare([chat("a", "b")], tokenizer=smollm, holdout=[other]).texts()
    with pytest.raises(KilnError, match=r"line 601: .*no pairs|line 1: .*neither|without a label|601: .*missing"):
        prepare([*[chat("a", "b")] * 600, other], tokenizer=smollm).texts()


@pytest.mark.parametrize("pad_to", [None, 60])
def test_an_exported_data_set_leaves_out_rejected_answers(prepare, smollm, tmp_path, pad_to):
    from datasets import load_from_disk

    prepared = prepare(SAME["short pair"][:1] * 2, NO_HOLDOUT, smollm)
    assert export_dataset(prepared.kept, smollm, tmp_path / "out", pad_to)["undesirable"] == 2
    labels = [[token for token in row["labels"] if token >= 0] for row in load_from_disk(tmp_path / "out")["train"]]
    assert list(map(prepared.encoder.decode, labels)) == [f"{GOOD}<|im_end|>"] * 2


MAP = """
def row(row):
    if int(row["votes"]) < 0:
        return None
    return {"prompt": row["ticket"]["title"] if "ticket" in row else row["title"], "completion": row["reply"]}
"""


@pytest.mark.parametrize("file", WRITERS)
def test_data_map_sees_whole_rows_of_any_file(prepare, smollm, tmp_path, file):
    (tmp_path / "convert.py").write_text(MAP)
    title = {"ticket": {"title": QUESTION}} if file.endswith(("jsonl", "parquet")) else {"title": QUESTION}
    WRITERS[file](tmp_path / file, [title | {"reply": BAD, "votes": -1}, title | {"reply": GOOD, "votes": 2}])
    prepared = prepare(tmp_path / file, NO_HOLDOUT | {"data.map": f"{tmp_path}/convert.py:row"}, smollm)
    assert prepared.examples("train") == prepare(SAME["one turn"][:1], NO_HOLDOUT, smollm).examples("train")
    assert f"data.map gave None: 1 ({file}, " in prepared.report()


def test_data_map_is_in_the_key_and_fails_with_the_place(prepare, tmp_path):
    (data := tmp_path / "a.jsonl").write_text(as_lines([{"said": "One.", "n": 1}, {"said": "Two.", "n": 0}]))

    def texts(body):
        (tmp_path / "convert.py").write_text(f"def row(row):\n    return {body}")
        return prepare(data, NO_HOLDOUT | {"data.map": f"{tmp_path}/convert.py:row"}).texts()

    assert texts("{'text': row['said']}") == ["One.", "Two."]
    assert texts("{'text': row['said'] * (row['n'] + 1)}") == ["One.One.", "Two."]
    with pytest.raises(KilnError, match=r"a.jsonl, line 2: your data.map failed. ZeroDivision.*convert.py, line 2"):
        texts("{'text': 1 / row['n']}")
    with pytest.raises(KilnError, match=r"a.jsonl, line 1: your data.map gave 'One.'"):
        texts("row['said']")
    with pytest.raises(KilnError, match=r"a.jsonl, line 1: .*no assistant's turn"):
        texts("{'messages': [{'role': 'user', 'content': row['said']}]}")


@pytest.mark.parametrize(
    ("name", "feedback", "rows", "dropped"),
    [
        ("glaive_toolcall_en_demo.json", "none", 300, {}),
        ("dpo_en_demo.json", "pairs", 300, {}),
        ("kto_en_demo.json", "marks", 300, {}),
        ("harmless-base-test.jsonl.gz", "pairs", 2308, {"an empty answer": 4}),
    ],
)
def test_real_exports_are_prepared_as_they_are(prepare, smollm, shared_data, name, feedback, rows, dropped):
    prepared = prepare(path := shared_data / "chats" / name, NO_HOLDOUT, smollm)
    assert (prepared.tokens.feedback, prepared.tokens.documents, prepared.dropped()) == (feedback, rows, dropped)
    said = [learned(prepared.encoder, *example) for example in prepared.examples("train")]
    said = [[answer.removesuffix("<|im_end|>").strip() for answer in answers] for answers in said]
    if name.endswith(".gz"):
        given = list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
        given = [row[side].strip() for row in given if not row["chosen"].strip().endswith("Assistant:") for side in row]
        assert all(text.endswith(answer) for text, [answer] in zip(given, said, strict=True))
        return
    given = json.loads(path.read_bytes())
    if feedback == "pairs":
        assert said == [[row[side]["value"].strip()] for row in given for side in ("chosen", "rejected")]
    elif feedback == "marks":
        assert said == [[row["messages"][-1]["content"].strip()] for row in given]
        assert desirable(prepared) == [row["label"] for row in given]
    else:
        calls = [turn["value"] for row in given for turn in row["conversations"] if turn["from"] == "function_call"]
        written = [answer.split("\n")[1] for answers in said for answer in answers if answer.startswith("<tool_call>")]
        assert list(map(json.loads, written)) == list(map(json.loads, calls))


def damaged(value, draw):
    """With one part replaced by something of another type, or left out."""
    if isinstance(value, dict | list) and value and draw.random() < 0.8:
        value = value.copy()
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = damaged(value[key], draw)
        if draw.random() < 0.2:
            del value[key]
        return value
    return draw.choice(
        [
            None,
            "",
            " ",
            "[]",
            "{",
            "[{}]",
            '{"role": "user"}',
            "\ud83d",
            0,
            1.5,
            True,
            [],
            {},
            [[]],
            [None],
            {"a": 1},
            [ASK],
            ANSWER,
        ]
    )


def test_a_damaged_row_is_read_or_is_a_fault_and_never_a_crash():
    draw, outcomes = random.Random(0), set()
    for row in [row for rows in SAME.values() for row in rows]:
        format = matching_formats(list(row))[0].format
        rows = [each for each in (damaged(row, draw) for _ in range(300)) if isinstance(each, dict)]
        faults = {}
        found = read_chats(format, {key: [each.get(key) for each in rows] for key in row}, True, faults, {})
        for index, (messages, _) in enumerate(chats_of(found.chats)):
            outcomes.add(index in faults)
            assert index in faults or any(each["role"] == "assistant" for each in messages)
            assert all(type(each["content"]) is str for each in messages)
        assert not [fault for fault in faults.values() if "JSON cannot" in fault.cause]
    assert outcomes == {True, False}
