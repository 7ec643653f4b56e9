"""The main flow, up to tokens."""

from typing import Any

from prefect import flow

from lmkiln.flows.graph import prepare_tokens
from lmkiln.flows.reporting import reported
from lmkiln.flows.summary import Summary, shown_in_prefect, summarize_data
from lmkiln.recipe.loading import load_recipe
from lmkiln.tasks.stage_task import recording_stages


@flow(name="prepare-data", persist_result=False)
@reported
def prepare_data(recipe: str | list[str], overrides: dict[str, Any] | None = None) -> Summary:
    """Download, clean, split and tokenize a recipe's data."""
    spec = load_recipe(recipe, overrides)
    with recording_stages() as stages:
        data = prepare_tokens(spec, to_score=False)
    return shown_in_prefect(summarize_data(spec.name, stages, data))
