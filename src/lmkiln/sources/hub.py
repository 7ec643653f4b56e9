"""One commit of a Hub repo, through the Hub's own client and cache."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from lmkiln.runtime.atomic_files import replace_text
from lmkiln.runtime.errors import root_cause
from lmkiln.runtime.formatting import spoken_duration
from lmkiln.runtime.redaction import without_secrets
from lmkiln.sources import downloads
from lmkiln.sources.downloads import Advance, Busy, Interrupted, bytes_from, require_room, transfer_all
from lmkiln.sources.source import Fetched, FileInfo, Found, SourceUnavailable, read_range
from lmkiln.store.s3 import is_passing
from lmkiln.store.stage import WouldBuild, is_dry_run

LISTINGS = "lmkiln-listings-1"

log = logging.getLogger(__name__)
T = TypeVar("T")
ANSWER_WITHIN_SECONDS = 6
LISTING_SECONDS = 60
SILENCE_SECONDS = 300
# The Hub counts requests in windows of five minutes. This sits two of them out.
PATIENCE_SECONDS = 660
# A longer list comes in one reply too, but only the paged one is sure to be whole.
SURELY_LISTED = 1000
LOG_IN = "set HF_TOKEN or run `hf auth login`"


@dataclass(frozen=True)
class HubCache:
    repo: str
    repo_type: str

    def folder_of(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def commit_of(self, revision: str) -> str:
        ref = self._root / "refs" / revision
        return ref.read_text().strip() if ref.is_file() else revision

    def sizes_listed(self, commit: str) -> dict[str, int] | None:
        """All the commit's files, held or not, as we or `hf download` noted them. None if neither has."""
        from huggingface_hub import errors, get_cached_repo_tree

        if (path := self._listing(commit)).is_file():
            return json.loads(path.read_bytes())
        try:
            tree = get_cached_repo_tree(
                self.repo, repo_type=self.repo_type, revision=commit, cache_dir=self._root.parent
            )
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path: file.size for file in tree}

    def remember(self, revision: str, commit: str, sizes: dict[str, int]) -> None:
        """Asked for a commit, the client notes neither the branch that led to it nor its other files."""
        if not self._listing(commit).is_file():
            _note(self._listing(commit), json.dumps(sizes))
        if self.commit_of(revision) != commit:
            _note(self._root / "refs" / revision, commit)

    def _listing(self, commit: str) -> Path:
        return self._root / LISTINGS / f"{commit}.json"

    @property
    def _root(self) -> Path:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        name = repo_folder_name(repo_id=self.repo, repo_type=self.repo_type)
        return Path(constants.HF_HUB_CACHE).expanduser().resolve() / name


def _note(path: Path, text: str) -> None:
    # A team's cache may be read-only.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, text)


class HubUnreachable(SourceUnavailable):
    """The Hub gave no answer about the repo, as opposed to a refusal."""


