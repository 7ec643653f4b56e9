"""One commit of a Hub repo, through the Hub's own client and cache."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.errors import root_cause
from lmkiln.redaction import without_secrets
from lmkiln.sources import downloads
from lmkiln.sources.source import SourceUnavailable
from lmkiln.sources.transfers import Advance, transfer_all
from lmkiln.store.stage import WouldBuild, is_looking_only

ANSWER_WITHIN_SECONDS = 6
LISTING_SECONDS = 60
SILENCE_SECONDS = 300
# A longer list comes in one reply too, but only the paged one is sure to be whole.
SURELY_LISTED = 1000
LOG_IN = "set HF_TOKEN or run `hf auth login`"


class HubUnreachable(SourceUnavailable):
    """The Hub gave no answer about the repo, as opposed to a refusal."""


@dataclass(frozen=True)
class Snapshot:
    repo: str
    repo_type: str
    revision: str
    commit: str
    sizes: dict[str, int]

    @property
    def folder(self) -> Path:
        return _cache_folder(self.repo, self.repo_type) / "snapshots" / self.commit

    def fetch(self, names: Sequence[str]) -> Path:
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            if is_looking_only():
                raise WouldBuild(f"{missing[0]} of {self.repo} at {self.commit[:12]} is not downloaded")
            transfer_all(missing, self._download, sum(self.sizes.get(name, 0) for name in missing))
            self._remember_revision()
        return self.folder

    def _download(self, name: str, advance: Advance) -> None:
        from huggingface_hub import hf_hub_download

        with explaining_failures(self.repo, self.revision):
            hf_hub_download(self.repo, name, repo_type=self.repo_type, revision=self.commit, tqdm_class=_bar(advance))

    def _remember_revision(self) -> None:
        # Asked for a commit, the client does not note which branch led to it, and could not find it again offline.
        if self.revision != self.commit:
            ref = _cache_folder(self.repo, self.repo_type) / "refs" / self.revision
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(self.commit)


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
    """The client retries its transfers, but not this, which every run begins with."""
    import httpx2
    from huggingface_hub import HfApi, errors

    # A Hub that is out of reach is soon known, and one that lists many files gets time for it.
    timeout: Any = httpx2.Timeout(LISTING_SECONDS, connect=ANSWER_WITHIN_SECONDS)
    ask = partial(HfApi().repo_info, repo, repo_type=repo_type, revision=revision, files_metadata=True, timeout=timeout)
    for pause in downloads.PAUSES:
        try:
            return ask()
        except errors.HfHubHTTPError as error:
            if not _is_busy(error.response.status_code):
                raise
        time.sleep(pause)
    return ask()


def cached_snapshot(repo: str, repo_type: str, revision: str | None) -> Snapshot | None:
    """As much of the repo as the Hub cache holds."""
    cache, revision = _cache_folder(repo, repo_type), revision or "main"
    ref = cache / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    folder = cache / "snapshots" / commit
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    return Snapshot(repo, repo_type, revision, commit, sizes) if sizes else None


def limit_waiting() -> None:
    """By itself the client waits for ever, and a run that hangs keeps all later ones from starting."""
    from huggingface_hub import get_session

    get_session().timeout = SILENCE_SECONDS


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
    if _is_busy(status):
        return HubUnreachable(f"The Hub answered {status} for {repo}. Try again later, or name a local copy.")
    return SourceUnavailable(f"The Hub refused {repo} with status {status}. To log in, {LOG_IN}. Or name a local copy.")


def _is_busy(status: int) -> bool:
    return status == 429 or status >= 500


def _cache_folder(repo: str, repo_type: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo_folder_name(repo_id=repo, repo_type=repo_type)


def _bar(advance: Advance) -> Any:
    from tqdm import tqdm

    class Forwarding(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            advance(n or 0)

    return Forwarding
