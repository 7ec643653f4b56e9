"""The reference stage: the base model's log-probability of each answer, so that training needs no second model."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lmkiln.data.tokens import TokenFiles, require_holdout
from lmkiln.models.files import fetch_model
from lmkiln.recipe.model import Lora, Shape
from lmkiln.recipe.schema import Recipe, Sampling
from lmkiln.recipe.training import Execution, TrainConfig
from lmkiln.sources.repos import Repo
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed, stage
from lmkiln.training.hosts import wait_for_first_host
from lmkiln.training.job import Job
from lmkiln.training.launcher import launch, watching
from lmkiln.training.objectives import choose_objective

PRECISIONS = ("precision", "weight_precision")
# They decide which examples a run of less than an epoch comes to.
HORIZON = ("epochs", "steps", "minutes", "batch_size", "seed")


@dataclass(frozen=True, kw_only=True)
class ReferenceScores(Artifact):
    """Each split's file has a row for each example: its answer's score, and that of another's. NaN if not needed."""

    train_rows: int
    holdout_rows: int


class ReferenceInputs(NamedTuple):
    """What decides the scores. No rate and no beta is among it, so a sweep over those computes them once."""

    tokens: TokenFiles
    tokenizer: Artifact
    pretrained: Repo
    model: Shape
    train: TrainConfig

    @classmethod
    def of(cls, tokens: TokenFiles, tokenizer: Artifact, base: Repo | None, spec: Recipe) -> "ReferenceInputs":
        train, objective = spec.train, choose_objective(spec.train, tokens.feedback, has_base=bool(base))
        assert base
        may_stop_early = train.steps or train.minutes or (train.epochs or 1) < 1
        settings = {name: getattr(train, name) for name in PRECISIONS + (HORIZON if may_stop_early else ())}
        # An adapter starts as nothing, whatever its rank. With one, the base is loaded as training will load it.
        lora = spec.model.lora and Lora(rank=1, targets=spec.model.lora.targets)
        shape = spec.model.part(Shape).model_copy(update={"lora": lora})
        return cls(tokens, tokenizer, base, shape, TrainConfig(objective=objective, **settings))

    @property
    def key(self) -> str:
        return reference_scores.key(*self)


@stage("reference", version=1, result=ReferenceScores)
def reference_scores(
    tokens: TokenFiles,
    tokenizer: Artifact,
    pretrained: Repo,
    model: Shape,
    train: TrainConfig,
    execution: Unhashed[Execution],
    *,
    out: Path,
) -> Counts:
    return _score(_job(ReferenceInputs(tokens, tokenizer, pretrained, model, train), execution.value, out))


def assist_reference(inputs: ReferenceInputs, execution: Execution) -> Artifact:
    """Lends this host's ranks to the first host, and waits until that has stored the scores."""
    store = open_store()

    def find() -> Artifact | None:
        return store.find(reference_scores.name, inputs.key)

    if found := wait_for_first_host(execution, find):
        return found
    with store.scratch() as unused:
        _score(_job(inputs, execution, unused).model_copy(update={"assists": True}))
    # The first host's port may still be open for the work that is done.
    while not (found := wait_for_first_host(execution, find)):
        time.sleep(1)
    return found


def _score(job: Job) -> Counts:
    with watching(lambda event: None, "Scoring the reference", "rows") as listen:
        return launch(job, listen)


def _job(inputs: ReferenceInputs, execution: Execution, out: Path) -> Job:
    require_holdout(inputs.tokens)
    return Job(
        key=inputs.key,
        inputs={},
        tokens=(inputs.tokens.stage, inputs.tokens.key),
        tokenizer=inputs.tokenizer.path,
        initial_weights=fetch_model(inputs.pretrained),
        shape=inputs.model,
        train_config=inputs.train,
        execution=execution,
        sampling=Sampling(),
        out=out,
        scores_reference=True,
    )
