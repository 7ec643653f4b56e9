"""Turns text into a trained, evaluated and registered language model from one recipe."""

from lmkiln.api import generate, plan, prepare, train
from lmkiln.environment import configure_dependencies
from lmkiln.errors import KilnError

__all__ = ["KilnError", "generate", "plan", "prepare", "train"]

configure_dependencies()
