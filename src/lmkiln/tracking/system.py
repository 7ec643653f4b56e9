"""The machine's load while a run trains, under the names that MLflow's own monitor gives it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlflow.system_metrics.metrics.base_metrics_monitor import BaseMetricsMonitor
from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.disk_monitor import DiskMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

from lmkiln.training.launcher import Listener

PREFIX = "system/"
FEWEST_SECONDS_BETWEEN = 15
# The gaps grow with the run, so that a week gives about a thousand readings.
GAP_AS_SHARE_OF_RUN = 0.005


@contextmanager
def reading_the_machine(listen: Listener, run_began: float) -> Iterator[None]:
    """Readings are points like any other, so an outage loses none. Their step is the second of the run."""
    ended, began = threading.Event(), time.monotonic()

    def keep_reading() -> None:
        monitors = [CPUMonitor(), DiskMonitor()]
        with suppress(RuntimeError):  # no NVIDIA GPU
            monitors.append(GPUMonitor())
        # The processor's load is measured from one reading to the next.
        _read(monitors)
        is_last = False
        while not is_last:
            is_last = ended.wait(max(FEWEST_SECONDS_BETWEEN, GAP_AS_SHARE_OF_RUN * (time.monotonic() - began)))
            listen({"kind": "point", "step": max(0, int(time.time() - run_began)), "values": _read(monitors)})

    thread = threading.Thread(target=keep_reading, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _read(monitors: list[BaseMetricsMonitor]) -> dict[str, float]:
    values: dict[str, float] = {}
    for monitor in monitors:
        monitor.collect_metrics()
        values |= {PREFIX + name: value for name, value in monitor.aggregate_metrics().items()}
        monitor.clear_metrics()
    return values
