"""The few S3 calls that a store needs, by names under its prefix. Their failures become clear errors."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from lmkiln.runtime.errors import KilnError
from lmkiln.store.disk_space import lack_of_room

# Google's endpoint, among others, refuses botocore's CRC headers. Without them it signs each body's SHA-256.
PLAIN_S3 = {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
# botocore repeats a call that is cut, throttled or answered with 5xx, with growing pauses. s3fs repeats a cut reply.
CLIENT = {
    "retries": {"mode": "standard", "total_max_attempts": 6},
    "read_timeout": 60,
    "max_pool_connections": 32,
    **PLAIN_S3,
}
PIECE_BYTES = 8 << 20
MOST_PIECES = 10_000
Page = dict[str, Any]
# One pool for all callers, so that the pieces in memory are few however many artifacts travel at once.
_pieces = ThreadPoolExecutor(16, "s3")


class StoreUnavailable(KilnError):
    """The bucket is unreachable, refused or not there."""


@dataclass(frozen=True)
class Listed:
    name: str
    size: int
    written: float


@dataclass(frozen=True)
class Objects:
    url: str

    def read(self, name: str) -> bytes | None:
        with self._calling() as system:
            try:
                # Without the limit, s3fs first asks for the size.
                return system.cat_file(f"{self.url}/{name}", max_concurrency=1)
            except FileNotFoundError as error:
                if _answer(error)[1] == "NoSuchBucket":
                    raise
                return None

    def write(self, name: str, data: bytes) -> None:
        with self._calling() as system:
            system.pipe_file(f"{self.url}/{name}", data)

    def create(self, name: str, data: bytes) -> bool:
        """Whether the name was free."""
        with self._calling() as system:
            try:
                system.pipe_file(f"{self.url}/{name}", data, mode="create")
                return True
            except OSError as error:
                # 409 is for a writer who is at it just now.
                if http_status(error) not in (409, 412):
                    raise
        # If only the reply to our first attempt was lost, the second has met our own bytes.
        return self.read(name) == data

    def listing(self, prefix: str) -> Iterator[Listed]:
        def page(**request: str) -> Page:
            with self._calling() as system:
                return system.call_s3("list_objects_v2", **request)

        root = f"{self.url}/".removeprefix("s3://")
        for name, entry in list_objects(page, root + prefix):
            yield Listed(name.removeprefix(root), entry["Size"], entry["LastModified"].timestamp())

    def upload(self, files: dict[str, Path], advance: Callable[[int], None]) -> None:
        sizes = {name: path.stat().st_size for name, path in files.items()}

        def send(name: str) -> int:
            piece = max(PIECE_BYTES, sizes[name] // MOST_PIECES + 1)
            system.put_file(str(files[name]), f"{self.url}/{name}", chunksize=piece)
            return sizes[name]

        with self._calling() as system:
            for size in _pieces.map(send, [name for name in files if sizes[name] < PIECE_BYTES]):
                advance(size)
            # s3fs sends a large file's pieces side by side, and in this thread an interrupt can end that.
            for name in [name for name in files if sizes[name] >= PIECE_BYTES]:
                advance(send(name))

    def download(self, files: dict[Listed, Path], advance: Callable[[int], None]) -> None:
        """By ranges, since s3fs's `get_file` gives a large file up when one reply is cut. What is gone stays short."""

        def fetch(piece: tuple[Listed, int]) -> int:
            listed, start = piece
            try:
                data = system.cat_file(f"{self.url}/{listed.name}", start=start, end=start + PIECE_BYTES)
            except FileNotFoundError:
                return 0
            with files[listed].open("r+b") as file:
                file.seek(start)
                return file.write(data)

        for path in files.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        with self._calling() as system:
            for size in _pieces.map(fetch, [(one, at) for one in files for at in range(0, one.size, PIECE_BYTES)]):
                advance(size)

    def delete(self, names: list[str]) -> None:
        """One by one, since s3fs does not tell when a bulk deletion is refused."""
        with self._calling() as system:
            list(_pieces.map(system.rm_file, [f"{self.url}/{name}" for name in names]))

    @contextmanager
    def _calling(self) -> Iterator[Any]:
        from aiohttp import ClientError
        from botocore.exceptions import BotoCoreError

        try:
            yield _file_system(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))
        except (OSError, ClientError, BotoCoreError) as error:
            is_local = getattr(error, "filename", None) or (lack_of_room(error) and not http_status(error))
            if is_local:
                raise
            raise StoreUnavailable(f"The store {self.url} {_explain(error)}") from None


def list_objects(page: Callable[..., Page], prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Names begin with the bucket. Paged here, since the time of s3fs's `find` grows with the square of the folders."""
    bucket, _, start = prefix.partition("/")
    more: dict[str, str] | None = {}
    while more is not None:
        reply = page(Bucket=bucket, Prefix=start, **more)
        yield from ((f"{bucket}/{each['Key']}", each) for each in reply.get("Contents", []) if each["Key"][-1] != "/")
        more = {"ContinuationToken": reply["NextContinuationToken"]} if reply.get("IsTruncated") else None


def http_status(error: BaseException) -> int | None:
    """What the server answered, if it did."""
    return _answer(error)[0]


def is_passing(status: int) -> bool:
    """Whether the same request may get a better answer later."""
    return status in (408, 429) or status >= 500


def _answer(error: BaseException) -> tuple[int | None, str | None]:
    """s3fs turns botocore's error, which has the status and the code, into an OSError."""
    response = getattr(error.__cause__, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")


def _explain(error: Exception) -> str:
    """By the status and the kind alone: a server's or a proxy's own words may quote the request and its keys."""
    status, code = _answer(error)
    cause = f"{status} {code}" if status else type(error).__name__
    if code == "NoSuchBucket":
        return "is in a bucket that does not exist.\nCreate the bucket, or correct LMKILN_STORE."
    if "Credential" in cause or "Profile" in cause or (status and not is_passing(status)):
        return (
            f"refused access ({cause}).\n"
            "Set the AWS variables or AWS_PROFILE to an account that may list, read, write and delete there."
        )
    return (
        f"cannot be reached ({cause}).\n"
        "Check LMKILN_STORE, AWS_ENDPOINT_URL and the network. The same command then goes on from what is finished."
    )


@lru_cache(maxsize=1)
def _file_system(aws_variables: frozenset[tuple[str, str]]) -> Any:
    """A new one whenever the variables change, so that a rotated key is used."""
    from s3fs import S3FileSystem

    return S3FileSystem(use_listings_cache=False, skip_instance_cache=True, max_concurrency=8, config_kwargs=CLIENT)
