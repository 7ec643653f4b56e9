"""What the Hub client's cache knows of a repo. Its files alone do not say whether they are all of them."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lmkiln.drafts import replace_text

LISTINGS = "lmkiln-listings-1"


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
