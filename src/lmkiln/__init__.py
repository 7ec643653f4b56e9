"""Turns text into a trained, evaluated and registered language model from one recipe."""

from lmkiln.api import plan, prepare, train
from lmkiln.environment import quieten_dependencies
from lmkiln.errors import KilnError

__all__ = ["KilnError", "plan", "prepare", "train"]

quieten_dependencies()
