"""Sends a run's history to MLflow. Only what lies past MLflow's last step is sent, so no point is ever doubled."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient
from mlflow.entities import Metric

from lmkiln.tracking.runs import log_parameters
from lmkiln.training.events import HISTORY, Event
from lmkiln.training.launcher import Listener

log = logging.getLogger(__name__)
SECONDS_BETWEEN_SENDS = 3
METRICS_PER_REQUEST = 1000


class Curves:
    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self.client, self.run_id = client, run_id
        self.unsent: list[tuple[int, Event]] = []
        self.last_steps: dict[str, int] | None = None

    def add(self, event: Event) -> None:
        if event["kind"] in HISTORY:
            self.unsent.append((int(time.time() * 1000), event))

    def send(self) -> None:
        taken = self.unsent[:]
        # After a failure, nobody knows how much arrived: ask again.
        last_steps, self.last_steps = self.last_steps or self._ask_last_steps(), None
        metrics = []
        for millisecond, event in taken:
            if event["kind"] == "point":
                new = {
                    name: value for name, value in event["values"].items() if event["step"] > last_steps.get(name, -1)
                }
                metrics += [Metric(name, value, millisecond, event["step"]) for name, value in new.items()]
                last_steps |= dict.fromkeys(new, event["step"])
            elif event["kind"] == "plan":
                log_parameters(self.client, self.run_id, {"plan": event["values"]})
            else:
                self.client.log_text(
                    self.run_id, "\n\n".join(event["texts"]), f"interim_samples/step-{event['step']:07d}.txt"
                )
        for start in range(0, len(metrics), METRICS_PER_REQUEST):
            self.client.log_batch(self.run_id, metrics[start : start + METRICS_PER_REQUEST])
        self.last_steps = last_steps
        del self.unsent[: len(taken)]

    def _ask_last_steps(self) -> dict[str, int]:
        names = self.client.get_run(self.run_id).data.metrics
        return {name: max(point.step for point in self.client.get_metric_history(self.run_id, name)) for name in names}


@contextmanager
def sending_curves(client: MlflowClient, run_id: str) -> Iterator[Listener]:
    """Sends from a thread, so that a slow or absent server never holds training up."""
    curves, ended = Curves(client, run_id), threading.Event()

    def keep_sending() -> None:
        while not ended.wait(SECONDS_BETWEEN_SENDS):
            try:
                curves.send()
            except Exception as error:  # whatever it was, the points wait for the next turn
                log.warning("MLflow took no points (%s). They are kept for the next try.", type(error).__name__)

    thread = threading.Thread(target=keep_sending, daemon=True)
    thread.start()
    try:
        yield curves.add
    finally:
        ended.set()
        thread.join()
        curves.send()
