import gzip
import logging
import traceback
from http.server import BaseHTTPRequestHandler

import pytest

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.redaction import redacting_logs
from lmkiln.sources.source import Kind
from lmkiln.sources.variables import hiding_variables
from lmkiln.store.stage import WouldBuild, dry_running
from tests.hub_stand_in import serving

ROWS = b'{"text": "a"}\n'


class Handler(BaseHTTPRequestHandler):
    """The first part of the path says how it answers."""

    def do_GET(self):
        how = self.path.split("/")[1]
        headers = {
            "page": {"Content-Type": "text/html"},
            "301": {"Location": "ftp://127.0.0.1/Other-s3cr3t/a.txt"},
            "302": {"Location": self.path},
        }
        self.send_response(int(how) if how.isdecimal() else 200, f"for {self.path}")
        for name, value in headers.get(how, {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write({"page": b"<html>", "gzip": gzip.compress(ROWS, mtime=0)}.get(how, ROWS))

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def web():
    with serving(Handler) as server:
        yield server.url


@pytest.mark.parametrize("path", ["s3cr3t/a.txt", "a/s3cr3t.txt", "s3cr3t%20%C3%A9 é/download", "a/my-s3cr3t"])
@pytest.mark.parametrize("how", ["404", "503", "301", "302", "page"])
@pytest.mark.parametrize("whole", [True, False])
def test_no_failure_of_a_download_shows_the_value(resolve, web, monkeypatch, caplog, how, path, whole):
    monkeypatch.setenv("CORPUS", f"{web}/{how}/{path}" if whole else path)
    source = "${CORPUS}" if whole else f"{web}/{how}/${{CORPUS}}"
    caplog.set_level(logging.DEBUG)
    with redacting_logs(), pytest.raises(KilnError) as failure:
        resolve(source, format="text")
    assert source in str(failure.value)
    assert "Cannot download" in str(failure.value) or how in ("301", "page")
    assert "s3cr3t" not in "".join(traceback.format_exception(failure.value)) + caplog.text


@pytest.mark.parametrize(
    ("source", "value", "settings"),
    [
        ("${CORPUS}", "WEB/ok/s3cr3t.bin", {}),
        ("${CORPUS}", "WEB/ok/s3cr3t.txt", {"sha256": "0" * 64}),
        ("zip://a.txt::${CORPUS}", "WEB/ok/s3cr3t.zip", {}),
        ("${CORPUS}", "nowhere://host/s3cr3t/a.txt", {}),
        ("${CORPUS}/a.txt", "/absent/s3cr3t", {}),
        ("hf://${CORPUS}/a.txt", "me/s3cr3t", {}),
    ],
)
def test_nor_does_any_other_refusal(resolve, web, hub, monkeypatch, source, value, settings):
    monkeypatch.setenv("CORPUS", value.replace("WEB", web))
    with pytest.raises(KilnError, match=r"\$\{CORPUS\}") as failure:
        resolve(source, **settings)
    assert "s3cr3t" not in str(failure.value)


@pytest.mark.parametrize(
    ("path", "name", "kind"),
    [
        ("ok/s3cr3t.jsonl", "${CORPUS}.jsonl", Kind("jsonl")),
        ("gzip/a.s3cr3t.jsonl", "${CORPUS}.jsonl.gz", Kind("jsonl", "gzip")),
    ],
)
def test_a_file_is_named_for_the_variable_and_read_as_before(resolve, web, monkeypatch, path, name, kind):
    monkeypatch.setenv("CORPUS", url := f"{web}/{path}")
    with dry_running(), pytest.raises(WouldBuild, match=r"^\$\{CORPUS\} has no ETag"):
        resolve("${CORPUS}")
    source = resolve("${CORPUS}")
    assert [(file.name, file.kind) for file in source.files] == [(name, kind)]
    assert source.checksum == resolve(url).checksum


def test_the_files_of_a_folder_keep_their_own_names(resolve, tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    for name in ("data.txt", "more.txt"):
        (folder / name).write_text(name)
    monkeypatch.setenv("CORPUS", str(folder))
    assert [file.name for file in resolve("${CORPUS}").files] == ["data.txt", "more.txt"]


def test_a_librarys_error_is_kept_unless_it_or_its_cause_holds_the_value(monkeypatch):
    monkeypatch.setenv("CORPUS", "sftp://host/s3cr3t/a.txt")
    with pytest.raises(OSError, match="No space"), hiding_variables("${CORPUS}"):
        raise OSError(28, "No space left on device")
    cause = ValueError("/s3cr3t/a.txt")
    with pytest.raises(KilnError, match="RuntimeError: failed") as failure, hiding_variables("${CORPUS}"):
        raise RuntimeError("failed") from cause
    assert "s3cr3t" not in "".join(traceback.format_exception(failure.value))
