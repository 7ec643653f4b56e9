import os

import pytest

from lmkiln.runtime.errors import KilnError

ROWS = ["one cat", "an advert", "two dogs"]


@pytest.fixture
def with_module(prepare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, rows=ROWS, name="mine:fix"):
        (tmp_path / "mine.py").write_text(source)
        return prepare(rows, {"data.clean": [name]})

    return run


def test_a_function_changes_and_drops_documents(with_module):
    prepared = with_module("def fix(text): return None if 'advert' in text else text.upper()")
    assert prepared.texts() == ["ONE CAT", "TWO DOGS"]
    assert prepared.dropped() == {"refused by fix": 1}


def test_its_source_is_in_the_key(with_module):
    assert with_module("def fix(text): return text.upper()").texts()[0] == "ONE CAT"
    assert with_module("def fix(text): return text.title()").texts()[0] == "One Cat"
    assert with_module("def fix(text): return text.upper()").documents.cached


def test_so_is_the_source_of_what_it_imports_from_beside_it(with_module, tmp_path):
    for mark in ("!", "??"):
        (tmp_path / "marks.py").write_text(f"MARK = {mark!r}")
        assert with_module("from marks import MARK\ndef fix(text): return text + MARK").texts()[0] == "one cat" + mark


def test_an_installed_function_is_found_by_its_import_path(prepare):
    assert prepare(["a &amp; b"], {"data.clean": "html:unescape"}).texts() == ["a & b"]


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("def fix(text): return 1 // (text != 'an advert') * text", "mine:fix", r"line 2: .*Zero.*mine\.py, line 1"),
        ("def fix(text): return True", "mine:fix", "returned a bool"),
        ("def fix(text): return text", "mine:fixx", "Did you mean fix"),
        ("def fix(text)", "mine:fix", "cannot be imported. SyntaxError"),
        ("", "not.there:fix", "there is no not.there"),
    ],
)
def test_mistakes_are_named(with_module, source, name, message):
    with pytest.raises(KilnError, match=message):
        with_module(source, name=name).views()


def test_shards_are_cleaned_in_other_processes(with_module, tmp_path, small_reads, monkeypatch):
    monkeypatch.setattr("lmkiln.data.executor.BYTES_WORTH_PROCESSES", 0)
    small_reads(20_000)
    (tmp_path / "texts").mkdir()
    for name in "abc":
        (tmp_path / "texts" / f"{name}.txt").write_text(name)
    source = "import os\ndef fix(text): return f'{text} {os.getpid()}'"
    names, processes = zip(*map(str.split, with_module(source, tmp_path / "texts").texts()), strict=True)
    assert names == ("a", "b", "c")
    assert str(os.getpid()) not in processes
    with pytest.raises(KilnError, match=r"a\.txt.*returned a bytes"):
        with_module("def fix(text): return b''", tmp_path / "texts").views()
