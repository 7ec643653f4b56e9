"""Shows a training process's events as log lines and progress."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from lmkiln.progress import progress
from lmkiln.training.events import Event
from lmkiln.training.launcher import Listener

log = logging.getLogger(__name__)


@contextmanager
def watching(also: Listener) -> Iterator[Listener]:
    with progress("Training", 0, "steps") as work:

        def listen(event: Event) -> None:
            values = event.get("values", {})
            match event["kind"]:
                case "note":
                    log.info("%s", event["text"])
                case "start":
                    work.total, work.done = event["steps"], event["step"]
                case "pace":
                    work.estimate = event["seconds_left"]
                    work.advance(event["step"] - work.done)
                case "done":
                    work.done = event["counts"]["steps"]
                case "point" if "loss" in values:
                    work.detail = f"loss {values['loss']:.3f}"
                # A resumed run tells its history again before it starts.
                case "point" if work.total:
                    log.info("Step %s: held-out loss %.4f", f"{event['step']:,}", values["interim_holdout_loss"])
            also(event)

        yield listen
