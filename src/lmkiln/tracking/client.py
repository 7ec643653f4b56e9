"""The connection to MLflow, and links into its pages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient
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


def run_link(experiment_id: str, run_id: str) -> str:
    external = external_tracking_uri() or ""
    base = without_secrets(external.rstrip("/")) if external.startswith("http") else mlflow_ui()
    return f"{base}/#/experiments/{experiment_id}/runs/{run_id}/model-metrics?workflowType=machine_learning"
