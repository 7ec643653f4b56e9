"""The connection to MLflow, and links into its pages."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from requests import HTTPError

from lmkiln.errors import KilnError, root_cause
from lmkiln.redaction import without_secrets
from lmkiln.services.addresses import mlflow_ui
from lmkiln.services.mlflow_server import external_tracking_uri, migration_lock, tracking_uri
from lmkiln.tracking.outages import WaitingNotice

SWEEP_TAG = "lmkiln.sweep"
logging.getLogger("mlflow").setLevel(logging.ERROR)
logging.getLogger("urllib3.connectionpool").addFilter(WaitingNotice())


@contextmanager
def connection() -> Iterator[MlflowClient]:
    uri = tracking_uri()
    try:
        with migration_lock():
            client = MlflowClient(uri, registry_uri=uri)
        yield client
    except (MlflowException, HTTPError) as error:
        raise KilnError(
            f"MLflow at {without_secrets(uri)} failed: {root_cause(error)[:500]}.\n"
            "Once it works, the same command goes on from here. MLFLOW_TRACKING_URI says which server is used."
        ) from error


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
    page = f"experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    # A sweep has no curves of its own, and its ranking is in the overview.
    tab = "" if SWEEP_TAG in run.data.tags else "/model-metrics"
    return f"{base}/#/{page}{tab}?workflowType=machine_learning"
