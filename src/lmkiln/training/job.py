"""What the training process is asked to do, the plan that it makes, and the JSON lines in which it reports."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TextIO

from pydantic import BaseModel, Field

from lmkiln.recipe.model import Shape
from lmkiln.recipe.schema import Sampling
from lmkiln.recipe.training import Execution, TrainConfig

# The default context grows past these only to hold a longer example.
FINE_TUNING_CONTEXT = 1024
FROM_SCRATCH_CONTEXT = 2048

Event = dict[str, Any]
HISTORY = ("plan", "point", "samples")


class Job(BaseModel):
    key: str
    inputs: dict[str, str]  # checksums, by which pruning knows what a resumed run will need
    tokens: tuple[str, str]  # the artifact's stage and key
    tokenizer: Path
    initial_weights: Path | None
    shape: Shape
    train_config: TrainConfig
    execution: Execution
    sampling: Sampling
    out: Path
    # What an adapter names as its base.
    base_name: str = ""
    base_revision: str | None = None
    # The key of the reference's scores, for an objective that has one.
    reference: str | None = None
    # Such a job trains nothing, and gives those scores.
    scores_reference: bool = False
    # On every host but the first.
    assists: bool = False
    # How often memory has run out.
    halvings: int = 0

    @property
    def fine_tunes(self) -> bool:
        """Whether the defaults are the gentle ones for a model that has learned something already."""
        return self.initial_weights is not None


class Plan(BaseModel):
    """Every default and `auto` resolved. It is made once and stored, so a resumed run follows the same one."""

    format: Literal[1] = 1
    architecture: str
    depth: int
    config: dict[str, Any]
    context_length: int
    batch_size: int
    steps: int
    optimizer: Literal["adamw", "muon"]
    lr: float
    weight_decay: float
    warmup: int
    schedule: Literal["cosine", "linear", "wind_down"]
    precision: Literal["fp32", "bf16", "fp16"]
    evaluate_every: int
    objective: str = Field("next_token", exclude_if=lambda name: name == "next_token")
    beta: float | None = Field(None, exclude_if=lambda beta: beta is None)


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
