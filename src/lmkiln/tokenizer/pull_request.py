"""Proposes a converted tokenizer.json to a Hub repo."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.hub import explaining_failures
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.definition import TOKENIZER_FILE
from lmkiln.tokenizer.stages import describe_check


def open_pull_request(repo: str, folder: Path, counts: Counts) -> dict[str, str | None]:
    """Only tokenizer.json is proposed: the repo's config is its owner's. No URL means that the repo has this file."""
    try:
        with explaining_failures(repo, "main"):
            commit = HfApi().create_commit(
                repo,
                [CommitOperationAdd(TOKENIZER_FILE, folder / TOKENIZER_FILE)],
                commit_message=f"Add {TOKENIZER_FILE}",
                commit_description=f"Converted from {counts['file']} by lmkiln. {describe_check(counts)}",
                create_pr=True,
            )
    except KilnError as error:
        raise KilnError(f"The tokenizer is in {folder}, but no pull request was opened.\n{error}") from None
    return {"repo": repo, "url": commit.pr_url, "revision": commit.pr_revision or "main"}
