import io
import tarfile
import zipfile

import pytest

from lmkiln.runtime.errors import KilnError
from lmkiln.sources import archives

MEMBERS = {"in/a.txt": b"a", "in/b.txt": b"b", "in/c.png": b"c", "other.txt": b"o"}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_members_by_glob(resolve, contents, tmp_path):
    source = resolve(f"zip://in/*::{write_zip(tmp_path / 'a.zip', MEMBERS)}")
    assert contents(source) == {"in/a.txt": b"a", "in/b.txt": b"b"}
    assert "in/c.png" in source.notes[0]


def test_a_member_of_a_compressed_tar(resolve, contents, tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        for name, data in MEMBERS.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    assert contents(resolve(f"tar://in/b.txt::{tmp_path}/a.tar.gz")) == {"in/b.txt": b"b"}


def test_a_wrong_member_lists_the_right_ones(resolve, tmp_path):
    with pytest.raises(KilnError, match=r"It holds in/a\.txt, in/b\.txt"):
        resolve(f"zip://nope.txt::{write_zip(tmp_path / 'a.zip', MEMBERS)}")


def test_a_members_name_cannot_lead_out_of_the_store(resolve, tmp_path, home):
    source = resolve(f"zip://**::{write_zip(tmp_path / 'a.zip', {'../../../../escaped.txt': b'x', 'a.txt': b'a'})}")
    assert all(file.path.resolve().is_relative_to(home / "store" / "extract") for file in source.files)
    assert not list(home.parent.rglob("escaped.txt"))


def test_expansion_is_limited(resolve, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    chain = f"zip://a.txt::{write_zip(tmp_path / 'a.zip', {'a.txt': b'a' * 1_000_000})}"
    with pytest.raises(KilnError, match=r"data\.max_expansion"):
        resolve(chain)
    assert resolve(chain, max_expansion=2000).size == 1_000_000


def test_what_is_no_archive_is_explained(resolve, tmp_path):
    (tmp_path / "a.zip").write_text("not a zip")
    with pytest.raises(KilnError, match="cannot be read as a zip"):
        resolve(f"zip://a.txt::{tmp_path}/a.zip")


def test_a_damaged_header_does_not_end_a_tar_in_silence_and_a_link_is_named(resolve, contents, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, kind in {"./a.txt": tarfile.REGTYPE, "b.txt": tarfile.REGTYPE, "c.txt": tarfile.SYMTYPE}.items():
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, "nowhere"
            archive.addfile(info)
    source = resolve(f"tar://*::{tmp_path}/a.tar")
    assert list(contents(source)) == ["a.txt", "b.txt"]
    assert "c.txt (a link)" in source.notes[0]
    (tmp_path / "b.tar").write_bytes((tmp_path / "a.tar").read_bytes().replace(b"b.txt", b"B.txt"))
    with pytest.raises(KilnError, match="cannot be read as a tar"):
        resolve(f"tar://*::{tmp_path}/b.tar")
