import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import random
import shutil
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.compression import compr

from lmkiln.pipeline.context import Context
from lmkiln.pipeline.preparation import download
from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.store.disk_space import DiskFull
from lmkiln.store.stage import WouldBuild, dry_running
from tests.hub_stand_in import serving
from tests.sources.test_hub_datasets import resolve_each

TEXTS = [random.Random(number).randbytes(250).hex() for number in range(2000)]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
FILES = {f"part-{number:03}.txt": f"{number:03}\n".encode() * 250 for number in range(40)}


def parquet(**options):
    pq.write_table(pa.table({"text": TEXTS, "id": range(len(TEXTS))}), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def zstd(data):
    with compr["zstd"](buffer := io.BytesIO(), mode="wb") as file:
        file.write(data)
    return buffer.getvalue()


def saved(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def site(tmp_path):
    """It knows no ranges."""
    with serving(partial(SimpleHTTPRequestHandler, directory=saved(tmp_path / "site", FILES))) as server:
        yield server.url


def test_the_same_files_are_chosen_wherever_they_lie(resolve, contents, tmp_path, hub, bucket, site):
    hub.add_commit("me/set", FILES, "dataset")
    for name, data in FILES.items():
        bucket.put_object(Key=f"corpus/{name}", Body=data)
    expected = sorted(sorted(FILES, key=lambda name: hashlib.sha256(name.encode()).hexdigest())[:10])
    urls = [f"{site}/{name}" for name in FILES]
    for place in (tmp_path / "site", "hf://datasets/me/set/*.txt", f"s3://{bucket.name}/corpus", urls):
        source = resolve(place, limit="10.5kB")
        assert list(contents(source).items()) == [(name, FILES[name]) for name in expected]
        assert "data.limit took 10.0 kB of 40.0 kB: 10 whole files. It left out 30 files: part-" in source.notes[-1]
    assert sorted(hub.downloads()) == expected


def test_a_new_file_displaces_one_at_most_and_a_higher_limit_only_adds(resolve, contents, tmp_path):
    before = set(contents(resolve(folder := saved(tmp_path / "data", FILES), limit="20kB")))
    for number in range(10):
        (folder / f"new-{number}.txt").write_text(f"new {number}" * 200)
        after = set(contents(resolve(folder, limit="20kB")))
        assert len(after) == 20 and len(before - after) <= 1
        before = after
    assert before < set(contents(resolve(folder, limit="30kB")))
    assert resolve(folder, limit="1GB").checksum == resolve(folder).checksum
    assert resolve([folder, folder / "*.txt"], limit="20kB").size == 20_000


@pytest.mark.long
def test_a_hub_data_set_of_large_files_gives_its_first_row_groups(hub):
    data = parquet(row_group_size=100)
    hub.add_commit("me/set", {f"data/train-0000{n}-of-00003.parquet": data for n in range(3)}, "dataset")
    (found,) = resolve_each({"source": "hf://datasets/me/set", "limit": "200kB"})
    assert list(found["files"].values()) == ["parquet"] and "It left out 2 files" in found["notes"][-1]
    assert 150_000 < sum(hub.sent) < 250_000


@pytest.mark.parametrize("place", ["hub", "web", "bucket"])
def test_parquet_is_cut_between_row_groups_and_fetched_once(resolve, hub, bucket, place):
    hub.add_commit("me/set", {"a.parquet": (data := parquet(row_group_size=100))}, "dataset")
    bucket.put_object(Key="a.parquet", Body=data)
    url = {
        "hub": "hf://datasets/me/set/a.parquet",
        "web": f"{hub.url}/datasets/me/set/resolve/main/a.parquet",
        "bucket": f"s3://{bucket.name}/a.parquet",
    }[place]
    with dry_running(), pytest.raises(WouldBuild):
        resolve(url, limit="200kB")
    hub.throttled["a.parquet"] = {}
    (file,) = resolve(url, limit="200kB").files
    assert pq.read_table(file.path).to_pydict() == {"text": TEXTS[:300], "id": list(range(300))}
    assert resolve(url, limit="200kB").cached


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.jsonl", bytes),
        ("a.json.gz", gzip.compress),
        ("a.jsonl.zst", zstd),
        ("a.jsonl.xz", lzma.compress),
        ("a.jsonl.bz2", partial(bz2.compress, compresslevel=1)),
    ],
)
def test_json_lines_are_cut_at_a_line_end(resolve, tmp_path, site, name, pack):
    saved(tmp_path / "site", {name: pack(JSONL)})
    source = resolve(f"{site}/{name}", limit="200kB")
    head = source.files[0].path.read_bytes()
    assert JSONL.startswith(head) and head.endswith(b"\n") and 190_000 < len(head) < 400_000
    assert not source.files[0].kind.compression and f"kB of {name}." in source.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_lines_are_cut_as_windows_saves_them(resolve, tmp_path, encoding):
    data = ('{"text": "café"}\r\n' * 100).encode(encoding)
    head = resolve(saved(tmp_path / "data", {"A.JSONL": data}), limit="1kB").files[0].path.read_bytes()
    assert data.startswith(head) and head.endswith(b"}\r\n") and len(head) > 980


