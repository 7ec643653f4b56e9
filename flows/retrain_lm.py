"""Retraining: the main flow, with a preface and a clearing up."""

from typing import Any

from prefect import flow
from prefect.events import emit_event
from prefect.states import Completed, State

from lmkiln.evaluation.summary_text import verdict_line
from lmkiln.flows.graph import tokens_from, train_model
from lmkiln.flows.reporting import reported
from lmkiln.flows.summary import (
    Summary,
    shown_in_prefect,
    summarize_data,
    summarize_held,
    summarize_model,
    summarize_unchanged,
)
from lmkiln.models.checking import check_architecture
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.model import Shape
from lmkiln.recipe.schema import Recipe, check_retraining
from lmkiln.services.prefect_http import model_event
from lmkiln.store.ledger import Ledger
from lmkiln.tasks.download import download
from lmkiln.tasks.preface import find_unchanged, inherit, screen
from lmkiln.tasks.prune import prune_registry, pruning_store
from lmkiln.tasks.publish import check_publishing, publish
from lmkiln.tasks.stage_task import Stages, recording_stages


@flow(name="retrain-lm", persist_result=False)
@reported
def retrain_lm(recipe: str | list[str], overrides: dict[str, Any] | None = None) -> State:
    """Train again if the data or the recipe has changed, and promote the result if it beats the champion.

    Args:
        recipe: A YAML file or a built-in name, or several to merge from left to right.
        overrides: Dotted keys over the recipe, such as {"train.steps": 100}.
    """
    from lmkiln.tracking.abandoned import close_abandoned_runs

    spec = load_recipe(recipe, overrides)
    check_retraining(spec)
    check_architecture(spec.model.part(Shape))
    check_publishing(spec.publish)
    close_abandoned_runs()
    with (ledger := Ledger(spec.name)).noting(), recording_stages() as stages:
        summary = _retrain(spec, stages, ledger)
        summary["pruned"] = prune_registry(spec)
    return Completed(name=summary["outcome"].title(), message=verdict_line(summary), data=shown_in_prefect(summary))


def _retrain(spec: Recipe, stages: Stages, ledger: Ledger) -> Summary:
    inputs = download(spec.data, spec.tokenizer, spec.model)
    if unchanged := find_unchanged(spec, inputs):
        sent = publish(spec.name, spec.publish) if unchanged.champion else None
        return summarize_unchanged(spec.name, stages, unchanged, sent)
    data = tokens_from(inputs, spec, inherit(spec, inputs))
    if held := screen(spec, inputs, data.documents):
        emit_event(**model_event(spec.name, "held", held.champion, held.reason, held.link))
        return summarize_data(spec.name, stages, data) | summarize_held(held)
    with pruning_store(ledger):
        trained = train_model(spec, data)
    return summarize_data(spec.name, stages, data) | summarize_model(trained)
