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
from lmkiln.sources.urls import without_secrets

logging.getLogger("mlflow").setLevel(logging.ERROR)


@contextmanager
def connection() -> Iterator[MlflowClient]:
    uri = tracking_uri()
    try:
        with migration_lock():
            client = MlflowClient(uri, registry_uri=uri)
        yield client
    except MlflowException as error:
        raise KilnError(without_secrets(f"MLflow at {uri} failed: {error.message[:500]}")) from error


def run_link(run: Run) -> str:
    external = external_tracking_uri() or ""
    base = without_secrets(external.rstrip("/")) if external.startswith("http") else mlflow_ui()
    page = f"experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    return f"{base}/#/{page}/model-metrics?workflowType=machine_learning"