def test_a_table_is_never_cut_inside_a_cell(resolve, tmp_path):
    rows = [["text"], *([f'He said "{n}".\nThen\nhe left.'] for n in range(50))]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    for limit in range(500, 540, 3):
        with resolve(tmp_path / "a.csv", limit=f"{limit}B").files[0].path.open(newline="") as file:
            read = list(csv.reader(file, strict=True))
        assert read == rows[: len(read)] and len(read) > 12


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.parquet", parquet(), "its first row group alone has 1.0 MB"),
        ("a.json", json.dumps(TEXTS, indent=1).encode(), "a JSON record on each line"),
        ("a.txt", "\n".join(TEXTS).encode("utf-16"), "not UTF-8"),
        ("a.txt", "".join(TEXTS).encode(), "no line ends"),
        ("a.zip", JSONL, "only text, JSON Lines"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_cut_names_the_limit_that_would_do(resolve, tmp_path, name, data, cause):
    folder = saved(tmp_path / "data", {name: data})
    with pytest.raises(KilnError, match=rf"(?s)No file fits.*{name} has .*{cause}.*Set data.limit=") as error:
        resolve(folder, limit="200kB")
    assert resolve(folder, limit=str(error.value).split("=")[-1].split()[0]).size == len(data)


def test_a_server_without_ranges_cannot_give_parquet_in_part(resolve, tmp_path, site):
    saved(tmp_path / "site", {"a.parquet": parquet(row_group_size=100)})
    with pytest.raises(KilnError, match="its server sends only whole files"):
        resolve(f"{site}/a.parquet", limit="200kB")


def test_the_limit_chooses_among_the_members_of_an_archive_that_is_here(resolve, tmp_path, site):
    with zipfile.ZipFile(tmp_path / "site/a.zip", "w") as archive:
        for name, data in FILES.items():
            archive.writestr(name, data)
    assert len(resolve(f"zip://*.txt::{tmp_path}/site/a.zip", limit="10kB").files) == 10
    with pytest.raises(KilnError, match=r"would be downloaded, which is over data.limit"):
        resolve(f"zip://*.txt::{site}/a.zip", limit="10kB")


def test_nothing_is_downloaded_unless_all_of_it_has_room(resolve, hub, bucket, site, monkeypatch):
    hub.add_commit("me/set", FILES, "dataset")
    bucket.put_object(Key="a.txt", Body=b"a" * 1000)
    places = ["hf://datasets/me/set/*.txt", f"s3://{bucket.name}/a.txt", f"{site}/part-000.txt"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=41_000))
    with pytest.raises(DiskFull, match=r"(?s)needs 42.0 kB.*only 41.0 kB free.*data.limit"):
        resolve(places)
    assert not hub.downloads()
    resolve(places[:2])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert resolve(places[:2]).cached


@pytest.mark.long
def test_a_short_run_stops_before_a_huge_download_and_names_a_limit(hub, monkeypatch):
    monkeypatch.setattr("lmkiln.sources.limit.ALWAYS_FETCHED_BYTES", 1000)
    hub.add_commit("me/set", {"a.jsonl": JSONL}, "dataset")

    def fetch(**settings):
        short = {"train.batch_size": 4, "model.context_length": 64, "data.source": "hf://datasets/me/set/*.jsonl"}
        return Context().run(download, load_recipe([], {"name": "t", **short, **settings})).data

    for horizon in ({"train.steps": 10}, {"train.minutes": 1e-7, "train.device": "cpu"}):
        with pytest.raises(KilnError, match=r"(?s)would download 1.0 MB.*data.limit=10MB.*data.limit=2MB to fetch it"):
            fetch(**horizon)
    assert not hub.downloads()
    assert fetch(**{"train.steps": 10, "data.limit": "30kB"}).size <= 30_000
    assert fetch(**{"train.steps": 1000}).size == len(JSONL)


@pytest.mark.parametrize("limit", [200, "200M", "0MB", "-1GB", "much", True])
def test_a_limit_needs_a_unit_of_bytes(limit):
    with pytest.raises(KilnError, match="Give a size with its unit"):
        load_recipe([], {"name": "t", "data.source": "a.txt", "data.limit": limit})
