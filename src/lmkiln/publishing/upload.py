"""Puts a release on the Hub as one commit, so that a repo never holds half of a model."""

import logging
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import disable_progress_bars
from huggingface_hub.utils.sha import git_hash

from lmkiln.exports.destination import scratch_in
from lmkiln.exports.gguf_export import MODELFILE, gguf_name
from lmkiln.models.files import is_model_file
from lmkiln.publishing.access import AGAIN, check_metadata, claim_repo, find_repo, publishing_to
from lmkiln.publishing.release import CARD_FILE, Published, Release
from lmkiln.recipe.schema import GgufType, Publishing
from lmkiln.runtime.environment import home_folder
from lmkiln.runtime.errors import KilnError, root_cause
from lmkiln.runtime.formatting import listed
from lmkiln.runtime.redaction import without_secrets
from lmkiln.sources.hub import patiently, repo_listing
from lmkiln.store.checksums import file_checksums, value_checksum

log = logging.getLogger(__name__)
Files = dict[str, Path]


def upload(release: Release, repo: str, settings: Publishing) -> Published:
    with publishing_to(repo), assembled(release, repo, settings) as files:
        if not (head := find_repo(repo, settings)) or _changed(files, head) or _stale(files, head):
            check_metadata(settings)
            check_release(release, files)
            # That took a while, in which the repo may have changed, or been made public.
            head = claim_repo(repo, settings)
            _name_dead_links(files, (file.rfilename for file in head.siblings or []))
            commit = _commit(release, files, repo, head)
        else:
            commit = str(head.sha)
        tag, was_tagged = _tag(release, files, repo, commit)
    cached = commit == head.sha and was_tagged
    url = without_secrets(f"{HfApi().endpoint}/{repo}")
    return Published(repo, url, bool(head.private), release.version, tag, commit, cached)


def is_untouched(published: Published, settings: Publishing) -> bool:
    """Whether the repo is as we left it, which spares fetching and hashing the model."""
    with publishing_to(published.repo):
        head = find_repo(published.repo, settings)
        same = head and (head.sha, head.private) == (published.commit, published.private)
        return bool(same) and published.tag in _tags(published.repo)


@contextmanager
def assembled(release: Release, repo: str, settings: Publishing) -> Iterator[Files]:
    from lmkiln.publishing.card import model_card, read_card

    with TemporaryDirectory() as scratch:
        files = release.files(Path(scratch))
        files |= _gguf_of(files, release.gguf, Path(scratch)) if release.gguf else {}
        card = Path(scratch, CARD_FILE)
        card.write_bytes(model_card(release, files["config.json"].parent, repo, settings, files))
        # A folder's own card may name its licence by any file name.
        if (terms := str(read_card(card)[0].get("license_link")).removeprefix("./")) in release.model.files:
            files[terms] = release.model.fetch([terms]) / terms
        yield files | {CARD_FILE: card}


def _gguf_of(files: Files, quantize: str, scratch: Path) -> Files:
    """Made from the files that are sent. The registered one may hold what they withhold, such as found levels."""
    from lmkiln.exports.gguf_file import write_gguf

    public, names = _linked(files, scratch / "public"), (gguf_name(quantize), MODELFILE)
    write_gguf(public, public, scratch / names[0], scratch / names[1], quantize)
    return {name: scratch / name for name in names}


def _linked(files: Files, folder: Path) -> Path:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path)
    return folder


def _name_dead_links(files: Files, already_there: Iterable[str]) -> None:
    """A link is no consent to send a file, which may be the training data."""
    from lmkiln.publishing.card import linked_files

    there = {path.as_posix() for name in (*files, *already_there) for path in (Path(name), *Path(name).parents)}
    if missing := sorted(linked_files(files[CARD_FILE]) - there):
        log.warning("The card links to %s, which the repo lacks. `hf upload` adds other files.", listed(missing))


