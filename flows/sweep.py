"""The sweep flow."""

from typing import Any

from prefect import flow

from lmkiln.evaluation.summary_text import Summary, ranking_text
from lmkiln.orchestration.reporting import Overrides, reported, run_name, shown_in_prefect
from lmkiln.pipeline.sweep import run_sweep
from lmkiln.recipe.grid import load_trials
from lmkiln.tasks.stage_task import flow_context


@flow(name="sweep", flow_run_name=run_name, persist_result=False)
@reported
def sweep(recipe: str | list[str], grid: dict[str, list[Any]], overrides: Overrides = None) -> Summary:
    """Train every combination of some settings, rank them, and send the best to the gate.

    Args:
        recipe: A YAML file or a built-in name, or several to merge from left to right.
        grid: Dotted keys with the values to try, such as {"train.lr": [0.001, 0.003]}.
        overrides: Dotted keys over the recipe, for every combination.
    """
    return shown_in_prefect(run_sweep(flow_context(), load_trials(recipe, grid, overrides), grid), ranking_text)
