"""The train stage: from tokens and settings to the weights that scored best."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lmkiln.models.files import fetch_model
from lmkiln.recipe.model import Shape
from lmkiln.recipe.sampling import Sampling
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.training import Execution, Learning
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.keys import Unhashed
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Stage, stage
from lmkiln.training.hosts import wait_for_first_host
from lmkiln.training.job import FINE_TUNING_CONTEXT, FROM_SCRATCH_CONTEXT, Job
from lmkiln.training.launcher import Listener, launch
from lmkiln.training.watching import watching


class TrainingInputs(NamedTuple):
    """What decides the weights: the stage's hashed arguments."""

    tokens: Artifact
    tokenizer: Artifact
    pretrained: Repo | None
    model: Shape
    train: Learning

    @classmethod
    def of(cls, tokens: Artifact, tokenizer: Artifact, pretrained: Repo | None, spec: Recipe) -> "TrainingInputs":
        return cls(tokens, tokenizer, pretrained, spec.model.part(Shape), spec.train.part(Learning))

    @property
    def stage(self) -> Stage:
        """Version 3 trains long examples whole, and fp16 without skips. Other runs keep their key and checkpoints."""
        usual, counts = FINE_TUNING_CONTEXT if self.pretrained else FROM_SCRATCH_CONTEXT, self.tokens.counts
        grows = not self.model.context_length and counts["prompted"] and counts["longest"]["train"] - 1 > usual
        return replace(trained_weights, version=3) if grows or self.train.precision == "fp16" else trained_weights

    @property
    def key(self) -> str:
        return self.stage.key(*self)


@dataclass(frozen=True)
class Surroundings:
    """What a run needs that cannot change its weights."""

    execution: Execution
    sampling: Sampling
    listen: Listener


@stage("train", version=2)
def trained_weights(
    tokens: Artifact,
    tokenizer: Artifact,
    pretrained: Repo | None,
    model: Shape,
    train: Learning,
    surroundings: Unhashed[Surroundings],
    *,
    out: Path,
) -> Counts:
    around = surroundings.value
    job = _job(TrainingInputs(tokens, tokenizer, pretrained, model, train), around, out)
    with watching(around.listen) as listen:
        return launch(job, listen)


def assist_training(inputs: TrainingInputs, around: Surroundings) -> tuple[Counts, bool]:
    """Lends this host's ranks to the first host. Gives the stage's counts, and whether it was built before."""
    store = open_store()
    with store.scratch() as unused:
        job = _job(inputs, around, unused).model_copy(update={"assists": True})
        if built := wait_for_first_host(around.execution, lambda: store.find(trained_weights.name, job.key)):
            return built.counts, True
        with watching(around.listen) as listen:
            return launch(job, listen), False


def _job(inputs: TrainingInputs, around: Surroundings, out: Path) -> Job:
    from lmkiln.corpus.tokens import require_holdout

    tokens, tokenizer, pretrained, model, train = inputs
    require_holdout(tokens)
    return Job(
        key=inputs.key,
        inputs={"tokens": tokens.checksum, "tokenizer": tokenizer.checksum},
        tokens=(tokens.stage, tokens.key),
        tokenizer=tokenizer.path,
        pretrained=fetch_model(pretrained) if pretrained else None,
        shape=model,
        learning=train,
        execution=around.execution,
        sampling=around.sampling,
        out=out,
        base_name=(pretrained.name if pretrained.commit else Path(pretrained.name).name) if pretrained else "",
        base_revision=pretrained.commit if pretrained else None,
    )
