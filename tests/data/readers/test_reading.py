import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.readers.reading import READERS_VERSION, ReadReport, merge_read_counts, read_shard
from lmkiln.data.shards import file_shard
from lmkiln.recipe.data import Origin, Reading
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.resolving import resolve_source
from lmkiln.store.checksums import value_checksum

TEXT = "Grüße, all"


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def arrow_file(buffer):
    with pa.ipc.new_file(buffer, pa.schema({"text": pa.string()})) as writer:
        writer.write_table(pa.table({"text": [TEXT]}))


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.SYMTYPE, data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


FILES = {
    "a.txt": TEXT.encode(),
    "a.jsonl": f'{{"text": "{TEXT}"}}\n'.encode(),
    "a.json": f'[{{"text": "{TEXT}"}}]'.encode(),
    "a.csv": f'id,text\n1,"{TEXT}"\n'.encode(),
    "a.tsv": f"id\ttext\n1\t{TEXT}\n".encode(),
    "a.parquet": written(lambda buffer: pq.write_table(pa.table({"text": [TEXT]}), buffer)),
    "a.arrow": written(arrow_file),
    "a.pt": written(lambda buffer: torch.save({"text": [TEXT]}, buffer)),
}
COMPRESSORS = {
    ".gz": lambda data: gzip.compress(data, mtime=0),
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
}
WRAPPINGS = {
    **{suffix: lambda name, data, pack=pack: pack(data) for suffix, pack in COMPRESSORS.items()},
    ".zip": lambda name, data: zipped({name: data}),
    ".tar": lambda name, data: tarred({name: data}),
    ".tar.gz": lambda name, data: gzip.compress(tarred({f"./{name}": data}), mtime=0),
    ".nested.tar": lambda name, data: tarred({"in.zip": zipped({f"{name}.xz": lzma.compress(data)})}),
}


