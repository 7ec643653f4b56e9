import pytest
from s3fs import S3FileSystem

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.source import SourceUnavailable
from tests.s3_stand_in import CUT

OBJECTS = {
    "corpus/a.txt": b"a",
    "corpus/deep/b.jsonl": b"b",
    "corpus/c.png": b"c",
    "corpus/": b"",
    "corpus2/d.txt": b"d",
}


@pytest.fixture
def bucket(bucket):
    for key, data in OBJECTS.items():
        bucket.put_object(Key=key, Body=data)
    return bucket


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("corpus/a.txt", {"a.txt": b"a"}),
        ("corpus", {"a.txt": b"a", "deep/b.jsonl": b"b"}),
        ("", {"corpus/a.txt": b"a", "corpus/deep/b.jsonl": b"b", "corpus2/d.txt": b"d"}),
        ("corpus/**/*.jsonl", {"deep/b.jsonl": b"b"}),
        ("corpus*/*.txt", {"corpus/a.txt": b"a", "corpus2/d.txt": b"d"}),
    ],
)
def test_an_object_a_prefix_and_globs(resolve, contents, bucket, path, expected):
    assert contents(resolve(f"s3://{bucket.name}/{path}")) == expected


def test_only_the_object_whose_etag_changed_is_downloaded_again(resolve, contents, bucket, s3):
    url = f"s3://{bucket.name}/corpus/"
    assert (resolve(url).cached, resolve(url).cached) == (False, True)
    bucket.put_object(Key="corpus/a.txt", Body=b"A")
    s3.requests.clear()
    assert contents(resolve(url)) == {"a.txt": b"A", "deep/b.jsonl": b"b"}
    fetched = [path for method, path in s3.requests if method == "GET" and "?" not in path]
    assert fetched == [f"/{bucket.name}/corpus/a.txt"]


def test_a_cut_reply_is_asked_for_again(resolve, contents, bucket, s3):
    faults = [CUT, 503]
    s3.fault = lambda request: faults.pop() if faults and request.method == "GET" else None
    assert contents(resolve(f"s3://{bucket.name}/corpus/a.txt")) == {"a.txt": b"a"}
    assert not faults


def test_a_throttled_page_of_a_listing_is_asked_for_again_alone(resolve, bucket, s3, monkeypatch):
    call, faults = S3FileSystem.call_s3, [503]
    monkeypatch.setattr(S3FileSystem, "call_s3", lambda *args, **settings: call(*args, **settings, MaxKeys=2))
    s3.fault = lambda request: faults.pop() if faults and "continuation" in request.path else None
    assert len(resolve(f"s3://{bucket.name}/corpus*/**").files) == 3
    assert ["continuation" in path for _, path in s3.requests if "list-type" in path] == [False, True, True, True]


@pytest.mark.parametrize("path", ["{bucket}/nothing.txt", "no-such-bucket/a.txt"])
def test_what_is_not_there_is_named(resolve, bucket, path):
    with pytest.raises(SourceUnavailable, match="no file at s3://"):
        resolve("s3://" + path.format(bucket=bucket.name))


def test_a_dead_endpoint_is_reported(resolve, bucket, dead_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", dead_url)
    with pytest.raises(SourceUnavailable, match="Cannot download s3://"):
        resolve(f"s3://{bucket.name}/corpus")


@pytest.mark.parametrize(("status", "message", "attempts"), [(403, "refused", 1), (410, "410", 1), (503, "503", 7)])
def test_a_server_error_is_retried_and_a_refusal_is_not(resolve, bucket, s3, status, message, attempts):
    s3.fault = lambda request: status
    with pytest.raises(SourceUnavailable, match=message):
        resolve("s3://bucket/a.txt")
    assert len(s3.requests) == attempts


def test_an_unknown_protocol_lists_the_known_ones(resolve):
    with pytest.raises(KilnError, match="s3://, hf://"):
        resolve("s4://bucket/a.txt")
