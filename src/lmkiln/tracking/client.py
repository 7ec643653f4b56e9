"""The connection to MLflow, and links into its pages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from lmkiln.errors import KilnError
from lmkiln.services.addresses import mlflow_ui
from lmkiln.services.mlflow_server import external_tracking_uri, migration_lock, tracking_uri
from lmkiln.sources.urls import root_cause, without_secrets
from lmkiln.tracking.outages import WaitingNotice

logging.getLogger("mlflow").setLevel(logging.ERROR)
logging.getLogger("urllib3.connectionpool").addFilter(WaitingNotice())


@contextmanager
def connection() -> Iterator[MlflowClient]:
    uri = tracking_uri()
    try:
        with migration_lock():
            client = MlflowClient(uri, registry_uri=uri)
        yield client
    except MlflowException as error:
        raise KilnError(
            f"MLflow at {without_secrets(uri)} failed: {root_cause(error)[:500]}.\n"
            "Once it works, the same command goes on from here. MLFLOW_TRACKING_URI says which server is used."
        ) from error


def run_link(run: Run) -> str:
    external = external_tracking_uri() or ""
    base = without_secrets(external.rstrip("/")) if external.startswith("http") else mlflow_ui()
    page = f"experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    return f"{base}/#/{page}/model-metrics?workflowType=machine_learning"