@dataclass(frozen=True)
class Snapshot:
    repo: str
    repo_type: str
    revision: str
    commit: str
    sizes: dict[str, int]
    """Every file of the commit, downloaded or not."""

    @cached_property
    def folder(self) -> Path:
        return HubCache(self.repo, self.repo_type).folder_of(self.commit)

    def fetch(self, names: Sequence[str]) -> Path:
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            if is_dry_run():
                raise WouldBuild(f"{missing[0]} of {self.repo} at {self.commit[:12]} is not downloaded")
            require_room([(self.folder, size := sum(self.sizes.get(name, 0) for name in missing))])
            transfer_all(missing, self._download, size, _abort_xet)
        if names:
            HubCache(self.repo, self.repo_type).remember(self.revision, self.commit, self.sizes)
        return self.folder

    def found(self, names: list[str], **rest: Any) -> Found:
        def fetch(chosen: Sequence[str]) -> Fetched:
            folder = self.fetch(chosen)
            return Fetched({name: folder / name for name in chosen})

        return Found(names, self._info, fetch, self.folder, **rest)

    def _info(self, name: str) -> FileInfo:
        address, size, path = (
            f"hf://{self.repo_type}s/{self.repo}@{self.commit}/{name}",
            self.sizes[name],
            self.folder / name,
        )
        if path.is_file():
            return FileInfo(address, self.commit, size, partial(read_range, path))
        return FileInfo(address, self.commit, size, partial(self._read_range, name), missing=size)

    def _read_range(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        """The client's download knows only whole files."""
        import httpx2
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(self.repo, name, repo_type=self.repo_type, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with explaining_failures(self.repo, self.revision):
            try:
                with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
                    if is_passing(response.status_code):
                        raise Busy(f"the Hub answered {response.status_code}", _asked_wait(response))
                    hf_raise_for_status(response)
                    yield from bytes_from(
                        start, stop, response.status_code, response.headers, response.iter_bytes(1 << 18)
                    )
            except httpx2.TransportError as error:
                raise Interrupted(root_cause(error)) from error

    def _download(self, name: str, advance: Advance) -> None:
        from huggingface_hub import hf_hub_download

        with explaining_failures(self.repo, self.revision):
            hf_hub_download(self.repo, name, repo_type=self.repo_type, revision=self.commit, tqdm_class=_bar(advance))


def current_snapshot(repo: str, repo_type: str, revision: str | None) -> Snapshot:
    from huggingface_hub import HfApi, RepoFile

    with explaining_failures(repo, revision or "main"):
        info = repo_listing(repo, repo_type, revision)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        if len(sizes) >= SURELY_LISTED:
            tree = HfApi().list_repo_tree(repo, recursive=True, revision=info.sha, repo_type=repo_type)
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    return Snapshot(repo, repo_type, revision or "main", str(info.sha), sizes)


def repo_listing(repo: str, repo_type: str, revision: str | None) -> Any:
    import httpx2
    from huggingface_hub import HfApi

    # A Hub that is out of reach is soon known, and one that lists many files gets time for it.
    timeout: Any = httpx2.Timeout(LISTING_SECONDS, connect=ANSWER_WITHIN_SECONDS)
    return patiently(
        HfApi().repo_info, repo, repo_type=repo_type, revision=revision, files_metadata=True, timeout=timeout
    )


def patiently(call: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """For a call that is safe to repeat. The client itself repeats only transfers and the pages of a tree."""
    import httpx2
    from huggingface_hub import errors

    ask, waited = partial(call, *arguments, **options), 0.0
    for pause in downloads.PAUSES_FOR_A_BUSY_SERVER:
        limit_waiting()
        try:
            return ask()
        except (httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError):
            seconds = pause  # the connection was cut, as one that has been idle often is
        except errors.HfHubHTTPError as error:
            status, seconds = error.response.status_code, max(pause, _asked_wait(error.response))
            if not is_passing(status) or waited + seconds > PATIENCE_SECONDS:
                raise
            if seconds > ANSWER_WITHIN_SECONDS:
                log.info("The Hub answered %d. Trying again in %s.", status, spoken_duration(seconds))
        time.sleep(seconds)
        waited += seconds
    return ask()


def _asked_wait(response: Any) -> float:
    from huggingface_hub.utils import parse_ratelimit_headers

    limit = parse_ratelimit_headers(response.headers)
    # Other answers carry the header too. Its seconds are rounded.
    reset = limit.reset_in_seconds + 1 if limit and response.status_code == 429 and not limit.remaining else 0
    return max(reset, downloads.retry_after(response.headers))


def cached_snapshot(repo: str, repo_type: str, revision: str | None) -> Snapshot | None:
    """Only with the commit's listing: a file that is not held must be missed when it is fetched, not passed over."""
    cache, revision = HubCache(repo, repo_type), revision or "main"
    commit = cache.commit_of(revision)
    sizes = cache.sizes_listed(commit)
    return Snapshot(repo, repo_type, revision, commit, sizes) if sizes else None


def limit_waiting() -> None:
    """By itself the client waits for ever, and a run that hangs keeps all later ones from starting."""
    from huggingface_hub import get_session

    # A hook and not the session's default, which the client overrides with None when it lists a tree.
    if _limit_silence not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_limit_silence)


def _limit_silence(request: Any) -> None:
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {step: seconds or SILENCE_SECONDS for step, seconds in limits.items()}


def unreachable_errors() -> tuple[type[Exception], ...]:
    import httpx2
    from huggingface_hub import errors

    return httpx2.HTTPError, ConnectionError, errors.LocalEntryNotFoundError, errors.XetDownloadError


@contextmanager
def explaining_failures(repo: str, revision: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    limit_waiting()
    try:
        yield
    except errors.HFValidationError:
        raise SourceUnavailable(f"{repo} is neither on this machine nor a Hub repo, as in owner/name.") from None
    except errors.HfHubHTTPError as error:
        raise _refusal(error, repo, revision) from None
    except unreachable_errors() as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _refusal(error.__cause__, repo, revision) from None
        raise HubUnreachable(
            f"Cannot reach the Hub at {without_secrets(constants.ENDPOINT)} for {repo}: {root_cause(error)}.\n"
            "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a local copy."
        ) from None


def _refusal(error: Any, repo: str, revision: str) -> SourceUnavailable:
    from huggingface_hub import errors

    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return SourceUnavailable(f"{repo} is gated. Ask for access on its page on the Hub, then {LOG_IN}.")
    if isinstance(error, errors.RevisionNotFoundError) or (status == 404 and revision != "main"):
        return SourceUnavailable(f"The Hub has no revision {revision} of {repo}. Name a branch, tag or commit of it.")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return SourceUnavailable(f"The Hub has no repo {repo}. Check the name; if the repo is private, {LOG_IN}.")
    if is_passing(status):
        return HubUnreachable(f"The Hub answered {status} for {repo}. Try again later, or name a local copy.")
    return SourceUnavailable(f"The Hub refused {repo} with status {status}. To log in, {LOG_IN}. Or name a local copy.")


def _abort_xet() -> None:
    """The client does this itself only in the main thread, where alone it sees a Ctrl-C."""
    from huggingface_hub.utils._xet import abort_xet_session

    abort_xet_session()


def _bar(advance: Advance) -> Any:
    from tqdm import tqdm

    class Forwarding(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            advance(n or 0)

        # Xet also reports the bytes on the wire: here, or else to a second bar, which would count them twice.
        def update_transfer(self, n: float) -> None:
            pass

        def set_transfer_postfix_str(self, text: str, refresh: bool) -> None:
            pass

    return Forwarding
