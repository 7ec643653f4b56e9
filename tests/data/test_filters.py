import json
import random
import re
from collections import Counter

import pyarrow as pa
import pytest

from lmkiln.data.cleaning import resolve_cleaning
from lmkiln.data.documents import read_documents
from lmkiln.data.filter_pii import mask_json, mask_texts
from lmkiln.data.filter_rules import c4, gopher
from lmkiln.data.filter_words import words_of
from lmkiln.recipe.data import Preparation
from lmkiln.runtime.errors import KilnError
from lmkiln.store.stage import fingerprint

WORDS = """morning river people walked through village market bought bread because winter coming children played near
old bridge while their parents talked about weather harvest friends visited house every evening told stories long
journeys across mountains the and with that of to was they had""".split()  # noqa: SIM905
GERMAN = (
    "Am frühen Morgen gingen die Leute durch das Dorf zum Markt und kauften Brot, weil der Winter vor der Tür stand. "
    "Die Kinder spielten an der alten Brücke, während ihre Eltern über das Wetter und die Ernte sprachen. Jeden Abend "
    "kamen Freunde ins Haus und erzählten von langen Reisen über die Berge, bis das Feuer im Ofen erloschen war."
)
EMAIL, PHONE = "ann.lee@mail.example", "+44 20 7946 0958"


def prose(lines=6, seed=0):
    draw = random.Random(seed)
    return "\n".join(
        f"They {' in '.join(' '.join(draw.choices(WORDS, k=7)) for _ in range(2))} the end." for _ in range(lines)
    )


def column(*texts):
    return pa.array(texts, pa.large_string())


def reasons(verdict):
    rows = zip(*verdict.faults.values(), strict=True)
    return [
        next((reason for reason, applies in zip(verdict.faults, row, strict=True) if applies), None) for row in rows
    ]


def masked(text):
    return mask_texts(column(text), lambda *_: None)[0].as_py()


