"""Turns text into a trained, evaluated and published language model from one recipe."""

from lmkiln.api import (
    checkpoint,
    doctor,
    evaluate,
    export_dataset,
    export_model,
    generate,
    init,
    inspect,
    plan,
    prepare,
    promote,
    publish,
    retrain,
    runs,
    schedule,
    sweep,
    train,
)
from lmkiln.runtime.environment import configure_dependencies
from lmkiln.runtime.errors import KilnError

__all__ = [
    "KilnError",
    "checkpoint",
    "doctor",
    "evaluate",
    "export_dataset",
    "export_model",
    "generate",
    "init",
    "inspect",
    "plan",
    "prepare",
    "promote",
    "publish",
    "retrain",
    "runs",
    "schedule",
    "sweep",
    "train",
]

configure_dependencies()
