import logging
import uuid
from http.server import BaseHTTPRequestHandler

import boto3
import pytest
from moto.server import ThreadedMotoServer

from lmkiln.errors import KilnError
from lmkiln.sources.source import SourceUnavailable
from tests.hub_stand_in import serving

OBJECTS = {
    "corpus/a.txt": b"a",
    "corpus/deep/b.jsonl": b"b",
    "corpus/c.png": b"c",
    "corpus/": b"",
    "corpus2/d.txt": b"d",
}


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
    for name, value in {**settings, "ENDPOINT_URL": endpoint, "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    bucket = boto3.resource("s3").create_bucket(Bucket=uuid.uuid4().hex)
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


def test_only_the_object_whose_etag_changed_is_downloaded_again(resolve, contents, bucket, caplog):
    url = f"s3://{bucket.name}/corpus/"
    assert (resolve(url).cached, resolve(url).cached) == (False, True)
    bucket.put_object(Key="corpus/a.txt", Body=b"A")
    caplog.clear()
    with caplog.at_level(logging.INFO, "werkzeug"):
        assert contents(resolve(url)) == {"a.txt": b"A", "deep/b.jsonl": b"b"}
    fetched = [line for line in caplog.messages if f"GET /{bucket.name}/corpus/" in line]
    assert len(fetched) == 1
    assert "a.txt" in fetched[0]


@pytest.mark.parametrize("path", ["{bucket}/nothing.txt", "no-such-bucket/a.txt"])
def test_what_is_not_there_is_named(resolve, bucket, path):
    with pytest.raises(SourceUnavailable, match="no file at s3://"):
        resolve("s3://" + path.format(bucket=bucket.name))


def test_a_dead_endpoint_is_reported(resolve, bucket, dead_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", dead_url)
    with pytest.raises(SourceUnavailable, match="Cannot download s3://"):
        resolve(f"s3://{bucket.name}/corpus")


@pytest.mark.parametrize(("status", "message", "attempts"), [(403, "was refused", 1), (503, "Cannot download", 5)])
def test_a_server_error_is_retried_and_a_refusal_is_not(resolve, bucket, monkeypatch, status, message, attempts):
    asked = []

    class Failing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(status)

    with serving(Failing) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(SourceUnavailable, match=message):
            resolve("s3://bucket/a.txt")
    assert len(asked) == attempts


def test_an_unknown_protocol_lists_the_known_ones(resolve):
    with pytest.raises(KilnError, match="s3://, hf://"):
        resolve("s4://bucket/a.txt")
