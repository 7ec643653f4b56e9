"""Settings that our dependencies read once, when they are imported."""

import os

from lmkiln.env_file import load_env_file

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
# torch's threads spin while they wait for each other. When a server takes one of their cores, the default of 300,000
# turns makes training many times slower.
SHARING_CORES = {"GOMP_SPINCOUNT": "3000"}
# Standard output is for results.
QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}


def configure_dependencies() -> None:
    load_env_file()
    for name, value in (NO_TELEMETRY | SHARING_CORES | QUIET).items():
        os.environ.setdefault(name, value)
