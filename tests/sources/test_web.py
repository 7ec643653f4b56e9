import gzip
import hashlib
import io
import random
import zipfile
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from lmkiln.runtime.errors import KilnError
from lmkiln.sources import downloads
from lmkiln.sources.source import SourceUnavailable
from lmkiln.store.stage import WouldBuild, dry_running
from tests.hub_stand_in import serving

BODY = random.Random(0).randbytes(100_000)
SHA256 = hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """`server.faults` holds, for the coming GETs, a status to answer or ("cut", bytes to send)."""

    def do_GET(self):
        server, body = self.server, self.server.body
        fault = server.faults.pop(0) if self.command == "GET" and server.faults else None
        server.requests.append((self.command, self.headers.get("Range")))
        if status := server.refusals.get(self.command) or (isinstance(fault, int) and fault):
            self.send_response(status)
            self.send_header("Retry-After", server.headers.get("Retry-After", "soon"))
            return self.end_headers()
        etag = f'"{hashlib.md5(body).hexdigest()}"'
        resumes = server.ranges and self.headers.get("Range") and self.headers.get("If-Range", etag) == etag
        start = int(self.headers["Range"][6:-1]) if resumes else 0
        self.send_response(206 if resumes else 200)
        headers = {"Content-Length": len(body) - start, **server.headers} | ({"ETag": etag} if server.etags else {})
        if resumes:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            server.sent += self.wfile.write(body[start:][: fault[1] if fault else None])
        return None

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with serving(Handler) as server:
        vars(server).update(body=BODY, faults=[], refusals={}, headers={}, requests=[], ranges=True, etags=True, sent=0)
        server.file = f"{server.url}/data.txt"
        yield server


def test_a_second_run_asks_for_the_etag_and_downloads_nothing(resolve, contents, server):
    first, second = resolve(server.file), resolve(server.file)
    assert contents(first) == contents(second) == {"data.txt": BODY}
    assert (first.cached, second.cached) == (False, True)
    assert [method for method, _ in server.requests] == ["HEAD", "GET", "HEAD"]


def test_a_changed_file_is_downloaded_again_but_not_by_a_plan(resolve, contents, server):
    resolve(server.file)
    server.body = BODY[::-1]
    with dry_running(), pytest.raises(WouldBuild, match="changed"):
        resolve(server.file)
    assert server.sent == len(BODY)
    assert contents(resolve(server.file)) == {"data.txt": BODY[::-1]}


def test_without_an_etag_the_bytes_decide(resolve, contents, server):
    server.etags = False
    assert resolve(server.file).checksum == (again := resolve(server.file)).checksum
    assert again.cached
    server.body = BODY[::-1]
    assert contents(resolve(server.file)) == {"data.txt": BODY[::-1]}


def test_cut_connections_resume_and_send_no_byte_twice(resolve, contents, server):
    server.faults = [("cut", 10_000)] * 8 + [503, 429]
    assert contents(resolve(server.file)) == {"data.txt": BODY}
    assert server.sent == len(BODY)


def test_pauses_grow_and_are_as_long_as_a_throttling_server_asks(resolve, server, monkeypatch):
    pauses = []
    monkeypatch.setattr(downloads, "PAUSES_FOR_A_BUSY_SERVER", (1, 2, 8))
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=pauses.append))
    server.faults, server.headers = [429] * 3, {"Retry-After": "5"}
    resolve(server.file)
    assert pauses == [5, 5, pytest.approx(10, abs=2)]


