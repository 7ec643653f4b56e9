"""The main flow, up to tokens."""

from prefect import flow

from lmkiln.orchestration.reporting import Overrides, reported, run_name, shown_in_prefect
from lmkiln.pipeline.graph import prepare
from lmkiln.pipeline.preparation import preprocess
from lmkiln.pipeline.summary import Summary, summarize_data
from lmkiln.recipe.loading import load_recipe
from lmkiln.tasks.stage_task import flow_context


@flow(name="prepare-data", flow_run_name=run_name, persist_result=False)
@reported
def prepare_data(recipe: str | list[str], overrides: Overrides = None) -> Summary:
    """Download, clean, split and tokenize a recipe's data."""
    spec, context = load_recipe(recipe, overrides), flow_context()
    data = prepare(context, spec, preprocess)
    return shown_in_prefect(summarize_data(spec.name, context.stages, data))
