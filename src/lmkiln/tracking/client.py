"""The connection to MLflow, and links into its pages.

While MLflow does not answer, its client tries again for about four minutes. That must not look like a hang.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from mlflow.utils.uri import is_databricks_uri
from requests import HTTPError

from lmkiln.runtime.addresses import mlflow_ui
from lmkiln.runtime.errors import KilnError, root_cause
from lmkiln.runtime.redaction import without_secrets
from lmkiln.tracking.server import external_tracking_uri, migration_lock, tracking_uri

log = logging.getLogger(__name__)
DEFAULT_EXPERIMENT_ID = "0"
SWEEP_TAG = "lmkiln.sweep"
REVIEW_TAG, REVIEW_FILE = "lmkiln.review", "review.html"
SECONDS_WHEN_FAILING, SECONDS_WHEN_STOPPED = 100, 5
SECONDS_BETWEEN_NOTICES = 300


class WaitingNotice(logging.Filter):
    """For urllib3's logger: one line of ours in place of its warning at every retry."""

    due = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not (record.levelno == logging.WARNING and "/mlflow" in record.getMessage()):
            return True
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + SECONDS_BETWEEN_NOTICES
            log.warning("MLflow does not answer. Trying again; nothing is lost meanwhile.")
        return False


logging.getLogger("mlflow").setLevel(logging.ERROR)
logging.getLogger("urllib3.connectionpool").addFilter(WaitingNotice())


@contextmanager
def connection() -> Iterator[MlflowClient]:
    uri = tracking_uri()
    if is_databricks_uri(uri):
        raise KilnError(
            "MLFLOW_TRACKING_URI names Databricks, whose workspace registry has no aliases, and so no champion.\n"
            "Name an MLflow 3 server, or unset it to use the project's own."
        )
    try:
        with migration_lock():
            client = MlflowClient(uri, registry_uri=uri)
        yield client
    except (MlflowException, HTTPError) as error:
        raise KilnError(
            f"MLflow at {without_secrets(uri)} failed: {root_cause(error)[:500]}.\n"
            "Once it works, the same command goes on from here. MLFLOW_TRACKING_URI says which server is used."
        ) from error


def on_the_way_out(error: BaseException, action: Callable[[], None]) -> bool:
    """Tells MLflow something without hiding the error or holding a stop up. Says whether that worked."""
    done = threading.Event()

    def attempt() -> None:
        with suppress(Exception):
            action()
            done.set()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(SECONDS_WHEN_FAILING if isinstance(error, Exception) else SECONDS_WHEN_STOPPED)
    return done.is_set()


def require_mlflow_3(client: MlflowClient, experiment_id: str) -> None:
    """An older server tracks a run to its end, and only then cannot take the model."""
    try:
        client.search_logged_models([experiment_id], max_results=1)
    except MlflowException as error:
        if error.error_code != "ENDPOINT_NOT_FOUND":
            raise
        raise KilnError(
            f"MLflow at {without_secrets(client.tracking_uri)} is older than version 3, and cannot store the model.\n"
            "Upgrade that server, or unset MLFLOW_TRACKING_URI to use the project's own."
        ) from None


def find_experiment(client: MlflowClient, name: str) -> Experiment | None:
    """The one that holds a model's runs."""
    return client.get_experiment_by_name(name)


def all_pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    yield from (page := search(*arguments, **options))
    while page.token:
        yield from (page := search(*arguments, **options, page_token=page.token))


def unless_missing(get: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return get(*arguments)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def run_link(run: Run) -> str:
    external = external_tracking_uri() or ""
    base = without_secrets(external.rstrip("/")) if external.startswith("http") else mlflow_ui()
    return f"{base}/{run_route(run)}"


def run_route(run: Run) -> str:
    """Its review. A sweep's ranking is in the overview, and a run of an earlier release opens on its curves."""
    tags = run.data.tags
    tab = f"/artifacts/{REVIEW_FILE}" if REVIEW_TAG in tags else "" if SWEEP_TAG in tags else "/model-metrics"
    return f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}{tab}?workflowType=machine_learning"