def chat(*contents, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def test_words_are_cut_as_spacy_cuts_them():
    words = words_of(column("", "“Mr. Lee can't—won't—go (to the U.S.), e-mail http://a.example/b-c...”", " 3.5%\n"))
    assert words.vocabulary.take(words.ids).to_pylist()[:4] == ["“", "Mr.", "Lee", "can't"]
    assert " ".join(words.vocabulary.take(words.ids[4:]).to_pylist()) == (
        "— won't — go ( to the U.S. ) , e - mail http://a.example/b-c ... ” 3.5 %"
    )
    assert words.borders.tolist() == [0, 0, 20, 22]


def test_each_of_gophers_rules():
    lines = prose(10).split("\n")
    cases = {
        prose(): None,
        prose().replace("\n", "\r\n\r\n"): None,
        GERMAN: None,
        prose(2): "under 50 words",
        prose() + " a" * 200: "words too short or too long",
        prose() + " #tag" * 20: "too many hash signs",
        prose().replace(" the ", "... the ") + " so..." * 10: "too many ellipses",
        "\n".join(f"- {line}" for line in lines): "too many bullet points",
        prose().replace(".\n", "…\n"): "too many lines end in an ellipsis",
        prose() + " 1234" * 30: "too few words with letters",
        re.sub(r"\b(the|and|with|that|of|to) ", "", prose()): "too few common words",
        "\n\n".join(lines[:5] + lines[:3]): "repeated paragraphs",
        "\n".join(lines[:5] + lines[:3]): "repeated lines",
        prose().replace(" in ", " wonderful wonderland in wonderful wonderland "): "one phrase too common",
        " ".join(lines + lines[:2]): "repeated phrases",
    }
    assert reasons(gopher(column(*cases))) == list(cases.values())


def test_repetition_is_that_of_a_plain_count():
    def fault(words):
        size = len(" ".join(words))
        for n, share in ((2, 0.2), (3, 0.18), (4, 0.16)):
            phrase, count = Counter(" ".join(words[i : i + n]) for i in range(len(words) - n + 1)).most_common(1)[0]
            if len(phrase) * count > share * size:
                return True
        for n in range(5, 11):
            seen, at, total = set(), 0, 0
            while at + n <= len(words):
                is_repeat = (phrase := tuple(words[at : at + n])) in seen
                seen.add(phrase)
                at, total = (at + n, total + len("".join(phrase))) if is_repeat else (at + 1, total)
            if total > (20 - n) / 100 * size:
                return True
        return False

    draw, texts = random.Random(0), []
    for _ in range(300):
        words = ["the", "and", *draw.choices(WORDS, k=draw.randint(60, 200))]
        for _ in range(draw.randint(0, 4)):
            start, at = draw.randrange(len(words)), draw.randrange(len(words))
            words[at:at] = words[start : start + draw.randint(1, 14)] * draw.randint(1, 3)
        texts.append(words)
    expected = list(map(fault, texts))
    assert [bool(reason) for reason in reasons(gopher(column(*map(" ".join, texts))))] == expected
    assert 50 < sum(expected) < 250


def test_c4_keeps_sentences_and_drops_pages():
    junk = (
        "Home | About\nToo short.\nPlease enable JavaScript now.\nThis site uses cookies today.\nAnd so it goes on...\n"
    )
    one_line = "It rained all day. Mr. Lee stayed in. Did he read? He did! Then he slept."
    pages = [junk + prose().replace(".", ".[12]") + f"\n{'x' * 1001} is long.", one_line, one_line[19:]]
    verdict = c4(column(*pages, prose() + "\nLorem Ipsum dolor sit.", prose() + "\nSet it to {x} now."))
    assert verdict.texts.to_pylist()[:2] == [prose(), one_line]
    assert reasons(verdict) == [None, None, "under 5 sentences", "lorem ipsum", "a curly bracket"]


@pytest.mark.parametrize("name", ["zho-CN", "jpn", "tha", "kor", "hin", "arb", "rus"])
def test_news_in_any_script_passes_and_its_repetition_does_not(shared_data, name):
    lines = (shared_data / f"multilingual/ntrex/newstest2019-ref.{name}.txt").read_text("utf-8").splitlines()
    pages = column(*("\n".join(lines[start : start + 15]) for start in range(0, 300, 15)))
    assert reasons(gopher(pages)) == reasons(verdict := c4(pages)) == [None] * 20
    assert verdict.texts.nbytes > 0.7 * pages.nbytes
    assert reasons(gopher(column("".join(lines[:5] + lines[2:4] * 3)))) == ["repeated phrases"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Write to <{EMAIL}>, or to josé.o'neil+x@a-b.co.uk.", "Write to <[EMAIL]>, or to [EMAIL]."),
        (f"请联系{EMAIL}或电话：13812345678。", "请联系[EMAIL]或电话：[PHONE]。"),
        (f"{PHONE}, (202) 555-0143, 202.555.0143, +1 (202) 555-0143, +4930901820", ", ".join(["[PHONE]"] * 5)),
        (
            "020 7946 0958 or 01 23 45 67 89 or 030/1234567. Tel. 555-0143",
            "[PHONE] or [PHONE] or [PHONE]. Tel. [PHONE]",
        ),
        ("From 8.8.4.4:53 and 2a00:1450:4001::200e.", "From [IP]:53 and [IP]."),
        ("4111 1111 1111 1111, DE89 3704 0044 0532 0130 00 and 078-05-1120", "[CARD], [IBAN] and [SSN]"),
        (json.dumps(f"Mail:\n{EMAIL}\n{PHONE}"), json.dumps("Mail:\n[EMAIL]\n[PHONE]")),
    ],
)
def test_personal_details_are_masked(text, expected):
    assert masked(f"First line.\n{text}\n") == f"First line.\n{expected}\n"


def test_other_numbers_stay():
    text = """On 01.02.2020 10:30 and 2020-01-02, call 1990-1995 a loss of 1,234,567.89 or 100 200 3000 or +12345678.25.
    ISBN 978-0-306-40615-7, 0-306-40615-2; 127.0.0.1, 192.168.0.1, version 1.2.3.4, 1.2.3.4.5, a[2000::2], icon@2x.png,
    @user, 3+123456789 = 123456792, 0.0123456789, 4111 1111 1111 1112, 1700000000, 2021:12:30"""
    assert masked(text) == text


def test_a_call_stays_json():
    call = [{"name": "send", "arguments": {"to": [EMAIL], "phone_number": 2025550143, "amount": 12345678}}]
    (result,) = mask_json(column(json.dumps(call)), lambda *_: None).to_pylist()
    assert json.loads(result)[0]["arguments"] == {"to": ["[EMAIL]"], "phone_number": "[PHONE]", "amount": 12345678}


def test_the_report_shows_what_went_and_no_personal_detail(prepare):
    rows = [f"Menu {EMAIL}\n{prose(seed=seed)}\nWrite to {EMAIL} about that." for seed in range(5)]
    rows += [f"{'We say so. ' * 5}{EMAIL} is the address", f"{PHONE} {GERMAN}", rows[0], "ann.lee&#64;mail.example"]
    settings = {"data.filters": ["pii", "language:en", "gopher", "c4"], "data.dedup": "exact"}
    prepared = prepare(rows, settings)
    assert prepared.texts() == [f"{prose(seed=seed)}\nWrite to [EMAIL] about that." for seed in range(5)]
    assert prepared.dropped()["language: not en"] >= 1 and sum(prepared.dropped().values()) == 4
    assert "pii masked e-mail addresses: 6, such as rows.jsonl, line 1" in prepared.report()
    assert "c4 removed lines (no end of a sentence): 6, such as 'Menu [EMAIL]' in the document at" in prepared.report()
    assert r"'\[PHONE\] Am frühen" in (markdown := prepared.report(markdown=True)) and "c4 removed" in markdown
    assert not re.search("ann|7946", markdown + json.dumps(prepared.documents.counts["dropped"]))


