"""The reference and train steps, and the MLflow run that covers training and evaluation."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from lmkiln.data.tokens import TokenFiles
from lmkiln.pipeline.context import Context, step
from lmkiln.pipeline.evaluation import Evaluated, needs_reference
from lmkiln.pipeline.preparation import Inputs, Prepared
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.training import Execution
from lmkiln.recipe.yaml_text import format_yaml
from lmkiln.runtime.formatting import counted, spoken_duration
from lmkiln.runtime.redaction import redacted_values, without_secrets
from lmkiln.store.checksums import value_checksum
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed
from lmkiln.tokenizer.stages import TokenizerFiles
from lmkiln.training.checkpoint_store import forget_checkpoints
from lmkiln.training.launcher import Listener
from lmkiln.training.reference import ReferenceInputs, ReferenceScores, assist_reference, reference_scores
from lmkiln.training.save_requests import taking_save_requests
from lmkiln.training.stage import RuntimeOptions, TrainedWeights, TrainingInputs, assist_training

# MLflow takes over a second to import, which `plan` and `inspect` need not wait for.
if TYPE_CHECKING:
    from lmkiln.tracking.runs import Run, RunDescription

log = logging.getLogger(__name__)


class TrackedRun(ExitStack):
    """The MLflow run that `train` opens. It ends as the block does, so it covers the evaluation too.

    A finished run is a record. Weights that have one get another only if they are evaluated in another way.
    """

    def __init__(self, context: Context, name: str, data: Prepared) -> None:
        super().__init__()
        self.context, self.name, self.data = context, name, data
        self.run: Run | None = None

    def finished_weights(self, key: str, describe: Callable[[], "RunDescription"]) -> TrainedWeights | None:
        """Claims that key, and gives its weights if a run has finished with them."""
        from lmkiln.tracking.claims import Claim, close_abandoned_runs, holding

        close_abandoned_runs()
        self.claim, self.describe = Claim(self.name, key), describe
        self.enter_context(holding(self.claim))
        weights = self._finished() and open_store().find("train", key)
        return TrainedWeights.of(weights) if weights else None

    def recording(self, build: Callable[[Listener], TrainedWeights]) -> TrainedWeights:
        from lmkiln.tracking.claims import ending_as_the_block_does
        from lmkiln.tracking.client import run_link
        from lmkiln.tracking.curves import sending_curves
        from lmkiln.tracking.results import log_start

        self.enter_context(ending_as_the_block_does(self.claim))
        self.run = run = log_start(self.claim, self.describe())
        self._show(run)
        log.info("Review: %s", run_link(run))
        with sending_curves(run.info.run_id) as listen:
            weights = build(listen)
            for event in weights.history if weights.cached else []:
                listen(event)
        return weights

    def log_results(self, weights: TrainedWeights, result: Evaluated) -> None:
        if self.context.dry_run:
            return
        from lmkiln.tracking.results import log_evaluation

        if not self.run and (earlier := self._finished(result.key)):
            self._show(earlier)
            return
        if not self.run:
            self.recording(lambda _: replace(weights, cached=True))
        base = {"base_bits_per_byte": result.base_bits_per_byte}
        log_evaluation(
            self.name,
            self.run,
            weights,
            result.evaluation,
            result.metrics | base | result.breakdown(weights),
            result.key,
        )

    def _finished(self, evaluation: str | None = None) -> "Run | None":
        from lmkiln.tracking.client import connection
        from lmkiln.tracking.runs import finished_run

        with connection() as client:
            return finished_run(client, self.name, self.claim.key, evaluation)

    def _show(self, run: "Run") -> None:
        from lmkiln.tracking.client import run_link

        if self.context.orchestrator:
            self.context.orchestrator.show_link(run_link(run))


@step("reference", lambda scores: f"the base's scores of {counted(scores.train_rows + scores.holdout_rows, 'row')}")
def score_reference(tokens: TokenFiles, tokenizer: TokenizerFiles, inputs: Inputs, spec: Recipe) -> ReferenceScores:
    """Always of the recipe's base, also where a retraining goes on from the champion."""
    hashed = ReferenceInputs.of(tokens, tokenizer, inputs.model, spec)
    return reference_scores(*hashed, Unhashed(spec.train.part(Execution)))


def _build(hashed: TrainingInputs, spec: Recipe, listen: Listener) -> TrainedWeights:
    return hashed.stage(*hashed, Unhashed(RuntimeOptions(spec.train.part(Execution), spec.sampling, listen)))


