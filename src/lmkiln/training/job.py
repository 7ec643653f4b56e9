"""What the training process is asked to do, and the plan that it makes of that."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from lmkiln.recipe.model import Shape
from lmkiln.recipe.sampling import Sampling
from lmkiln.recipe.training import Execution, Learning

# The default context grows past these only to hold a longer example.
FINE_TUNING_CONTEXT = 1024
FROM_SCRATCH_CONTEXT = 2048


class Job(BaseModel):
    key: str
    inputs: dict[str, str]  # checksums, by which pruning knows what a resumed run will need
    tokens: tuple[str, str]  # the artifact's stage and key
    tokenizer: Path
    pretrained: Path | None
    shape: Shape
    learning: Learning
    execution: Execution
    sampling: Sampling
    out: Path
    # What an adapter names as its base.
    base_name: str = ""
    base_revision: str | None = None
    # On every host but the first.
    assists: bool = False
    # How often memory has run out.
    halvings: int = 0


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
