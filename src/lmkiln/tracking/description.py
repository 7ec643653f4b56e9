"""The description of a run or a version: a headline in Markdown, beside whatever a person has written there."""

import re
from collections.abc import Iterable, Sequence

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag
from mlflow.entities.model_registry import ModelVersion
from mlflow.utils.validation import MAX_TAG_VAL_LENGTH

from lmkiln.evaluation.summary_text import score_line
from lmkiln.runtime.formatting import printable, shortened
from lmkiln.tracking.client import REVIEW_TAG, run_route
from lmkiln.tracking.review import SCORE, Headline, replace_headline

NOTE_TAG = "mlflow.note.content"
# What we wrote last. All else in the description is a person's.
OWN_TEXT_TAG = "lmkiln.description"
FLOW_RUN_TAG = "prefect.flow_run_url"
SENTENCE_CHARACTERS = 2000
VERSION_CHARACTERS = 5000
MARKUP = re.compile(r"[\\`*\[\]<>|&~@]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=\S)|(?<=www)\.|\.(?=\.\.)")
# For runs that were described before there was that tag.
UNTAGGED_HEADLINE = re.compile(r"\*\*(Training|Failed|Killed|Evaluated|Promoted|Rejected|Rank \d+ of \d+)\.\*\*.*|")


def describe_run(
    client: MlflowClient, run_id: str, headline: Headline, tags: dict[str, str] | None = None, body: str = ""
) -> None:
    """`tags` arrive together with it. The run is read anew, since a person may have written meanwhile."""
    run = client.get_run(run_id)
    own = f"{_markdown(headline)} {_facts(run)}\n\n{body}".strip()
    note, own = _merged(run.data.tags.get(NOTE_TAG, ""), run.data.tags, own, MAX_TAG_VAL_LENGTH)
    tags = (tags or {}) | {NOTE_TAG: note, OWN_TEXT_TAG: own}
    client.log_batch(run_id, tags=[RunTag(name, value) for name, value in tags.items()])
    if REVIEW_TAG in run.data.tags:
        replace_headline(client, run, headline)


def describe_version(client: MlflowClient, version: ModelVersion, headline: Headline) -> None:
    version = client.get_model_version(version.name, version.version)
    facts = _facts(client.get_run(version.run_id)) if version.run_id else ""
    own = f"{_markdown(headline)} {facts}".strip()
    note, own = _merged(version.description or "", version.tags, own, VERSION_CHARACTERS)
    client.update_model_version(version.name, version.version, note)
    client.set_model_version_tag(version.name, version.version, OWN_TEXT_TAG, own)


def _merged(note: str, tags: dict[str, str], own: str, most: int) -> tuple[str, str]:
    """The new description, and our part of it. That gives way if there is no room, and stays if it was edited."""
    untagged = UNTAGGED_HEADLINE.match(note)
    last = tags.get(OWN_TEXT_TAG, untagged[0] if untagged else "")
    before, _, after = note.partition(last) if last and last in note else ("", "", note and f"\n\n{note}")
    if len(own) > (room := most - len(before + after)):
        # Cut within a line, a table or a link would break.
        own = own[: max(room, 0)].rpartition("\n")[0].rstrip()
    return (before + own + after if own else note), own or last


def _markdown(headline: Headline) -> str:
    return f"**{headline.state}.** {shortened(as_text(headline.sentence), SENTENCE_CHARACTERS)}".strip()


def _facts(run: Run) -> str:
    """Its score, and links. Those within MLflow name no server, so they hold when it moves."""
    score = f"{score_line(run.data.metrics)}. " if SCORE in run.data.metrics else ""
    pages = {"Review": run_route(run)} if REVIEW_TAG in run.data.tags else {}
    pages["Prefect run"] = run.data.tags.get(FLOW_RUN_TAG, "")
    return score + " · ".join(f"[{title}]({page})" for title, page in pages.items() if page)


def as_text(text: str) -> str:
    """As character references, since MLflow's renderer obeys a backslash before only some characters."""
    text = text.encode(errors="backslashreplace").decode()
    return MARKUP.sub(lambda found: f"&#{ord(found[0])};", printable(" ".join(text.split())))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown. MLflow draws neither borders nor padding, so an empty column goes between each two."""
    lines = [f"| {' |&emsp;| '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "| --- " * (2 * len(header) - 1) + "|", *lines[1:]])
