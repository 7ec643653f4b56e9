"""The commands that start the coco job on other data."""

import json
import shlex

from prefect.runtime import deployment

from lmkiln.recipe.merging import Settings
from lmkiln.tasks.other_data import lmkiln_command

# It takes a few minutes on a CPU.
SHORT_RUN = {"train.steps": 100, "train.batch_size": 32, "train.lr": 0.0003, "train.warmup": 10}


def coco_command(overrides: Settings) -> str:
    """In the way that this run was started."""
    return deployment_command(overrides) if deployment.id else lmkiln_command(["train", "coco"], overrides)


def deployment_command(overrides: Settings) -> str:
    parameters = f" -p overrides={shlex.quote(json.dumps(overrides))}" if overrides else ""
    return f"prefect deployment run train-lm/coco --watch{parameters}"
