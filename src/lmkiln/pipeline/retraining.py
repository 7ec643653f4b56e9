"""What a scheduled run adds to the graph: it stops if nothing has changed or new data looks wrong, and it prunes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.filesize import decimal

from lmkiln.data.executor import on_cluster
from lmkiln.data.holdout import HeldOut
from lmkiln.evaluation.scored_model import ScoredModel
from lmkiln.evaluation.screening import Screening
from lmkiln.pipeline.context import Context
from lmkiln.pipeline.data_records import corpus_with, records_for
from lmkiln.pipeline.evaluation import needs_reference
from lmkiln.pipeline.exporting import export
from lmkiln.pipeline.graph import check_recipe, prepare_from, publish, train_model
from lmkiln.pipeline.parents import run_parent
from lmkiln.pipeline.preparation import Inputs, Prepared, PreparedPart, download
from lmkiln.pipeline.request_keys import request_tag, standing_tag
from lmkiln.pipeline.summary import Summary, all_stages, summarize_data, summarize_model
from lmkiln.pipeline.warm_start import find_warm_start
from lmkiln.recipe.schema import Recipe, check_retraining
from lmkiln.runtime.errors import KilnError
from lmkiln.store.pruning import Ledger
from lmkiln.tracking.claims import close_abandoned_runs
from lmkiln.tracking.client import connection, find_experiment, run_link
from lmkiln.tracking.promotion import OVERRIDE_TAG, ROLLED_BACK_TO, VERDICT_TAG, prune_versions
from lmkiln.tracking.registry import (
    STAGE_OF,
    WEIGHTS_TAG,
    MlflowClient,
    ModelVersion,
    champion_of,
    model_folder,
    restore_if_lost,
    stored_copy,
)
from lmkiln.tracking.results import VERSION_TAG

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stop:
    """Why nothing is trained. The run is the one that had this verdict before, and for `held` there is none."""

    outcome: str
    verdict: str
    run_id: str | None
    link: str
    champion: int | None
    version: int | None = None

    def summary(self) -> Summary:
        standing = {"outcome": self.outcome, "verdict": self.verdict, "champion_version": self.champion}
        standing |= {"model_version": self.version}
        return {"mlflow_run_id": self.run_id, "mlflow_url": self.link, "promoted": False, **standing, "published": None}


def retrain(context: Context, spec: Recipe) -> Summary:
    check_retraining(spec)
    check_recipe(spec)
    close_abandoned_runs()
    run_parent(context, spec, retrain)
    with (ledger := Ledger(spec.name)).noting():
        return _retrain(context, spec, ledger) | {"pruned": _prune_registry(spec)}


def _retrain(context: Context, spec: Recipe, ledger: Ledger) -> Summary:
    inputs = context.run(download, spec)
    if unchanged := find_unchanged(spec, inputs):
        if spec.export.gguf:
            context.run(export, None, spec)
        sent = context.run(publish, inputs, spec).summary() if spec.publish.repo and unchanged.champion else None
        return {"name": spec.name, "stages": all_stages(context.stages), **unchanged.summary(), "published": sent}
    data = prepare_from(context, spec, inputs, warm := find_warm_start(spec, inputs))
    if held := screen(spec, data):
        if context.orchestrator and held.champion:
            context.orchestrator.announce(spec.name, held.outcome, held.champion, held.verdict, held.link)
        return summarize_data(spec.name, context.stages, data) | held.summary()
    with _pruning_store(ledger):
        trained = train_model(context, spec, data, warm)
    return summarize_data(spec.name, context.stages, data) | summarize_model(trained)


def find_unchanged(spec: Recipe, inputs: Inputs) -> Stop | None:
    """A verdict against another champion no longer stands, unless a person has since decided on that very model."""
    with connection() as client:
        champion, tag = champion_of(client, spec.name), request_tag(spec, inputs)
        for part in STAGE_OF if champion else ():
            restore_if_lost(client, champion, part)
        experiment = find_experiment(client, spec.name)
        runs = client.search_runs([experiment.experiment_id], f"tags.`{tag}` != ''") if experiment else []
    number = int(champion.version) if champion else None
    for run in runs:
        is_decided = run.data.tags.get(OVERRIDE_TAG, "").startswith(ROLLED_BACK_TO)
        if (
            run.data.tags[tag] == standing_tag(number)
            or is_decided
            or (champion and champion.run_id == run.info.run_id)
        ):
            version = int(run.data.tags[VERSION_TAG])
            return Stop("unchanged", run.data.tags[VERDICT_TAG], run.info.run_id, run_link(run), number, version)
    return None


def screen(spec: Recipe, data: Prepared) -> Stop | None:
    with connection() as client, on_cluster(spec.data.cluster):
        if not (champion := champion_of(client, spec.name)) or WEIGHTS_TAG not in champion.tags:
            return None
        # What a run has looked up is not pruned, so the champion can be restored.
        for part in STAGE_OF:
            stored_copy(champion, part)
        model = ScoredModel.exported(model_folder(client, champion))
        reason = next(
            filter(None, (_reason_to_hold(client, champion, model, data, each) for each in data.parts.values())), ""
        )
        link = run_link(client.get_run(champion.run_id)) if reason else ""
    return Stop("held", reason, None, link, int(champion.version)) if reason else None


def _reason_to_hold(
    client: MlflowClient, champion: ModelVersion, model: ScoredModel, data: Prepared, part: PreparedPart
) -> str:
    corpus, spec = corpus_with(HeldOut(part.documents, part.spec.prompt), part.inputs, part.spec), part.spec
    # A part that the champion never had is a person's change to the recipe.
    if not (record := records_for(client, champion, corpus).get(part.name)):
        return ""
    screening = Screening(corpus, record)
    reason = screening.reason_to_hold(model, spec.train.device)
    if not reason and data.inputs.model and needs_reference(data.tokens, spec):
        base = ScoredModel.base(data.inputs.model, data.tokenizer, data.tokens, model.context_length)
        reason = screening.reversed_preferences(model, base, spec.train.device)
    return f"In the part {part.name}: {reason}" if reason and part.name else reason or ""


def warn_if_held(spec: Recipe, data: Prepared) -> None:
    """For a person who means it. A champion whose files are lost must not keep its successor from training."""
    try:
        if not find_unchanged(spec, data.inputs) and (held := screen(spec, data)):
            log.warning("%s A scheduled run would stop here.", held.verdict)
    except KilnError as error:
        log.warning("%s", error)


def _prune_registry(spec: Recipe) -> list[int]:
    with connection() as client:
        pruned = prune_versions(client, spec.name, spec.retrain)
    if pruned:
        log.info("Pruned the weights of version%s %s.", "s" * (len(pruned) > 1), ", ".join(map(str, pruned)))
    return pruned


@contextmanager
def _pruning_store(ledger: Ledger) -> Iterator[None]:
    """Also after a failure, which may come every night. Not when the run is told to stop, which must be quick."""
    try:
        yield
    except Exception:
        _prune_store(ledger)
        raise
    _prune_store(ledger)


def _prune_store(ledger: Ledger) -> None:
    if freed := ledger.prune():
        log.info("Freed %s of earlier runs' files in the store.", decimal(freed))
