"""The flow that schedules run."""

from prefect import flow
from prefect.states import Completed, State

from lmkiln.evaluation.summary_text import verdict_line
from lmkiln.orchestration.reporting import Overrides, reported, run_name, shown_in_prefect
from lmkiln.pipeline.retraining import retrain
from lmkiln.recipe.loading import load_recipe
from lmkiln.tasks.stage_task import flow_context


@flow(name="retrain-lm", flow_run_name=run_name, persist_result=False)
@reported
def retrain_lm(recipe: str | list[str], overrides: Overrides = None) -> State:
    """Train again if the data or the recipe has changed, and promote the result if it beats the champion.

    Args:
        recipe: A YAML file or a built-in name, or several to merge from left to right.
        overrides: Dotted keys over the recipe, such as {"train.steps": 100}.
    """
    summary = retrain(flow_context(), load_recipe(recipe, overrides))
    return Completed(name=summary["outcome"].title(), message=verdict_line(summary), data=shown_in_prefect(summary))
