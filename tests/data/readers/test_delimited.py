import csv
import io
import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.data.readers.delimited_layout import is_well_quoted
from lmkiln.runtime.errors import KilnError

TEXTS = ["A cat, asleep.", 'A sign: "Grüße"; 5 | 6', "NA", "null", "007", "Two\nlines here", "A dog runs."]
ROWS = [[number, text, f"0.{number}5"] for number, text in enumerate(TEXTS, 1)]
HEADER = ["id", "caption", "score"]


def table(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


CLEAN = table([HEADER, *ROWS])
AS_PEOPLE_SAVE = {
    "clean": CLEAN,
    "semicolons": table([HEADER, *([i, text, score.replace(".", ",")] for i, text, score in ROWS)], delimiter=";"),
    "tabs": table([HEADER, *ROWS], delimiter="\t"),
    "bars": table([HEADER, *ROWS], delimiter="|"),
    "all quoted": table([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "excel": "\ufeffsep=;\r\n" + table([HEADER, *ROWS], delimiter=";").replace("\n", "\r\n"),
    "title": "Captions, 2024\n\n" + CLEAN,
    "padded title": "Captions,,\nexported,today,\n,,\n" + CLEAN,
    "empty rows": table([[], HEADER, ROWS[0], [], ["", "", ""], *ROWS[1:], [" "]]),
    "trailing delimiter": table([[*row, ""] for row in (HEADER, *ROWS)]),
    "pandas index": table([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "joined files": table([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "total": CLEAN + "Total,,3.15\n",
    "header in capitals": table([["ID", " Caption ", "SCORE"], *ROWS]),
    "no final line end": CLEAN.rstrip(),
}


@pytest.mark.parametrize("text", [None, "caption"])
@pytest.mark.parametrize("content", AS_PEOPLE_SAVE.values(), ids=AS_PEOPLE_SAVE)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, content, text):
    result = read("a.csv", content, numeric=["score"], text=text)
    assert result.texts == TEXTS
    assert result.columns["score"] == [float(score) for *_, score in ROWS]


def test_the_report_says_what_was_chosen_and_accounts_for_every_line(read):
    result = read("a.csv", "Title\n\nid;text\n1;a b\n\n2;c;d\n3;e f\n4;g h\n", on_error="skip")
    assert result.report.splitlines() == [
        'Read a.csv as a table (semicolons, the header on line 3), with the text in the column "text".',
        "Columns and keys that were not used: id.",
        "Passed over lines above a table: 2 (a.csv: 'Title').",
        "Passed over empty rows: 1 (a.csv, line 5).",
        "Skipped lines that do not fit the table: 1 (a.csv, line 6).",
    ]
    assert result.places == ["a.csv, line 4", "a.csv, line 7", "a.csv, line 8"]


cells = st.lists(st.sampled_from(["word", " ", ",", ";", '"', "\n", "é", "NA", "\\"]), max_size=6).map("".join)


@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=40),
    st.sampled_from(",;\t"),
    st.integers(40, 400),
    st.booleans(),
)
def test_whatever_pythons_writer_wrote_comes_back_with_its_line(read, shrink, pairs, delimiter, batch, use_arrow):
    shrink(BATCH_BYTES=batch, LEAST_BYTES_FOR_ARROW=1 if use_arrow else 10**9)
    rows = [["id", "text", "group"], *([number, *pair] for number, pair in enumerate(pairs))]
    result = read("a.csv", table(rows, delimiter=delimiter), columns=["group"])
    assert list(zip(result.texts, result.columns["group"], strict=True)) == pairs
    starts = [table(rows[:index]).count("\n") + 1 for index in range(1, len(rows))]
    assert result.places == [f"a.csv, line {line}" for line in starts]


@given(
    st.lists(st.sampled_from(["a b", ",", ",", '"', "\n", "\n", " ", "1,x y\n", "id,text\n"]), max_size=30).map("".join)
)
def test_arrow_and_the_strict_parser_agree_on_any_input(read, shrink, body):
    results = []
    for least in (1, 10**9):
        shrink(LEAST_BYTES_FOR_ARROW=least)
        results.append(read("a.csv", f"id,text\n{body}", delimiter=",", skip_rows=0, header=True, on_error="skip"))
    assert results[0] == results[1]


@pytest.mark.parametrize("header", ["text\n", "Export\n\ntext\n"])
def test_one_column_of_sentences_is_not_cut_at_its_commas(read, header):
    sentences = ["Well, hello there", "Yes, it is", "No, thanks", '"Hello," he said']
    assert read("a.csv", header + "\n".join(sentences)).texts == sentences


def test_stray_quotes_in_a_tsv_merge_no_rows(read):
    texts = ['"An open quote', "plain words", 'five feet 6"']
    result = read("a.tsv", "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts)))
    assert result.texts == texts
    assert "quotes as text" in result.report


def test_stray_quotes_past_the_sample_stop_the_run(read):
    content = "id\ttext\n" + "1\tplain words\n" * 3000 + '2\t"open\n3\tclose"\n'
    with pytest.raises(KilnError, match=r"(?s)line 3,002: .*data\.quoting=false"):
        read("a.tsv", content)
    assert read("a.tsv", content, quoting=False).texts[-2:] == ['"open', 'close"']


@pytest.mark.parametrize("line", ["9,one, too many,1", "9", '9,"never closed,1', '9,"closed" early,1', "9,b\udcffd,1"])
@pytest.mark.parametrize("rows_before", [3, 3000])
def test_a_broken_line_stops_the_run_or_is_the_only_one_skipped(read, line, rows_before):
    content = "id,text,n\n" + "1,good row,2\n" * rows_before + f"{line}\n" + "1,good row,2\n" * 3
    data = content.encode(errors="surrogateescape")
    with pytest.raises(KilnError, match=rf"(?s)a\.csv, line {rows_before + 2:,}: .*data\.on_error=skip"):
        read("a.csv", data)
    result = read("a.csv", data, on_error="skip")
    assert (result.texts, result.count("skipped")) == (["good row"] * (rows_before + 3), 1)


def test_a_first_row_of_data_is_kept(read):
    assert read("a.csv", table(ROWS)).texts == TEXTS
    labelled = [["How do I do it?", "question"], ["Nice work there", "comment"], ["Why is that so?", "question"]]
    assert read("a.csv", table(labelled), header=False, text="column1").texts == [text for text, _ in labelled]


@pytest.mark.parametrize("first", ["Great product,positive", "satz,etikett", "Good one,comment"])
def test_a_header_in_doubt_stops_and_names_the_option(read, first):
    content = f"{first}\nIt broke at once,negative\nWorks for me,comment\n"
    with pytest.raises(KilnError, match=r"data\.header=true .* data\.header=false"):
        read("a.csv", content)
    assert len(read("a.csv", content, header=False, text="column1").texts) == 3
    assert len(read("a.csv", content, header=True, text=first.partition(",")[0]).texts) == 2


def test_settings_override_the_proposal(read):
    content = "id,text\nnotes\nx:y\n1:a, b\n"
    assert read("a.csv", content, delimiter=":", skip_rows=2, header=True).texts == ["a, b"]
    assert read("a.csv", content, delimiter="none", header=False).texts == content.splitlines()


def test_a_word_list_may_end_with_the_word_total(read):
    assert read("a.csv", "text,count\nApple,1\nPear,2\nTotal,3\n").texts == ["Apple", "Pear", "Total"]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("id,title,body\n1,A cat,It sat\n", {}, "several columns of text.*Its columns are id, title, body"),
        (
            "id,caption\n1,A cat\n",
            {"text": "txt"},
            'no column "txt". Its columns are id, caption.\n.*data.text=caption',
        ),
        ("id,score\n1,2\n", {}, "no column of text"),
        ("id,caption\nab1,\nab2,\n", {}, "no column of text"),
        ("text,text\na b,c d\n", {}, '2 columns named "text"'),
        ("id,text\n1,a b\n", {"columns": ["image"]}, 'no column "image"'),
    ],
)
def test_a_column_that_is_unclear_lists_them_all(read, content, settings, message):
    with pytest.raises(KilnError, match=message):
        read("a.csv", content, **settings)


@pytest.mark.parametrize("content", ["", "\n\n", "id,caption\n"])
def test_a_table_without_rows_is_reported(read, content):
    assert "files without records" in read("a.csv", content).report


def test_real_tables(read, shared_data):
    for name, delimiter, column, start in (
        ("multilingual/goemotions/train.tsv", "\t", 0, 0),
        ("coco/coco_30k.csv", ",", 2, 1),
    ):
        with (shared_data / name).open(encoding="utf-8") as file:
            expected = [row[column] for row in csv.reader(file, delimiter=delimiter)][start:]
        assert len(expected) in (43_410, 30_000)
        assert read(shared_data / name).texts == expected


def test_the_quick_proof_of_quoting_agrees_with_the_grammar_on_every_short_text():
    cell = r'(?:(?:"[^"]*")+|[^"\n;]*)'
    for text in ("".join(letters) for length in range(7) for letters in itertools.product('a";\n', repeat=length)):
        assert is_well_quoted(text.encode(), ";") == bool(re.fullmatch(rf"(?:{cell}[\n;])*{cell}", text)), text
