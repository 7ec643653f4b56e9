"""s3://, and any other fsspec file system that is installed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from glob import has_magic
from typing import Any, BinaryIO

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import KilnError, root_cause
from lmkiln.runtime.redaction import without_secrets
from lmkiln.sources.downloads import (
    FILE_NAME,
    Advance,
    Busy,
    Interrupted,
    RemoteFile,
    download_file,
    missing_bytes,
    retrying,
    transfer_all,
)
from lmkiln.sources.source import (
    Fetched,
    FileInfo,
    Found,
    SourceUnavailable,
    chunks_between,
    fixed_folder,
    matching,
    require_readable,
    select_readable,
)
from lmkiln.store.checksums import value_checksum
from lmkiln.store.disk_space import lack_of_room
from lmkiln.store.opening import open_store
from lmkiln.store.s3 import PLAIN_S3, http_status, is_passing, list_objects

# Attempts are counted in one place, `retrying`, so that a dead endpoint fails in seconds.
S3_OPTIONS = {
    "config_kwargs": {"connect_timeout": 2, "read_timeout": 30, "retries": {"total_max_attempts": 1}, **PLAIN_S3}
}
S3 = ("s3://", "s3a://")
VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "modify", "created")
Listing = dict[str, dict[str, Any]]


def find_in_bucket(url: str, origin: Origin) -> Found:
    label = without_secrets(url)
    system, path = _open_file_system(url)
    listing = _list(system, path, label)
    others: list[str] = []
    if list(listing) == [path]:
        root, names = path.rpartition("/")[0], [path.rpartition("/")[2]]
        require_readable(names[0], origin)
    else:
        root = fixed_folder(path) if has_magic(path) else path
        names, others = select_readable((key.removeprefix(f"{root}/") for key in listing), origin)
    scheme, sha256 = label.partition("://")[0], origin.sha256 if len(names) == 1 else None
    details = {name: listing[f"{root}/{name}"] for name in names}
    remotes = {name: _remote(system, f"{scheme}://{detail['name']}", detail) for name, detail in details.items()}

    def info(name: str) -> FileInfo:
        remote, size = remotes[name], details[name]["size"]
        read_range = partial(_read_range, system, remote.label, details[name])
        return FileInfo(remote.label, remote.version, size, read_range, missing_bytes(sha256, remote, size))

    def fetch(chosen: Sequence[str]) -> Fetched:
        total = sum(details[name]["size"] for name in chosen)
        artifacts = transfer_all([remotes[name] for name in chosen], partial(download_file, sha256), total)
        return Fetched({name: each.path / FILE_NAME for name, each in zip(chosen, artifacts, strict=True)}, artifacts)

    return Found(names, info, fetch, open_store().root, passed_over=others)


def _open_file_system(url: str) -> tuple[Any, str]:
    import fsspec

    is_s3 = url.startswith(S3)
    try:
        options = S3_OPTIONS if is_s3 else {}
        system, path = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True, **options)
    except (ImportError, ValueError, OSError) as error:
        raise KilnError(
            f"Cannot open {without_secrets(url)}: {without_secrets(str(error))}.\n"
            "A source is a path, or begins with https://, s3://, hf:// or the protocol of an installed fsspec plugin."
        ) from None
    if is_s3:
        system.retries = 1
    return system, path.rstrip("/")


def _list(system: Any, path: str, label: str) -> Listing:
    def ask(call: Callable[..., Any], *arguments: str, **settings: Any) -> Any:
        return retrying(label, partial(_explaining_failures(label)(call), *arguments, **settings))

    # One object can be read without the right to list its bucket.
    if not has_magic(path) and (detail := ask(system.info, path))["type"] == "file":
        return {path: detail}
    folder = fixed_folder(path) if has_magic(path) else path
    if label.startswith(S3):
        # Each page has its own attempts, or a long listing that is throttled now and then would never end.
        objects = list_objects(partial(ask, system.call_s3, "list_objects_v2", **system.req_kw), f"{folder}/")
        found = {name: {**entry, "name": name, "size": entry["Size"], "type": "file"} for name, entry in objects}
    else:
        found = ask(system.find, folder, detail=True)
    files = {key: found[key] for key in matching(found, path) if found[key]["type"] == "file" and key[-1] != "/"}
    if not files:
        raise SourceUnavailable(f"There is no file at {label}. Correct data.source.")
    return files


def _remote(system: Any, label: str, detail: dict[str, Any]) -> RemoteFile:
    tag = next((str(detail[name]) for name in VERSION_FIELDS if detail.get(name)), None)
    version = tag and value_checksum([tag, detail["size"]])

    def append_to(file: BinaryIO, advance: Advance) -> None:
        if not version:
            file.truncate(file.seek(0))
        for chunk in _read_range(system, label, detail, file.tell(), None):
            advance(file.write(chunk))

    return RemoteFile(label, version, append_to)


def _read_range(system: Any, label: str, detail: dict[str, Any], start: int, stop: int | None) -> Iterator[bytes]:
    with _explaining_failures(label, was_reached=True), system.open(detail["name"], "rb", cache_type="none") as remote:
        if detail.get("ETag") and remote.details.get("ETag") != detail["ETag"]:
            raise SourceUnavailable(f"{label} changed during the download. Run again.")
        yield from chunks_between(remote, start, stop)


@contextmanager
def _explaining_failures(label: str, was_reached: bool = False) -> Iterator[None]:
    from aiohttp import ClientError
    from botocore import exceptions

    try:
        yield
    except FileNotFoundError:
        raise SourceUnavailable(f"There is no file at {label}. Correct data.source.") from None
    except (PermissionError, exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
        raise SourceUnavailable(
            f"Access to {label} was refused: {without_secrets(str(error))}.\n"
            "Set the AWS variables or AWS_PROFILE. For a public bucket, set FSSPEC_S3_ANON=true."
        ) from None
    except (exceptions.ConnectTimeoutError, exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
        if was_reached:
            raise Interrupted(root_cause(error)) from error
        raise SourceUnavailable(
            f"Cannot reach {label}: {without_secrets(str(error))}.\nCheck the URL and the AWS variables."
        ) from None
    except (OSError, ClientError, exceptions.BotoCoreError) as error:
        if not (status := http_status(error)):
            if lack_of_room(error):
                raise
            raise Interrupted(root_cause(error)) from error
        if is_passing(status):
            raise Busy(f"the server answered {status}") from error
        raise SourceUnavailable(
            f"Cannot download {label}: the server answered {status}.\nCheck the URL and the AWS variables."
        ) from None