def _find_weights(
    tokens: TokenFiles,
    tokenizer: TokenizerFiles,
    inputs: Inputs,
    reference: ReferenceScores | None,
    spec: Recipe,
    _: TrackedRun,
) -> TrainedWeights:
    return _build(TrainingInputs.of(tokens, tokenizer, inputs.model, spec, reference), spec, print)


def _describe_weights(weights: TrainedWeights) -> str:
    best = "" if weights.best_step == weights.steps else f"; step {weights.best_step:,} scored best"
    speed = f"{weights.examples_per_second:,.1f} examples and {weights.tokens_per_second:,.0f} tokens a second"
    return f"{counted(weights.steps, 'step')} in {spoken_duration(weights.train_seconds)}, {speed}{best}"


@step("train", _describe_weights, look_up=_find_weights)
def train(
    tokens: TokenFiles,
    tokenizer: TokenizerFiles,
    inputs: Inputs,
    reference: ReferenceScores | None,
    spec: Recipe,
    tracked: TrackedRun,
) -> TrainedWeights:
    hashed = TrainingInputs.of(tokens, tokenizer, inputs.model, spec, reference)
    if weights := tracked.finished_weights(hashed.key, partial(_describe_run, spec, inputs, tracked)):
        return weights
    with taking_save_requests(spec.name, hashed.key):
        weights = tracked.recording(partial(_build, hashed, spec))
    forget_checkpoints(hashed.key)
    return weights


def origin_tags(context: Context) -> dict[str, str]:
    from lmkiln.tracking.runs import code_tags

    return code_tags() | (context.orchestrator.origin_tags() if context.orchestrator else {}) | context.tags


def _describe_run(spec: Recipe, inputs: Inputs, tracked: TrackedRun) -> "RunDescription":
    from lmkiln.tracking.review import RECIPE_FILE, REPORT_FILE
    from lmkiln.tracking.runs import DataSet, RunDescription

    tokenizer, tokens = tracked.data.tokenizer, tracked.data.tokens
    recipe = redacted_values(spec.model_dump(mode="json", exclude_defaults=True))
    sources = {use: [getattr(each, use) for each in inputs.parts.values()] for use in ("data", "holdout")}
    found = {use: [each.checksum for each in some if each] for use, some in sources.items()}
    checksums = {use: some[0] if len(some) == 1 else value_checksum(some) for use, some in found.items() if some}
    made = {"pretrained": inputs.model, "tokenizer": tokenizer, "tokens": tokens}
    checksums |= {name: each.checksum for name, each in made.items() if each}
    counts = tokens.sizes | {"files": sum(len(each.files) for each in sources["data"])}
    tags = {f"checksum.{name}": each for name, each in checksums.items()} | (
        inputs.parent.tags if inputs.parent else {}
    )
    tags |= {f"data.{name}": f"{count:,}" for name, count in counts.items()}
    data_sets = [
        DataSet(
            use,
            [without_secrets(place) for place in redacted_values([places] if isinstance(places, str) else places)],
            source.checksum,
            {"files": len(source.files), "bytes": source.size},
        )
        for part, (data, holdout) in zip(spec.parts.values(), inputs.parts.values(), strict=True)
        for use, places, source in [
            ("training", part.data.source, data),
            ("evaluation", part.data.holdout.source, holdout),
        ]
        if source
    ]
    texts = {RECIPE_FILE: format_yaml(recipe), REPORT_FILE: tracked.data.report}
    return RunDescription(recipe, tags | origin_tags(tracked.context), texts, data_sets)


@dataclass(frozen=True)
class Assisted:
    steps: int
    cached: bool


@step("train", lambda result: f"{result.steps:,} steps; the first host evaluates and registers the model")
def assist(tokens: TokenFiles, tokenizer: TokenizerFiles, inputs: Inputs, spec: Recipe) -> Assisted:
    """On every host but the first, which lends its ranks, and neither keeps nor tracks anything."""
    options = RuntimeOptions(spec.train.part(Execution), spec.sampling, lambda event: None)
    reference = None
    if needs_reference(tokens, spec):
        reference = assist_reference(ReferenceInputs.of(tokens, tokenizer, inputs.model, spec), options.execution)
    return Assisted(*assist_training(TrainingInputs.of(tokens, tokenizer, inputs.model, spec, reference), options))
