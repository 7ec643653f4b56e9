"""Shows the data report in the log and in Prefect."""

import logging

from lmkiln.store.artifact import Artifact
from lmkiln.store.stage import is_looking_only
from lmkiln.tasks.download import Inputs

log = logging.getLogger(__name__)


def report_data(inputs: Inputs, documents: Artifact, tokenizer: Artifact, tokens: Artifact) -> str:
    """Gives it as Markdown, for MLflow."""
    if is_looking_only():
        return ""
    from prefect.artifacts import create_markdown_artifact

    from lmkiln.corpus.report import data_report, report_lines

    for line in report_lines(inputs.data, documents, tokenizer, tokens):
        log.info("  %s", line)
    report = data_report(inputs.data, documents, tokenizer, tokens)
    create_markdown_artifact(report, key="data-report")
    return report
