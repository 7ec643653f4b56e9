"""Trains every combination of some settings, ranks them, and sends the best to the gate."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lmkiln.evaluation.preference_gate import has_collapsed
from lmkiln.models.checking import check_architecture
from lmkiln.pipeline.context import Context, Stages
from lmkiln.pipeline.exporting import check_exporting
from lmkiln.pipeline.graph import Candidate, deliver, prepare, train_candidate
from lmkiln.pipeline.parents import run_parent
from lmkiln.pipeline.preparation import Prepared
from lmkiln.pipeline.publishing import check_publishing
from lmkiln.pipeline.summary import Summary, summarize_data, summarize_model
from lmkiln.pipeline.train_run import train_recipe
from lmkiln.pipeline.training import origin_tags
from lmkiln.recipe.grid import Trial
from lmkiln.recipe.model import Shape
from lmkiln.runtime.errors import KilnError, first_line
from lmkiln.runtime.redaction import redacted_values
from lmkiln.store.checksums import value_checksum
from lmkiln.tracking.client import run_link
from lmkiln.tracking.sweeps import Run, adopt, child_tags, log_ranking, sweep_run

log = logging.getLogger(__name__)
SCORES = ("holdout_bits_per_byte", "holdout_loss")


@dataclass(frozen=True)
class Attempt:
    trial: Trial
    data: Prepared
    stages: Stages
    candidate: Candidate | None
    row: dict[str, Any]


def run_sweep(context: Context, trials: list[Trial], grid: dict[str, list[Any]]) -> Summary:
    for trial in trials:
        check_architecture(trial.spec.model.part(Shape))
        check_exporting(trial.spec)
    name = trials[0].spec.name
    check_publishing(trials[0].spec.publish)
    for spec in {trial.spec.model.pretrained: trial.spec for trial in trials}.values():
        run_parent(context, spec, train_recipe)
    prepared = list(zip(trials, _prepare(context, trials), strict=True))
    key = value_checksum([(trial.spec.model_dump_json(), data.tokens.checksum) for trial, data in prepared])[:32]
    with sweep_run(name, key, redacted_values(grid), origin_tags(context)) as parent:
        if context.orchestrator:
            context.orchestrator.show_link(run_link(parent))
        attempts = []
        for number, (trial, data) in enumerate(prepared, 1):
            log.info("Trial %d of %d: %s", number, len(trials), trial.label)
            attempts.append(
                _attempt(replace(context, tags=child_tags(parent, trial.label), stages={}), trial, data, parent)
            )
        best, candidate, rows = _rank(attempts)
        trained = deliver(context, best.trial.spec, best.data, candidate)
        log_ranking(parent, rows, trained.registered.outcome, trained.registered.verdict)
    winner = summarize_data(name, context.stages | best.stages, best.data) | summarize_model(trained)
    return {
        "name": name,
        "mlflow_run_id": parent.info.run_id,
        "mlflow_url": run_link(parent),
        "trials": rows,
        "best": winner,
    }


def _prepare(context: Context, trials: list[Trial]) -> list[Prepared]:
    """Once for each tokenizer and prompt, and all before any training, so that files which arrive meanwhile wait."""
    needs = [repr((t.spec.prompt, t.spec.tokenizer, t.spec.model.pretrained, t.spec.model.revision)) for t in trials]
    prepared = {need: prepare(context, trial.spec) for need, trial in dict(zip(needs, trials, strict=True)).items()}
    return [prepared[need] for need in needs]


def _attempt(context: Context, trial: Trial, data: Prepared, parent: Run) -> Attempt:
    """A rate that diverges or a model that does not fit is a result, and the sweep goes on."""
    values, call = redacted_values(trial.values), partial(train_candidate, context, trial.spec, data)
    row = {"rank": None, "label": trial.label, "values": values, "error": None}
    row |= dict.fromkeys([*SCORES, "train_seconds", "mlflow_run_id", "mlflow_url"])
    try:
        candidate = context.run_subflow("sweep-trial", trial.label, values, call)
    except KilnError as error:
        row["error"] = first_line(error)
        log.warning("This trial failed: %s", row["error"])
        return Attempt(trial, data, context.stages, None, row)
    result = candidate.evaluated
    row |= result.metrics | {"train_seconds": candidate.weights.train_seconds}
    if result.learned_preferences and result.base_bits_per_byte:
        row["collapsed"] = has_collapsed(result.bits_per_byte, result.base_bits_per_byte)
    row |= adopt(parent, trial.spec.name, candidate.weights.key, result.key)
    return Attempt(trial, data, context.stages, candidate, row)


def _standing(attempt: Attempt) -> tuple[Any, ...]:
    """Lower is better. With preferences, one that the gate would refuse as collapsed comes after all others."""
    row = attempt.row
    preferences = (-row.get(name, 0) for name in ("preference_accuracy", "preference_margin"))
    on_task = -attempt.candidate.evaluated.tasks.get(attempt.trial.spec.gate.metric, 0) if attempt.candidate else 0
    return not attempt.candidate, row.get("collapsed", False), on_task, *preferences, row[SCORES[0]] or 0


def _rank(attempts: list[Attempt]) -> tuple[Attempt, Candidate, list[dict[str, Any]]]:
    ordered = sorted(attempts, key=_standing)
    best = ordered[0]
    if not best.candidate:
        raise KilnError(f"Every trial failed. The first, {best.trial.label}: {best.row['error']}")
    rows = [each.row | {"rank": rank} if each.candidate else each.row for rank, each in enumerate(ordered, 1)]
    return best, best.candidate, rows
