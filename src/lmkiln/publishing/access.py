"""Whether we may write to a repo, and what to tell the user when the Hub says no."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import HfApi, ModelCard, ModelCardData, ModelInfo, errors, get_token

from lmkiln.recipe.schema import Publishing
from lmkiln.runtime.errors import KilnError, root_cause
from lmkiln.runtime.redaction import redacting_logs, without_secrets
from lmkiln.sources.hub import LOG_IN, limit_waiting, patiently, repo_listing, unreachable_errors

AGAIN = "The repo holds a whole model, or none yet. The same command, or the next run, finishes the job."


def find_repo(repo: str, settings: Publishing) -> ModelInfo | None:
    """Its newest commit. Every way to the Hub leads through here, so nothing private reaches a public repo."""
    if not get_token():
        raise KilnError(f"Publishing to {repo} needs a token with write access: {LOG_IN}.")
    try:
        head = repo_listing(repo, "model", None)
    except errors.RepositoryNotFoundError:
        return None
    if settings.private and not head.private:
        raise KilnError(
            f"{repo} is public, and this model is to stay private, so nothing was sent.\n"
            "Make the repo private on the Hub, or name another. To publish in public, set publish.private=false "
            "(for `lmkiln publish`: --public)."
        )
    return head


def claim_repo(repo: str, settings: Publishing) -> ModelInfo:
    """A missing repo is made at once: only that proves that a token with fine-grained rights can make it."""
    if not (head := find_repo(repo, settings)):
        patiently(HfApi().create_repo, repo, private=settings.private, exist_ok=True)
        if not (head := find_repo(repo, settings)):
            raise KilnError(f"{repo} exists, but this token cannot see it. Name another repo, or {LOG_IN}.")
    patiently(HfApi().auth_check, repo, write=True)
    return head


def check_access(repo: str, settings: Publishing) -> None:
    with publishing_to(repo):
        check_metadata(settings)
        claim_repo(repo, settings)


def check_metadata(settings: Publishing) -> None:
    """Only the Hub knows which licences and languages it takes."""
    if not settings.metadata:
        return
    try:
        patiently(ModelCard(f"---\n{ModelCardData(**settings.metadata).to_yaml()}\n---\n").validate)
    except ValueError as error:
        raise KilnError(
            f"The Hub refuses the card's metadata: {str(error)[:300].strip()}\n"
            "Correct publish.license, publish.languages or publish.datasets."
        ) from None


@contextmanager
def publishing_to(repo: str) -> Iterator[None]:
    limit_waiting()
    try:
        with redacting_logs():
            yield
    except errors.HfHubHTTPError as error:
        raise _refusal(error, repo) from None
    except unreachable_errors() as error:
        raise KilnError(
            f"Cannot reach the Hub at {without_secrets(HfApi().endpoint)} to publish {repo}: {root_cause(error)}.\n"
            f"Check the network, HF_ENDPOINT and HF_HUB_OFFLINE. {AGAIN}"
        ) from None


def _refusal(error: errors.HfHubHTTPError, repo: str) -> KilnError:
    status = error.response.status_code
    if status == 401:
        return KilnError(f"The Hub does not accept this token. Make one with write access to {repo}, then {LOG_IN}.")
    said = without_secrets(error.server_message or "no reason given").strip().rstrip(".")
    if status == 403:
        return KilnError(
            f"This token may not write to {repo}: {said}.\n"
            f"Check the owner's name. Or make a token with write access to it, then {LOG_IN}."
        )
    return KilnError(f"The Hub answered {status} for {repo}: {said}.\n{AGAIN}")
