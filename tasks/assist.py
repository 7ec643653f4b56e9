"""The train task of every host but the first. It lends its ranks, and neither keeps nor tracks anything."""

from dataclasses import dataclass

from lmkiln.recipe.model import Shape
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.training import Execution, Learning
from lmkiln.store.artifact import Artifact
from lmkiln.tasks.download import Inputs
from lmkiln.tasks.stage_task import stage_task
from lmkiln.training.stage import Surroundings, assist_training, trained_weights


@dataclass(frozen=True)
class Assisted:
    steps: int
    cached: bool


@stage_task("train", lambda result: f"{result.steps:,} steps; the first host evaluates and registers the model")
def assist(tokens: Artifact, tokenizer: Artifact, inputs: Inputs, spec: Recipe) -> Assisted:
    hashed = (tokens, tokenizer, inputs.model, spec.model.part(Shape), spec.train.part(Learning))
    around = Surroundings(trained_weights.key(*hashed), spec.train.part(Execution), spec.sampling, lambda event: None)
    counts, cached = assist_training(*hashed, around)
    return Assisted(counts["steps"], cached)
