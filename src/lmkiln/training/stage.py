"""The train stage: from tokens and settings to the weights that scored best."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.data.tokens import TokenFiles, require_holdout
from lmkiln.models.files import fetch_model
from lmkiln.recipe.model import Shape
from lmkiln.recipe.schema import Recipe, Sampling
from lmkiln.recipe.training import Execution, TrainConfig
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Stage, Unhashed, stage
from lmkiln.training.hosts import wait_for_first_host
from lmkiln.training.job import FINE_TUNING_CONTEXT, FROM_SCRATCH_CONTEXT, Event, Job
from lmkiln.training.launcher import Listener, launch, watching
from lmkiln.training.reference import reference_scores

# The key of the reference's scores, since their bytes vary with the device. A run without any has nothing in its place.
Reference = str | Unhashed[None]
NO_REFERENCE = Unhashed(None)


@dataclass(frozen=True, kw_only=True)
class TrainedWeights(Artifact):
    plan: dict[str, Any]
    steps: int
    best_step: int
    train_seconds: float
    examples_per_second: float
    tokens_per_second: float
    history: list[Event]
    tokens_by_part: dict[str, int] = field(default_factory=dict)
    """Of a mix. In a replay, the parts are NAME:new and NAME:old."""

    def tokens_of(self, part: str) -> int:
        if not self.tokens_by_part:
            return round(self.tokens_per_second * self.train_seconds)
        return sum(count for name, count in self.tokens_by_part.items() if name.partition(":")[0] == part)

    @property
    def metrics(self) -> dict[str, float]:
        speeds = {"examples_per_second": self.examples_per_second, "tokens_per_second": self.tokens_per_second}
        return speeds | {"train_seconds": self.train_seconds}


class TrainingInputs(NamedTuple):
    """What decides the weights: the stage's hashed arguments."""

    tokens: TokenFiles
    tokenizer: Artifact
    pretrained: Repo | None
    model: Shape
    train: TrainConfig
    reference: Reference = NO_REFERENCE

    @classmethod
    def of(
        cls,
        tokens: TokenFiles,
        tokenizer: Artifact,
        pretrained: Repo | None,
        spec: Recipe,
        reference: Artifact | None = None,
    ) -> "TrainingInputs":
        settings = spec.model.part(Shape), spec.train.part(TrainConfig)
        return cls(tokens, tokenizer, pretrained, *settings, reference.key if reference else NO_REFERENCE)

    @property
    def stage(self) -> Stage[TrainedWeights]:
        """Version 3 trains long examples whole, and fp16 without skips. Other runs keep their key and checkpoints."""
        usual = FINE_TUNING_CONTEXT if self.pretrained else FROM_SCRATCH_CONTEXT
        grows = not self.model.context_length and self.tokens.prompted and self.tokens.longest["train"] - 1 > usual
        return replace(trained_weights, version=3) if grows or self.train.precision == "fp16" else trained_weights

    @property
    def key(self) -> str:
        return self.stage.key(*self)


@dataclass(frozen=True)
class RuntimeOptions:
    """What a run needs that cannot change its weights."""

    execution: Execution
    sampling: Sampling
    listen: Listener


@stage("train", version=2, result=TrainedWeights)
def trained_weights(
    tokens: TokenFiles,
    tokenizer: Artifact,
    pretrained: Repo | None,
    model: Shape,
    train: TrainConfig,
    reference: Reference,
    runtime: Unhashed[RuntimeOptions],
    *,
    out: Path,
) -> Counts:
    options = runtime.value
    job = _job(TrainingInputs(tokens, tokenizer, pretrained, model, train, reference), options, out)
    with watching(options.listen) as listen:
        return launch(job, listen)


def assist_training(inputs: TrainingInputs, options: RuntimeOptions) -> tuple[int, bool]:
    """Lends this host's ranks to the first host. Gives the steps, and whether they were trained before."""
    store = open_store()
    with store.scratch() as unused:
        job = _job(inputs, options, unused).model_copy(update={"assists": True})
        if built := wait_for_first_host(options.execution, lambda: store.find(trained_weights.name, job.key)):
            return TrainedWeights.of(built).steps, True
        with watching(options.listen) as listen:
            return launch(job, listen)["steps"], False


def _job(inputs: TrainingInputs, options: RuntimeOptions, out: Path) -> Job:
    tokens, tokenizer, pretrained, model, train, reference = inputs
    require_holdout(tokens)
    scores = open_store().find(reference_scores.name, reference) if isinstance(reference, str) else None
    needed = {"tokens": tokens, "tokenizer": tokenizer, "reference": scores}
    return Job(
        key=inputs.key,
        inputs={name: each.checksum for name, each in needed.items() if each},
        reference=scores.key if scores else None,
        tokens=(tokens.stage, tokens.key),
        tokenizer=tokenizer.path,
        initial_weights=fetch_model(pretrained) if pretrained else None,
        shape=model,
        train_config=train,
        execution=options.execution,
        sampling=options.sampling,
        out=out,
        base_name=(pretrained.name if pretrained.commit else Path(pretrained.name).name) if pretrained else "",
        base_revision=pretrained.commit if pretrained else None,
    )
