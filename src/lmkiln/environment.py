"""Settings that our dependencies read once, when they are imported."""

import os

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def quieten_dependencies() -> None:
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
