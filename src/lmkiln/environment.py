"""Settings that our dependencies read once, when they are imported."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lmkiln.env_file import load_env_file
from lmkiln.errors import KilnError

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
    # A run reads it again, and then says what is wrong.
    with suppress(KilnError):
        load_env_file()
    for name, value in (NO_TELEMETRY | SHARING_CORES | QUIET).items():
        os.environ.setdefault(name, value)
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        _keep_loopback_from_the_proxy()


def _keep_loopback_from_the_proxy() -> None:
    """Prefect's and MLflow's clients would send it what is meant for our own servers."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    if direct != "*" and "127.0.0.1" not in direct.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{direct},127.0.0.1"))


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """By default the collector walks our large imports again and again while they load."""
    before = gc.get_threshold()
    gc.set_threshold(200_000, 20, 20)
    try:
        yield
    finally:
        gc.set_threshold(*before)
