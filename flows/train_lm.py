"""The main flow."""

from functools import partial

from prefect import flow

from lmkiln.orchestration.reporting import Overrides, is_foreground, reported, run_name, shown_in_prefect
from lmkiln.pipeline.coco_fallback import SHORT_RUN, deployment_command, lmkiln_command, offering_other_data
from lmkiln.pipeline.summary import Summary
from lmkiln.pipeline.train_run import train_recipe
from lmkiln.recipe.loading import load_recipe
from lmkiln.tasks.stage_task import flow_context


@flow(name="train-lm", flow_run_name=run_name, persist_result=False)
@reported
def train_lm(recipe: str | list[str], overrides: Overrides = None) -> Summary:
    """Train and evaluate the model that a recipe describes, and promote it if it beats the champion.

    Args:
        recipe: A YAML file or a built-in name, or several to merge from left to right.
        overrides: Dotted keys over the recipe, such as {"train.steps": 100}.
    """
    spec, context = load_recipe(recipe, overrides), flow_context()
    command = partial(lmkiln_command, ["train", "coco"]) if is_foreground() else deployment_command
    with offering_other_data(spec, command, SHORT_RUN):
        return shown_in_prefect(train_recipe(context, spec))
