"""A run that a person starts: it trains whatever the data looks like, and only says what a schedule would hold."""

from lmkiln.pipeline.context import Context
from lmkiln.pipeline.graph import check_recipe, lend_ranks, prepare, train_model
from lmkiln.pipeline.parents import run_parent
from lmkiln.pipeline.retraining import warn_if_held
from lmkiln.pipeline.summary import Summary, summarize_data, summarize_model
from lmkiln.recipe.schema import Recipe
from lmkiln.training.hosts import first_host


def train_recipe(context: Context, spec: Recipe) -> Summary:
    with first_host(spec.train) as is_first:
        if not is_first:
            lend_ranks(context, spec, data := prepare(context, spec))
            return summarize_data(spec.name, context.stages, data)
        check_recipe(spec)
        run_parent(context, spec, train_recipe)
        data = prepare(context, spec)
        warn_if_held(spec, data)
        trained = train_model(context, spec, data)
    return summarize_data(spec.name, context.stages, data) | summarize_model(trained)
