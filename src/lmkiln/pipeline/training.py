"""The reference, train and evaluate steps, and the MLflow run that covers the last two."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from lmkiln.data.documents import Documents
from lmkiln.data.fingerprints import Fingerprint
from lmkiln.data.holdout import HeldOut, HoldoutSample, holdout_sample, sample_rows
from lmkiln.data.rereading import Corpus
from lmkiln.data.tokens import TokenFiles
from lmkiln.evaluation.comparison import as_scores
from lmkiln.evaluation.preferences import Preferences
from lmkiln.evaluation.stage import Evaluation, evaluated, evaluated_base
from lmkiln.evaluation.summary_text import bits_line
from lmkiln.models.export import ExportedModel, exported_model
from lmkiln.pipeline.context import Context, Unbuilt, step
from lmkiln.pipeline.data_records import corpus_with, trained_on
from lmkiln.pipeline.preparation import Inputs
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.training import Execution
from lmkiln.recipe.yaml_text import format_yaml
from lmkiln.runtime.formatting import counted, spoken_duration
from lmkiln.runtime.redaction import redacted_values, without_secrets
from lmkiln.sources.repos import Repo
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed
from lmkiln.tokenizer.stages import TokenizerFiles
from lmkiln.training.checkpoint_store import forget_checkpoints
from lmkiln.training.launcher import Listener
from lmkiln.training.objectives import NEXT_TOKEN, choose_objective
from lmkiln.training.reference import ReferenceInputs, ReferenceScores, assist_reference, reference_scores
from lmkiln.training.save_requests import taking_save_requests
from lmkiln.training.stage import RuntimeOptions, TrainedWeights, TrainingInputs, assist_training

# MLflow takes over a second to import, which `plan` and `inspect` need not wait for.
if TYPE_CHECKING:
    from lmkiln.tracking.runs import Run, RunDescription

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluated:
    model: ExportedModel
    evaluation: Evaluation
    base: Evaluation | None
    corpus: Corpus
    sample: HoldoutSample
    ancestors: Fingerprint
    """What its initial weights were trained on."""
    tokens: TokenFiles
    learned_preferences: bool

    @property
    def base_bits_per_byte(self) -> float | None:
        return self.base.holdout_bits_per_byte if self.base else None

    @cached_property
    def preferences(self) -> Preferences | None:
        if not (self.learned_preferences and self.base):
            return None
        return Preferences.of(sample_rows(self.sample), as_scores(self.evaluation.scores), as_scores(self.base.scores))

    @property
    def metrics(self) -> dict[str, float]:
        return self.evaluation.metrics | (self.preferences.metrics if self.preferences else {})

    @property
    def cached(self) -> bool:
        return self.model.cached and self.evaluation.cached


class TrackedRun(ExitStack):
    """The MLflow run that `train` opens. It ends as the block does, so it covers the evaluation too.

    A finished run is a record. Weights that have one get another only if they are evaluated in another way.
    """

    def __init__(self, context: Context, name: str, data_report: str) -> None:
        super().__init__()
        self.context, self.name, self.data_report = context, name, data_report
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

        if not self.run and (earlier := self._finished(result.evaluation.key)):
            self._show(earlier)
            return
        if not self.run:
            self.recording(lambda _: replace(weights, cached=True))
        base = {"base_bits_per_byte": result.base.holdout_bits_per_byte} if result.base else {}
        log_evaluation(self.name, self.run, weights, result.evaluation, result.metrics | base)

    def _finished(self, evaluation: str | None = None) -> "Run | None":
        from lmkiln.tracking.client import connection
        from lmkiln.tracking.runs import finished_run

        with connection() as client:
            return finished_run(client, self.name, self.claim.key, evaluation)

    def _show(self, run: "Run") -> None:
        from lmkiln.tracking.client import run_link

        if self.context.orchestrator:
            self.context.orchestrator.show_link(run_link(run))


def needs_reference(tokens: TokenFiles | Unbuilt, spec: Recipe) -> bool:
    """Stops the run if the objective does not fit the data. Before the data is read, only the recipe can tell."""
    if isinstance(tokens, Unbuilt):
        return spec.train.objective not in (None, NEXT_TOKEN)
    return choose_objective(spec.train, tokens.feedback, has_base=bool(spec.model.pretrained)) != NEXT_TOKEN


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
    if weights := tracked.finished_weights(
        hashed.key, partial(_describe_run, spec, inputs, tokenizer, tokens, tracked)
    ):
        return weights
    with taking_save_requests(spec.name, hashed.key):
        weights = tracked.recording(partial(_build, hashed, spec))
    forget_checkpoints(hashed.key)
    return weights


def origin_tags(context: Context) -> dict[str, str]:
    from lmkiln.tracking.runs import code_tags

    return code_tags() | (context.orchestrator.origin_tags() if context.orchestrator else {}) | context.tags


def _describe_run(
    spec: Recipe, inputs: Inputs, tokenizer: TokenizerFiles, tokens: TokenFiles, tracked: TrackedRun
) -> "RunDescription":
    from lmkiln.tracking.review import RECIPE_FILE, REPORT_FILE
    from lmkiln.tracking.runs import DataSet, RunDescription

    recipe = redacted_values(spec.model_dump(mode="json", exclude_defaults=True))
    by_name = {"data": inputs.data, "holdout": inputs.holdout, "pretrained": inputs.model}
    checksums = {f"checksum.{name}": found.checksum for name, found in by_name.items() if found}
    checksums |= {"checksum.tokenizer": tokenizer.checksum, "checksum.tokens": tokens.checksum}
    sizes = {f"data.{name}": f"{count:,}" for name, count in (tokens.sizes | {"files": len(inputs.data.files)}).items()}
    splits = [("training", spec.data.source, inputs.data), ("evaluation", spec.data.holdout.source, inputs.holdout)]
    data_sets = [
        DataSet(
            use,
            [without_secrets(place) for place in redacted_values([places] if isinstance(places, str) else places)],
            source.checksum,
            {"files": len(source.files), "bytes": source.size},
        )
        for use, places, source in splits
        if source
    ]
    texts = {RECIPE_FILE: format_yaml(recipe), REPORT_FILE: tracked.data_report}
    return RunDescription(recipe, checksums | sizes | origin_tags(tracked.context), texts, data_sets)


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


def _describe_evaluation(result: Evaluated) -> str:
    base = f", its base {result.base_bits_per_byte:.4f}" if result.base_bits_per_byte else ""
    share = result.sample.seen_bytes / result.sample.bytes
    seen = f"; {share:.0%} of the holdout was trained on too, and is not scored" if share >= 0.005 else ""
    return f"held-out loss {result.evaluation.holdout_loss:.4f}, {bits_line(result.evaluation.counts)}{base}{seen}"


@step("evaluate", _describe_evaluation)
def evaluate(
    weights: TrainedWeights,
    documents: Documents,
    tokenizer: TokenizerFiles,
    tokens: TokenFiles,
    inputs: Inputs,
    start: Repo | None,
    spec: Recipe,
) -> Evaluated:
    """Exports the model, then scores and samples what was exported. `start` is the model that training began with."""
    model, device = exported_model(weights, tokenizer, tokens, spec.sampling, start), Unhashed(spec.train.device)
    held_out = HeldOut(documents, spec.prompt, spec.data.min_unique_tokens, tokenizer)
    corpus = corpus_with(held_out, inputs, spec)
    ancestors = trained_on(start, corpus) if start else Fingerprint()
    if not (sample := holdout_sample(held_out, ancestors)).rows and start:
        log.warning("%s was trained on all of this holdout, so the score flatters.", start.name)
        sample = holdout_sample(held_out, Fingerprint())
    evaluation, base = evaluated(model, held_out, sample, tokens, device), None
    if inputs.model:
        base = evaluated_base(inputs.model, tokenizer, tokens, model.context_length, held_out, sample, device)
    return Evaluated(model, evaluation, base, corpus, sample, ancestors, tokens, needs_reference(tokens, spec))
