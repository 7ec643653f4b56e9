"""http:// and https://."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import root_cause
from lmkiln.runtime.redaction import without_secrets
from lmkiln.sources.downloads import (
    FILE_NAME,
    Advance,
    Busy,
    Interrupted,
    RemoteFile,
    bytes_from,
    download_file,
    find_download,
    missing_bytes,
    retry_after,
    retrying,
    transfer_all,
)
from lmkiln.sources.source import GZIP_MARK, Fetched, FileInfo, Found, SourceUnavailable, kind_of, require_readable
from lmkiln.store.artifact import Artifact
from lmkiln.store.checksums import value_checksum
from lmkiln.store.opening import open_store
from lmkiln.store.s3 import is_passing

ANSWER_WITHIN_SECONDS = 6
STALL_SECONDS = 30
CHUNK_BYTES = 1 << 18
# These parts of a signed URL change with every signing, while the file stays the same.
SIGNATURE = re.compile(r"(?i)(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|sig|se|st)=[^&]*")


def find_on_web(url: str, origin: Origin) -> Found:
    label = without_secrets(url)
    name = unquote(label.rstrip("/").rpartition("/")[2])
    require_readable(name, origin)
    if origin.sha256 and (known := find_download(origin.sha256)):
        return Found.on_disk(_named(name, known), artifacts=[known])
    headers = retrying(label, partial(_describe, url))
    remote = RemoteFile(label, _version(url, headers), partial(_append, url, headers, bool(origin.sha256)))
    size = int(headers["Content-Length"]) if "Content-Length" in headers else None
    missing = missing_bytes(origin.sha256, remote, size or 0)
    info = FileInfo(remote.label, remote.version, size, partial(_read_range, url, headers), missing)

    def fetch(_: Sequence[str]) -> Fetched:
        (artifact,) = transfer_all([remote], partial(download_file, origin.sha256), size or 0)
        with (artifact.path / FILE_NAME).open("rb") as file:
            _refuse_web_page(label, headers, file.read(4096))
        return Fetched(_named(name, artifact), [artifact])

    return Found([name], lambda _: info, fetch, open_store().root)


def _named(name: str, download: Artifact) -> dict[str, Path]:
    # Bytes are kept as they were sent, since a range counts those. A known checksum leaves no header to ask.
    with (path := download.path / FILE_NAME).open("rb") as file:
        is_gzip = file.read(len(GZIP_MARK)) == GZIP_MARK and not kind_of(name).compression
    return {name + ".gz" * is_gzip: path}


def _describe(url: str) -> Mapping[str, str]:
    """The file's headers. A URL signed for GET refuses HEAD, and is then opened and closed again."""
    import requests

    try:
        with _request("HEAD", url, {}, ANSWER_WITHIN_SECONDS) as response:
            if response.ok:
                return response.headers
        with _request("GET", url, {}, ANSWER_WITHIN_SECONDS) as response:
            _check_status(response, url)
            return response.headers
    except Interrupted as error:
        if isinstance(error.__cause__, requests.Timeout | requests.exceptions.SSLError | ValueError):
            raise SourceUnavailable(
                f"Cannot reach {without_secrets(url)}: {error}.\nCheck the URL and the network, or name a local copy."
            ) from None
        raise


def _append(url: str, described: Mapping[str, str], has_checksum: bool, file: BinaryIO, advance: Advance) -> None:
    validator, headers = _validator(described), {}
    # Without a validator or a checksum, the rest might be the rest of another file.
    if file.tell() and (validator or has_checksum):
        headers = {"Range": f"bytes={file.tell()}-"} | ({"If-Range": validator} if validator else {})
    with _request("GET", url, headers, STALL_SECONDS) as response:
        resumes = response.headers.get("Content-Range", "").startswith(f"bytes {file.tell()}-")
        if response.status_code in (200, 206, 416) and not resumes:
            advance(-file.tell())
            file.seek(0)
            file.truncate()
            if response.status_code != 200:
                raise Interrupted("the server sent another range than was asked for")
        _check_status(response, url)
        _check_unchanged(response, url, described)
        while chunk := response.raw.read1(CHUNK_BYTES, decode_content=False):
            advance(file.write(chunk))
    if file.tell() < int(described.get("Content-Length", 0)):
        raise Interrupted("the server sent only a part")


def _read_range(url: str, described: Mapping[str, str], start: int, stop: int) -> Iterator[bytes]:
    with _request("GET", url, {"Range": f"bytes={start}-{stop - 1}"}, STALL_SECONDS) as response:
        _check_status(response, url)
        _check_unchanged(response, url, described)
        body = response.raw.stream(CHUNK_BYTES, decode_content=False)
        for chunk in bytes_from(start, stop, response.status_code, response.headers, body):
            _refuse_web_page(without_secrets(url), described, chunk)
            yield chunk


def _check_unchanged(response: Any, url: str, described: Mapping[str, str]) -> None:
    if (validator := _validator(described)) and _validator(response.headers) not in (None, validator):
        raise SourceUnavailable(f"{without_secrets(url)} changed during the download. Run again.")


@contextmanager
def _request(method: str, url: str, headers: dict[str, str], timeout: float) -> Iterator[Any]:
    import requests
    import urllib3

    try:
        headers = {"Accept-Encoding": "identity", **headers}
        with requests.request(method, url, headers=headers, stream=True, timeout=timeout) as response:
            yield response
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise Interrupted(root_cause(error)) from error


def _check_status(response: Any, url: str) -> None:
    answer = f"the server answered {response.status_code} {response.reason}"
    if is_passing(response.status_code):
        raise Busy(answer, retry_after(response.headers))
    if not response.ok:
        raise SourceUnavailable(
            f"Cannot download {without_secrets(url)}: {answer}.\nCheck the URL, or name a local copy."
        )


def _refuse_web_page(label: str, headers: Mapping[str, str], start: bytes) -> None:
    is_page = headers.get("Content-Type", "").startswith("text/html") and b"<html" in start[:4096].lower()
    if is_page and not label.endswith((".html", ".htm")):
        raise SourceUnavailable(
            f"{label} leads to a web page, such as a preview or a login, and not to the file.\n"
            "Use the file's raw or download link, or name a local copy."
        )


def _validator(headers: Mapping[str, str]) -> str | None:
    etag = headers.get("ETag")
    return etag if etag and not etag.startswith("W/") else headers.get("Last-Modified")


def _version(url: str, headers: Mapping[str, str]) -> str | None:
    tag = headers.get("ETag") or headers.get("Last-Modified")
    # A file that was modified in this very second could change again and keep its date.
    if not tag or tag == headers.get("Date"):
        return None
    return value_checksum([SIGNATURE.sub("", f"?{urlsplit(url).query}"), tag, headers.get("Content-Length")])