def check_release(release: Release, files: Files) -> None:
    """From a folder of just these files, so that nothing that stays behind helps the model to load."""
    from lmkiln.publishing.reloading import check_reloaded

    with TemporaryDirectory() as scratch:
        check_reloaded(_linked(files, Path(scratch)), release.reference, release.model.name)


def _commit(release: Release, files: Files, repo: str, head: ModelInfo) -> str:
    additions = [CommitOperationAdd(name, files[name]) for name in _changed(files, head)]
    operations: list[CommitOperation] = [*additions, *map(CommitOperationDelete, _stale(files, head))]
    message = f"Publish version {release.version}" if release.version else "Publish the model"
    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            # Its parent is named, so a commit whose answer was lost cannot land twice.
            return patiently(
                HfApi().create_commit, repo, operations, commit_message=message, parent_commit=head.sha
            ).oid
    except errors.HfHubHTTPError:
        raise
    except ValueError as error:
        raise KilnError(f"The Hub refuses the upload to {repo}: {' '.join(str(error).split())}") from None
    except Exception as error:  # its two kinds of transfer share no error class
        raise KilnError(f"The upload to {repo} was cut short: {root_cause(error)}.\n{AGAIN}") from None


def _tag(release: Release, files: Files, repo: str, commit: str) -> tuple[str, bool]:
    """The tag, and whether it was there. None ever moves, since people pin them: a rollback finds its old one."""
    model, tags = {name: path for name, path in sorted(files.items()) if is_model_file(name)}, _tags(repo)
    tag = f"v{release.version}" if release.version else None
    # Another registry, or another model, may have used that number in this repo.
    if not tag or (tag in tags and tags[tag] != commit and _changed(model, repo_listing(repo, "model", tag))):
        tag = f"{tag or 'model'}-{value_checksum(file_checksums(list(model.values())))[:8]}"
    if tag not in tags:
        patiently(HfApi().create_tag, repo, tag=tag, revision=commit, exist_ok=True)
    return tag, tag in tags


def _tags(repo: str) -> dict[str, str]:
    return {tag.name: tag.target_commit for tag in patiently(HfApi().list_repo_refs, repo).tags}


def _stale(files: Files, head: ModelInfo) -> list[str]:
    """A GGUF under any name but ours is someone else's, and so is a Modelfile without ours."""
    names = [file.rfilename for file in head.siblings or []]
    ggufs = set(map(gguf_name, get_args(GgufType))).intersection(names)
    ours = ggufs | {MODELFILE} if ggufs else ggufs
    return [name for name in names if (is_model_file(name) or name in ours) and name not in files]


def _changed(files: Files, head: ModelInfo) -> list[str]:
    there = {file.rfilename: file for file in head.siblings or []}
    return [name for name, path in files.items() if name not in there or not _is_same(path, there[name])]


def _is_same(path: Path, there: RepoSibling) -> bool:
    if there.size != path.stat().st_size:
        return False
    if there.lfs:
        return there.lfs.sha256 == file_checksums([path])[0]
    # The Hub keeps no larger file in git. For one of which it gives no SHA-256, the client compares.
    is_in_git = path.stat().st_size <= 10 << 20
    return is_in_git and there.blob_id == git_hash(
        path.read_bytes(), "sha1" if len(str(there.blob_id)) == 40 else "sha256"
    )


def write_folder(release: Release, repo: str, settings: Publishing, out: Path | None) -> Path:
    """Only our own folder, the default, is ever replaced."""
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise KilnError(f"{out} exists and is no empty folder. Name a new one.")
    folder = out.resolve() if out else home_folder() / "publish" / repo
    with assembled(release, repo, settings) as files, scratch_in(folder.parent) as scratch:
        check_release(release, files)
        _name_dead_links(files, ())
        for name, path in files.items():
            (scratch / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, scratch / "model" / name)
        if not out and folder.exists():
            folder.rename(scratch / "old")
        (scratch / "model").replace(folder)
    return folder