def test_a_variable_is_filled_in_and_its_value_is_stored_nowhere(resolve, contents, server, home, monkeypatch):
    with pytest.raises(KilnError, match=r"\$\{CORPUS\}, which is not set"):
        resolve("${CORPUS}")
    monkeypatch.setenv("CORPUS", f"{server.url}/hunter2/data.txt?token=hunter2")
    assert contents(resolve("${CORPUS}")) == {"${CORPUS}.txt": BODY}
    assert not [path for path in home.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_a_later_run_resumes_what_an_earlier_one_gave_up(resolve, contents, server):
    server.faults = [("cut", 60_000)] + [500] * 7
    with pytest.raises(SourceUnavailable, match="500"):
        resolve(server.file)
    server.faults = []
    assert contents(resolve(server.file)) == {"data.txt": BODY}
    assert server.requests[-1] == ("GET", "bytes=60000-")


def test_a_part_of_an_older_file_is_never_resumed(resolve, contents, server):
    server.faults = [("cut", 60_000)] + [500] * 6
    with pytest.raises(SourceUnavailable):
        resolve(server.file)
    server.body = BODY[::-1]
    assert contents(resolve(server.file)) == {"data.txt": BODY[::-1]}


@pytest.mark.parametrize("lacking", ["ranges", "etags"])
def test_a_server_that_cannot_resume_starts_over(resolve, contents, server, lacking):
    setattr(server, lacking, False)
    server.faults = [("cut", 10_000)]
    assert contents(resolve(server.file)) == {"data.txt": BODY}


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_is_not_retried_and_shows_no_secret(resolve, server, status):
    server.refusals = {"HEAD": status, "GET": status}
    with pytest.raises(SourceUnavailable, match=str(status)) as error:
        resolve(server.file.replace("//", "//user:hunter2@") + "?token=hunter2")
    assert len(server.requests) == 2
    assert "hunter2" not in str(error.value)


def test_an_unreachable_server_is_named_without_secrets(resolve, dead_url):
    with pytest.raises(SourceUnavailable, match="Connection refused") as error:
        resolve(f"{dead_url}/data.txt?X-Amz-Signature=hunter2")
    assert "hunter2" not in str(error.value)


def test_a_url_signed_for_get_hits_after_a_new_signing_and_leaves_no_secret(resolve, server, home):
    server.refusals = {"HEAD": 403}
    resolve(f"{server.file}?X-Amz-Signature=hunter2")
    resolve(f"{server.file}?X-Amz-Signature=hunter3")
    assert len(list(home.glob("store/download/*"))) == 1
    assert not [path for path in home.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_a_known_checksum_needs_no_server(resolve, contents, server, dead_url):
    resolve(server.file, sha256=SHA256)
    assert contents(resolve(f"{dead_url}/data.txt", sha256=SHA256.upper())) == {"data.txt": BODY}


def test_a_wrong_checksum_is_not_retried_and_keeps_nothing(resolve, server, home):
    with pytest.raises(KilnError, match=SHA256):
        resolve(server.file, sha256="0" * 64)
    assert server.sent == len(BODY)
    assert not list(home.glob("store/**/data"))


def test_a_preview_page_is_not_taken_for_the_file(resolve, server):
    server.headers = {"Content-Type": "text/html; charset=utf-8"}
    assert resolve(server.file).size == len(BODY)
    server.body = b"<!DOCTYPE html>\n<html>Sign in</html>"
    with pytest.raises(SourceUnavailable, match="web page"):
        resolve(server.file)


def test_a_file_sent_gzipped_is_read_as_such(resolve, server):
    server.body, server.headers = gzip.compress(b"words"), {"Content-Encoding": "gzip"}
    pinned = {"sha256": hashlib.sha256(server.body).hexdigest()}
    for settings in ({}, pinned, pinned):
        assert resolve(server.file, **settings).files[0].kind.compression == "gzip"


def test_a_member_of_a_remote_archive_with_the_archives_checksum(resolve, contents, server):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("annotations/captions.json", "[]")
        archive.writestr("annotations/instances.json", "{}")
    server.body = buffer.getvalue()
    chain = f"zip://annotations/captions.json::{server.url}/annotations.zip"
    first, second = (resolve(chain, sha256=hashlib.sha256(server.body).hexdigest()) for _ in range(2))
    assert contents(first) == {"annotations/captions.json": b"[]"}
    assert (second.cached, len(server.requests)) == (True, 2)
