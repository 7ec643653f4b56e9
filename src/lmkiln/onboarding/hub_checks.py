"""Whether the Hub answers, and what the token may do there. Nothing is written."""

from collections.abc import Iterator

from huggingface_hub import HfApi, constants, get_session, get_token
from huggingface_hub.utils import build_hf_headers

from lmkiln.onboarding.finding import Finding
from lmkiln.publishing.access import check_metadata, find_repo, publishing_to
from lmkiln.recipe.schema import Publishing
from lmkiln.runtime.errors import root_cause
from lmkiln.sources.hub import ANSWER_WITHIN_SECONDS, LOG_IN, unreachable_errors

NEW_TOKEN = f"Make a token with write access on the Hub, then {LOG_IN}."
NETWORK = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE. Local data and cached models need no Hub."


def check_hub(settings: Publishing) -> Iterator[Finding]:
    try:
        # The client's own call takes no timeout, and asks nothing without a token.
        address = f"{constants.ENDPOINT}/api/whoami-v2"
        answer = get_session().get(address, headers=build_hf_headers(), timeout=ANSWER_WITHIN_SECONDS)
    except unreachable_errors() as error:
        yield _lacking(settings, f"{constants.ENDPOINT} is out of reach: {root_cause(error)}", NETWORK)
        return
    if answer.status_code not in (200, 401):
        yield _lacking(settings, f"{constants.ENDPOINT} answers with status {answer.status_code}", NETWORK)
    elif not get_token():
        yield _lacking(settings, "answers; with no token, only public repos can be read", NEW_TOKEN)
    elif answer.status_code == 401:
        yield Finding("hub", "problem", "does not accept the token", NEW_TOKEN)
    else:
        yield from _check_rights(answer.json(), settings)


def _check_rights(user: dict, settings: Publishing) -> Iterator[Finding]:
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        yield _lacking(settings, f"logged in as {user['name']}, with a token that cannot publish", NEW_TOKEN)
        return
    yield Finding("hub", "ok", f"logged in as {user['name']}")
    if settings.repo:
        owners = [each["name"].lower() for each in (user, *user.get("orgs", []))]
        with publishing_to(settings.repo):
            check_metadata(settings)
            yield _check_repo(settings.repo, settings, owners)


def _check_repo(repo: str, settings: Publishing, owners: list[str]) -> Finding:
    if head := find_repo(repo, settings):
        HfApi().auth_check(repo, write=True)
        return Finding("publish", "ok", f"{repo} is {'private' if head.private else 'public'}, and takes our commits")
    if repo.partition("/")[0].lower() in owners:
        return Finding("publish", "ok", f"{repo} is new; the first run will try to create it before it trains")
    fix = f"Begin publish.repo with one of {', '.join(owners)}."
    return Finding("publish", "problem", f"{repo} is not there, and its owner is not one of this token's", fix)


def _lacking(settings: Publishing, detail: str, fix: str) -> Finding:
    return Finding("hub", "problem" if settings.repo else "note", detail, fix)
