"""Walks the graph without building anything."""

from lmkiln.flows.graph import prepare_tokens, train_model
from lmkiln.recipe.schema import Recipe
from lmkiln.store.stage import looking_only
from lmkiln.tasks.stage_task import Stages, recording_stages


def plan_stages(spec: Recipe) -> Stages:
    with looking_only(), recording_stages() as stages:
        train_model(spec, prepare_tokens(spec))
    return stages