def test_a_title_and_the_columns_of_a_prompt_are_masked_too(prepare, tmp_path):
    rows = "".join(f"Why {n} {EMAIL}?,Because of {n}.,user{n}@mail.example\n" for n in range(40))
    (tmp_path / "a.csv").write_text(f"Export for {EMAIL}\nquestion,text,user\n{rows}")
    settings = {
        "data.filters": "pii",
        "prompt.template": "{question} {text}",
        "data.holdout": {"group_by": "user", "fraction": 0.5},
    }
    prepared = prepare(tmp_path / "a.csv", settings)
    assert prepared.texts()[0].startswith("Why 0 [EMAIL]? Because") and 5 < len(prepared.texts("holdout")) < 35
    assert "Export for [EMAIL]" in prepared.report() and "ann" not in prepared.report()


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_long_book_loses_only_its_bad_passages(prepare, small_reads, in_pieces, monkeypatch):
    monkeypatch.setattr("lmkiln.data.filters.LONGEST_WHOLE_BYTES", 50_000)
    if in_pieces:
        small_reads(40_000, 70_000)
    good = [f"Line {n}: {prose(1, n)}" for n in range(1500)]
    spam = ["Buy the best pills and save with us today."] * 600
    prepared = prepare(
        "\n".join([*good[:700], *spam, *good[700:], f"Write to {EMAIL} now."]),
        {"data.filters": ["gopher", "c4", "pii"]},
    )
    lines = [line.strip() for line in "".join(prepared.texts()).split("\n")]
    assert lines[-1] == "Write to [EMAIL] now." and lines.count(spam[0]) < 60
    assert set(lines[:-1]) <= {*good, spam[0]} and len(set(lines)) > 1200
    assert not prepared.dropped() and "gopher removed passages (repeated lines)" in prepared.report()


def test_chats_are_judged_by_their_answers_and_masked_everywhere(prepare, smollm):
    loop, code = "I am sorry that I cannot help with it. " * 20, "def f():\n    return {}"
    pairs = [
        (chat(f"Is {EMAIL} mine?", "Yes.", system=f"Call {PHONE}."), f"{loop}{EMAIL}"),
        (chat("Write a function.", code), "No."),
        (chat("Can you help?", loop), "No."),
        (chat("Erzähl mir etwas.", GERMAN), "Nein."),
    ]
    rows = [
        {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": chat("", other)[1:]} for messages, other in pairs
    ]
    prepared = prepare(rows, {"data.filters": ["gopher", "c4", "language:en", "pii"]}, smollm)
    assert prepared.dropped() == {"gopher: an answer that repeats itself": 1, "language: not en": 1}
    stored = str([batch.to_pydict() for batch in read_documents(prepared.documents)])
    assert not re.search("lee|7946", stored) and "Call [PHONE]." in stored and f"{loop}[EMAIL]" in stored
    assert repr(code) in stored


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_filter_that_leaves_nothing_is_named(prepare, small_reads, in_pieces):
    if in_pieces:
        small_reads(20_000)
    with pytest.raises(KilnError, match=r"(?s)filter language left nothing of data.source.*not de or fr.*They"):
        prepare(prose(600), {"data.filters": ["c4", "language:de+fr"]}).texts()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gofer", "Did you mean gopher"),
        ("language", "as in language:en"),
        ("language:eng", "code eng"),
        ("c4:en", "c4"),
    ],
)
def test_a_wrong_name_is_explained(prepare, name, message):
    with pytest.raises(KilnError, match=message):
        prepare([prose()], {"data.filters": [name]}).texts()


def test_any_text_is_judged_alike_alone_and_in_a_batch():
    draw = random.Random(0)
    bits = ["\n", "\n\n", " ", "\r\n", ".", "...", "日本", "ไทย", "\0", "'s", "“", "-", "😀", EMAIL, prose(1), prose(4)]
    texts = ["".join(draw.choices(bits, k=draw.randint(0, 12))) for _ in range(60)]
    for rules in (gopher, c4):
        assert reasons(rules(column("", *texts)[1:])) == [reasons(rules(column(text)))[0] for text in texts]


def test_a_recipe_without_filters_keeps_its_key():
    assert fingerprint(resolve_cleaning(Preparation())) == {"cleaners": [], "min_chars": 0, "max_chars": None}
    assert "filters" not in Preparation().model_dump()
    assert fingerprint(resolve_cleaning(Preparation(filters=["pii"])))["filters"] == ["pii"]
