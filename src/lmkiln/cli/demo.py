"""The demo: a whole run through a real server and worker."""

import logging

from lmkiln.cli.services import MlflowPort, PrefectPort

log = logging.getLogger(__name__)


def demo(prefect_port: PrefectPort = None, mlflow_port: MlflowPort = None) -> None:
    """Start the services, run train-lm/demo through the worker, show the result, and stop what was started."""
    from lmkiln.services import control

    log.info("Starting the Prefect server, a worker and MLflow.")
    started = control.up(prefect_port, mlflow_port)
    try:
        from lmkiln.flows.demo import demo_text

        text = demo_text()
    finally:
        control.down(started)
    print(text)
