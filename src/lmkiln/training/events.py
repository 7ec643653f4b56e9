"""The training process reports in lines of JSON.

`plan`, `point` and `samples` events are the run's history: they lie in every checkpoint, and a resumed run tells them
again, so whoever listens can catch up from any moment. `note`, `pace` and `error` are for whoever watches now.
"""

import json
from dataclasses import dataclass, field
from typing import Any, TextIO

Event = dict[str, Any]
HISTORY = ("plan", "point", "samples")


@dataclass
class Events:
    channel: TextIO | None
    history: list[Event] = field(default_factory=list)

    def emit(self, kind: str, **values: Any) -> None:
        event = {"kind": kind, **values}
        if kind in HISTORY:
            self.history.append(event)
        if self.channel:
            print(json.dumps(event), file=self.channel, flush=True)

    def note(self, text: str) -> None:
        self.emit("note", text=text)
