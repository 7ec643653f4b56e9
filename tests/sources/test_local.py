import os
import shutil

import pytest

from lmkiln.onboarding.project import make_project
from lmkiln.runtime.errors import KilnError
from lmkiln.store import checksums
from lmkiln.store.stage import WouldBuild, dry_running


@pytest.fixture
def corpus(tmp_path):
    names = [
        "b.txt",
        "a/z.md",
        "a/deep/c.jsonl.gz",
        "photo.png",
        "README",
        ".hidden.txt",
        ".git/x.txt",
        "__MACOSX/b.txt",
    ]
    for name in names:
        (path := tmp_path / "corpus [old]" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "corpus [old]"


def names(source):
    return [file.name for file in source.files]


def test_a_folder_gives_its_readable_files_in_order_and_names_the_others(resolve, corpus):
    source = resolve(corpus)
    assert names(source) == ["a/deep/c.jsonl.gz", "a/z.md", "b.txt"]
    assert source.notes == ["Passed over 2 of unknown kinds: README, photo.png."]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.txt", ["b.txt"]),
        ("**/*.md", ["a/z.md"]),
        ("a/**", ["deep/c.jsonl.gz", "z.md"]),
        ("a/d*", ["deep/c.jsonl.gz"]),
    ],
)
def test_globs(resolve, corpus, pattern, expected):
    assert names(resolve(corpus / pattern)) == expected


def test_a_list_keeps_its_order_and_reads_a_file_once(resolve, corpus):
    source = resolve([corpus / "b.txt", corpus])
    assert [file.path.name for file in source.files] == ["b.txt", "c.jsonl.gz", "z.md"]


def test_links_are_followed_but_not_in_circles(resolve, corpus, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "e.txt").write_text("e")
    (corpus / "a" / "linked").symlink_to(tmp_path / "elsewhere")
    (corpus / "a" / "loop").symlink_to(corpus / "a")
    assert names(resolve(corpus / "a")) == ["deep/c.jsonl.gz", "linked/e.txt", "z.md"]


@pytest.mark.parametrize("pattern", ["", "**", "**/*", "**/*.txt", "**/**/*.txt", "*"])
def test_each_file_is_read_once_whatever_links_lead_to_it(resolve, tmp_path, pattern):
    for name in ("corpus/real/a.txt", "corpus/b.txt", "elsewhere/c.txt", "outside.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {"alias": "real", "real/loop": ".", "real/back": "..", "up": "..", "a.txt": "b.txt", "x": "y", "y": "x"}
    for name, target in (links | {"far": "../elsewhere", "far2": "../elsewhere", "far/home": "../corpus"}).items():
        (tmp_path / "corpus" / name).symlink_to(target)
    assert names(resolve(tmp_path / "corpus" / pattern)) == ["b.txt", "far/c.txt", "real/a.txt"]


def test_a_list_reads_a_linked_folder_once(resolve, corpus, tmp_path):
    (tmp_path / "alias").symlink_to(corpus)
    assert len(resolve([corpus, tmp_path / "alias"]).files) == 3


@pytest.mark.parametrize("format", [None, "text"])
def test_a_projects_own_files_are_not_data(resolve, tmp_path, format):
    make_project(project := tmp_path / "project")
    (project / "data" / "a.txt").write_text("a")
    assert names(resolve(project, format=format)) == ["data/a.txt"]


def test_a_dangling_link_is_reported(resolve, corpus):
    (corpus / "gone.txt").symlink_to(corpus / "nowhere")
    with pytest.raises(KilnError, match=r"Cannot read .*gone.txt"):
        resolve(corpus)


@pytest.mark.parametrize(
    ("name", "message"),
    [("b.text", "Did you mean b.txt"), ("*.csv", "No file matches"), ("README", "data.format"), ("*.png", "photo.png")],
)
def test_what_cannot_be_read_is_explained(resolve, corpus, name, message):
    with pytest.raises(KilnError, match=message):
        resolve(corpus / name)


@pytest.mark.parametrize("setting", ["split", "config", "revision"])
def test_a_setting_that_would_change_nothing_is_refused(resolve, corpus, setting):
    with pytest.raises(KilnError, match=f"no {setting} test"):
        resolve(corpus, **{setting: "test"})


def test_data_format_reads_any_name(resolve, corpus):
    assert resolve(corpus / "README", format="text").files[0].kind.format == "text"


def test_the_same_bytes_at_another_path_are_the_same_source(resolve, corpus, tmp_path):
    first = resolve(corpus)
    shutil.copytree(corpus, tmp_path / "copy")
    (tmp_path / "copy" / "b.txt").rename(tmp_path / "copy" / "c.txt")
    second = resolve(tmp_path / "copy")
    assert (first.cached, second.cached, second.checksum) == (False, True, first.checksum)


def test_the_same_bytes_of_another_kind_are_another_source(resolve, corpus):
    assert resolve(corpus / "b.txt").checksum != resolve(corpus / "b.txt", format="csv").checksum


def test_a_changed_byte_is_noticed_whatever_size_and_times_say(resolve, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "SETTLED_AFTER_SECONDS", -1)
    (path := tmp_path / "big.txt").write_bytes(b"a" * 500_000)
    before, stat = resolve(path), path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        with path.open("r+b") as file:
            file.write(b"b")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with dry_running(), pytest.raises(WouldBuild, match="changed: data"):
        resolve(path)
    after = resolve(path)
    assert after.checksum != before.checksum
    assert not after.cached


def test_sha256_is_checked_for_a_local_file_too(resolve, corpus):
    with pytest.raises(KilnError, match=r"data\.sha256 is 000"):
        resolve(corpus / "b.txt", sha256="0" * 64)


def test_builtin_captions_are_labelled_and_cached(resolve):
    first, second = resolve("builtin://captions"), resolve("builtin://captions")
    assert "synthetic" in first.notes[0]
    assert (first.cached, second.cached) == (False, True)
    with pytest.raises(KilnError, match="builtin://captions"):
        resolve("builtin://other")