@pytest.mark.parametrize("suffix", WRAPPINGS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_in_every_wrapping(read, name, suffix):
    assert read(name + suffix, WRAPPINGS[suffix](name, FILES[name])).texts == [TEXT]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_joined_streams_are_read_to_the_end_and_a_cut_one_is_never_taken_for_whole(read, suffix):
    data = COMPRESSORS[suffix](b"one\n") + COMPRESSORS[suffix](b"two\n")
    assert read(f"a.txt{suffix}", data).texts == ["one\ntwo\n"]
    with pytest.raises(KilnError, match="damaged"):
        read(f"a.txt{suffix}", data[:-3])


@pytest.mark.parametrize("length", [1024, 1100, 1537])
def test_a_cut_tar_is_never_taken_for_whole(read, length):
    with pytest.raises(KilnError, match="damaged"):
        read("a.tar", tarred({"a.txt": b"one", "b.txt": b"two"})[:length])


def test_a_long_document_that_breaks_off_is_closed_when_skipping(read, shrink):
    shrink(BATCH_BYTES=20_000)
    lines = "".join(f"line {number}\n" for number in range(50_000))
    result = read("a.txt.gz", gzip.compress(lines.encode())[:-50], on_error="skip")
    assert lines.startswith(result.texts[0][:-1])
    assert result.count("skipped") == 1


def test_hidden_members_are_passed_over_and_other_kinds_are_named(read):
    members = {"a.txt": b"a", "._a.txt": b"x", "__MACOSX/a.txt": b"x", "photo.png": b"x", "link.txt": "a.txt"}
    result = read("a.tar", tarred(members))
    assert result.texts == ["a"]
    assert result.count("passed_over") == 2
    assert "a.tar/photo.png" in result.report
    assert "a.tar/link.txt" in result.report


def test_a_bare_xz_may_be_a_tar_and_is_otherwise_named(read):
    assert read("subset_data.xz", lzma.compress(tarred({"a.txt": b"a"}))).texts == ["a"]
    assert "unknown kinds" in read("dump.xz", lzma.compress(b"a")).report
    assert read("dump.xz", lzma.compress(b"a"), format="text").texts == ["a"]


@pytest.mark.parametrize("suffix", sorted(WRAPPINGS.keys() - {".tar"}))
def test_expansion_is_limited_even_when_skipping(read, shrink, suffix):
    shrink(ALWAYS_ALLOWED_BYTES=1000)
    data = WRAPPINGS[suffix]("a.txt", b"a" * 3_000_000)
    with pytest.raises(KilnError, match=r"data\.max_expansion"):
        read(f"a.txt{suffix}", data, on_error="skip")
    assert len(read(f"a.txt{suffix}", data, max_expansion=10**6).texts[0]) == 3_000_000


def test_nesting_is_limited(read):
    data = zipped({"a.txt": b"a"})
    for _ in range(3):
        data = zipped({"in.zip": data})
    with pytest.raises(KilnError, match="nested more than 3 deep"):
        read("a.zip", data)


def test_a_git_lfs_pointer_is_not_a_document(read):
    with pytest.raises(KilnError, match="git lfs pull"):
        read("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def test_a_file_that_changes_after_its_checksum_was_taken_is_not_cached_under_it(tmp_path):
    (path := tmp_path / "a.txt").write_text("before")
    (file,) = resolve_source(Origin(source=str(path))).files
    path.write_text("and after")
    with pytest.raises(KilnError, match="changed while"):
        list(read_shard(file_shard(file), Reading(), [], [], ReadReport()))


SOUND = {**FILES, **{f"a.csv{suffix}": wrap("a.csv", FILES["a.csv"]) for suffix, wrap in WRAPPINGS.items()}}


@settings(max_examples=400)
@given(st.sampled_from(sorted(SOUND)), st.floats(0, 1), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_file_gives_rows_or_an_explanation(read, name, where, inserted, removed):
    at = int(where * min(len(SOUND[name]), 1500))
    try:
        result = read(name, SOUND[name][:at] + inserted + SOUND[name][at + removed :])
    except KilnError as error:
        assert name in str(error)
    else:
        assert result.counts


def test_counts_of_shards_add_up():
    first, second = ReadReport(), ReadReport()
    first.skipped("lines", "a, line 1")
    second.skipped("lines", "b, line 2")
    merged = merge_read_counts([first.counts(), second.counts()])
    assert merged == {"skipped": {"lines": {"count": 2, "examples": ["a, line 1", "b, line 2"]}}}


def test_the_six_members_of_a_real_archive_that_do_not_decode(read, shared_data):
    path = shared_data / "english" / "state_union.zip"
    with pytest.raises(KilnError, match=r"1954-Eisenhower\.txt, line 101"):
        read(path)
    result = read(path, on_error="skip")
    assert (len(result.texts), result.count("skipped")) == (59, 6)


def test_real_archives_of_the_same_texts_agree(read, shared_data):
    first, *others = (read(path).texts for path in sorted((shared_data / "archives").iterdir()))
    assert len(first) == 20
    assert others == [first, first]


PINNED = {3: "73afb08015d6772d"}
AWKWARD = {
    **FILES,
    "b.md": "\ufeff one\r\n\r\ntwo<|end|>\rthree\n".encode("utf-16-le"),
    "b.txt": b"good\nb\xffd\n",
    "b.csv": b'Title\n\nid;Text\n1;NA\n\n2;"a;\n""b"""\n3;too;many\n4; 007 \nTotal;9\n',
    "b.tsv": b'"Open quote here.\t1\nclosed quote here"\t2\n',
    "b.jsonl": b'{"text": 1.50}\n\n{"text": null}\nbroken\n"bare"\n',
    "b.json": b'{"images": [{"id": 1}], "annotations": [{"image_id": 1, "caption": " A cat "}]}',
    "b.png": b"",
}


def test_output_changes_only_with_the_version(read):
    """Caches outlive the code. If this fails, raise READERS_VERSION and pin the new checksum under it."""
    data = zipped(AWKWARD)
    results = [
        read("all.zip", data, on_error="skip", **s) for s in ({}, {"document": "line"}, {"separator": "<|end|>"})
    ]
    results.append(read("a.csv", "text;n;g\na;0,5;01\nb;1,234;x\nc;NA;\n", columns=["g"], numeric=["n"]))
    assert value_checksum([vars(result) for result in results])[:16] == PINNED[READERS_VERSION]


@pytest.mark.parametrize("name", ["a.txt", "passed-over.png"])
@pytest.mark.parametrize("size", [2**50, -512])
def test_a_tar_header_with_a_false_size_is_refused_at_once(read, name, size):
    (info := tarfile.TarInfo(name)).size = size
    with pytest.raises(KilnError, match=r"a\.tar.*damaged"):
        read("a.tar", info.tobuf(tarfile.GNU_FORMAT) + bytes(2048))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_every_kind_of_zip_member_is_read_and_expands_only_as_far_as_allowed(read, shrink, method):
    def packed(data):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
            archive.writestr("a.txt", data)
        return buffer.getvalue()

    assert read("a.zip", packed(b"some words\n" * 9999)).texts == ["some words\n" * 9999]
    shrink(ALWAYS_ALLOWED_BYTES=10**6)
    with pytest.raises(KilnError, match=r"data\.max_expansion"):
        read("b.zip", packed(b"a\n" * 10**6))
