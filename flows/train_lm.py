"""The main flow."""

from typing import Any

from prefect import flow

from lmkiln.flows.graph import prepare_tokens, train_model
from lmkiln.flows.reporting import reported
from lmkiln.flows.summary import Summary, shown_in_prefect, summarize_data, summarize_model
from lmkiln.flows.ways_out import SHORT_RUN, coco_command
from lmkiln.models.checking import check_architecture
from lmkiln.recipe.loading import load_recipe
from lmkiln.recipe.model import Shape
from lmkiln.tasks.assist import assist
from lmkiln.tasks.other_data import offering_other_data
from lmkiln.tasks.preface import warn_if_held
from lmkiln.tasks.publish import check_publishing
from lmkiln.tasks.stage_task import recording_stages
from lmkiln.training.hosts import first_host


@flow(name="train-lm", persist_result=False)
@reported
def train_lm(recipe: str | list[str], overrides: dict[str, Any] | None = None) -> Summary:
    """Train and evaluate the model that a recipe describes, and promote it if it beats the champion.

    Args:
        recipe: A YAML file or a built-in name, or several to merge from left to right.
        overrides: Dotted keys over the recipe, such as {"train.steps": 100}.
    """
    spec = load_recipe(recipe, overrides)
    check_architecture(spec.model.part(Shape))
    with (
        first_host(spec.train) as is_first,
        recording_stages() as stages,
        offering_other_data(spec, coco_command, SHORT_RUN),
    ):
        if not is_first:
            data = prepare_tokens(spec)
            assist(data.tokens, data.tokenizer, data.inputs, spec)
            return shown_in_prefect(summarize_data(spec.name, stages, data))
        check_publishing(spec.publish)
        data = prepare_tokens(spec)
        warn_if_held(spec, data.inputs, data.documents)
        trained = train_model(spec, data)
    return shown_in_prefect(summarize_data(spec.name, stages, data) | summarize_model(trained))
