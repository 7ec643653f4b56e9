"""Sends a run's history and the machine's load to MLflow while it trains.

Only what lies past MLflow's last step is sent, so no point is ever doubled.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from mlflow import MlflowClient
from mlflow.entities import Metric
from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

from lmkiln.runtime.errors import KilnError, first_line
from lmkiln.tracking.client import connection, on_the_way_out
from lmkiln.tracking.review import show_progress
from lmkiln.tracking.runs import log_parameters
from lmkiln.training.job import HISTORY, Event
from lmkiln.training.launcher import Listener

log = logging.getLogger(__name__)
# Each request takes processor time from training, and people watch only the start closely.
FEWEST_SECONDS_BETWEEN, MOST_SECONDS_BETWEEN = 3, 30
GAP_AS_SHARE_OF_RUN = 0.5
SECONDS_FOR_A_SEND = 2
SECONDS_BETWEEN_READINGS = 15
# The review is drawn again when the run is older by this factor and these seconds.
PLOT_FACTOR, SECONDS_BETWEEN_PLOTS = 1.1, 30


@dataclass
class Curves:
    run_id: str
    unsent: list[tuple[int, Event]]
    last_steps: dict[str, int] | None = None
    history: list[Event] = field(default_factory=list)

    def add(self, event: Event) -> None:
        if event["kind"] in HISTORY:
            self.unsent.append((int(time.time() * 1000), event))
            self.history.append(event)

    def plot(self) -> None:
        with connection() as client:
            show_progress(client, client.get_run(self.run_id), self.history[:])

    def send(self) -> None:
        if taken := self.unsent[:]:
            # Each time anew: when the project's own server has stopped, its database takes the points.
            with connection() as client:
                self._send(client, taken)
            del self.unsent[: len(taken)]

    def _send(self, client: MlflowClient, events: list[tuple[int, Event]]) -> None:
        # After a failure, nobody knows how much arrived: ask again.
        last_steps, self.last_steps = self.last_steps or self._ask_last_steps(client), None
        metrics = []
        for millisecond, event in events:
            if event["kind"] == "point":
                step = event["step"]
                new = {name: value for name, value in event["values"].items() if step > last_steps.get(name, -1)}
                metrics += [Metric(name, value, millisecond, step) for name, value in new.items()]
                last_steps |= dict.fromkeys(new, step)
            elif event["kind"] == "plan":
                log_parameters(client, self.run_id, {"plan": event["values"]})
            else:
                file = f"interim_samples/step-{event['step']:07d}.txt"
                client.log_text(self.run_id, "\n\n".join(event["texts"]), file)
        client.log_batch(self.run_id, metrics)
        self.last_steps = last_steps

    def _ask_last_steps(self, client: MlflowClient) -> dict[str, int]:
        names = [name for name in client.get_run(self.run_id).data.metrics if not name.startswith("system/")]
        return {name: max(point.step for point in client.get_metric_history(self.run_id, name)) for name in names}


@contextmanager
def sending_curves(run_id: str) -> Iterator[Listener]:
    """Sends from a thread, so that a slow or absent server never holds training up."""
    curves, ended = Curves(run_id, []), threading.Event()
    thread = threading.Thread(target=_keep_sending, args=(curves, ended), daemon=True)
    thread.start()
    threading.Thread(target=_monitor_system, args=(run_id, ended), daemon=True).start()

    def send_the_rest() -> None:
        ended.set()
        thread.join(SECONDS_FOR_A_SEND)
        # After an outage it may sleep for minutes before its next try. MLflow keeps points that are alike only once.
        (Curves(run_id, curves.unsent[:]) if thread.is_alive() else curves).send()

    try:
        yield curves.add
    except BaseException as error:
        on_the_way_out(error, send_the_rest)
        raise
    send_the_rest()


def _keep_sending(curves: Curves, ended: threading.Event) -> None:
    began, plotted, was_failing = time.monotonic(), 0.0, False
    while not ended.wait(_gap(time.monotonic() - began)):
        try:
            curves.send()
            if (age := time.monotonic() - began) >= PLOT_FACTOR * plotted + SECONDS_BETWEEN_PLOTS:
                plotted = age
                curves.plot()
            was_failing = False
        except Exception as error:  # whatever it was, the points wait for the next turn
            if not was_failing:
                log.warning("Training goes on, and its points are kept. %s", first_line(error))
            was_failing = True


def _monitor_system(run_id: str, ended: threading.Event) -> None:
    """In a thread that nobody waits for, since MLflow's monitor waits for the server when it starts and stops."""
    with suppress(KilnError), connection() as client:
        uri = client.tracking_uri
        monitor = SystemMetricsMonitor(run_id, SECONDS_BETWEEN_READINGS, resume_logging=True, tracking_uri=uri)
        monitor.start()
        ended.wait()
        monitor.finish()


def _gap(age: float) -> float:
    return min(MOST_SECONDS_BETWEEN, max(FEWEST_SECONDS_BETWEEN, GAP_AS_SHARE_OF_RUN * age))
