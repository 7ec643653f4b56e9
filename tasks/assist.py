"""The train task of every host but the first. It lends its ranks, and neither keeps nor tracks anything."""

from dataclasses import dataclass

from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.training import Execution
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.stage_task import stage_task
from lmkiln.training.stage import Surroundings, TrainingInputs, assist_training


@dataclass(frozen=True)
class Assisted:
    steps: int
    cached: bool


@stage_task("train", lambda result: f"{result.steps:,} steps; the first host evaluates and registers the model")
def assist(tokens: Artifact, tokenizer: Artifact, inputs: Inputs, spec: Recipe) -> Assisted:
    around = Surroundings(spec.train.part(Execution), spec.sampling, lambda event: None)
    counts, cached = assist_training(TrainingInputs.of(tokens, tokenizer, inputs.model, spec), around)
    return Assisted(counts["steps"], cached)
