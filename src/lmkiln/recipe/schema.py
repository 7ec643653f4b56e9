"""The recipe as a whole."""

from typing import Self

from pydantic import Field, model_validator

from lmkiln.errors import KilnError
from lmkiln.recipe.model import Model
from lmkiln.recipe.preparation import Preparation
from lmkiln.recipe.prompt import Prompt
from lmkiln.recipe.publishing import Publishing
from lmkiln.recipe.reading import Origin, Reading
from lmkiln.recipe.retraining import Gate, Retraining
from lmkiln.recipe.sampling import Sampling
from lmkiln.recipe.section import Section
from lmkiln.recipe.tokenizer import Tokenizer
from lmkiln.recipe.training import Training


class Data(Origin, Reading, Preparation):
    pass


class Recipe(Section):
    name: str = Field(pattern=r"^\w[\w.-]{0,99}$")
    """The MLflow experiment and registered model: letters, digits, dots, dashes and underscores."""
    data: Data
    """The text, and how it is read, cleaned and split."""
    prompt: Prompt | None = None
    """The template around each text. Absent for plain text."""
    tokenizer: Tokenizer = Field(default_factory=Tokenizer)
    """By default a pretrained model's own, else a trained BPE."""
    model: Model = Field(default_factory=Model)
    """A pretrained model, or the shape of a new one."""
    train: Training = Field(default_factory=Training)
    """The horizon, the optimizer and the devices."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How the run's samples are drawn, and the exported model's defaults."""
    gate: Gate = Field(default_factory=Gate)
    """When a new model replaces the champion."""
    retrain: Retraining = Field(default_factory=Retraining)
    """What retraining starts from, and what it keeps."""
    publish: Publishing = Field(default_factory=Publishing)
    """Where the champion is published, if anywhere."""

    @model_validator(mode="after")
    def _tokenizer_suits_the_model(self) -> Self:
        self.tokenizer.check_against(self.model)
        return self


def check_retraining(spec: Recipe) -> None:
    if spec.train.hosts > 1:
        raise KilnError("Retraining runs on one worker, so train.hosts must be 1. Use train.processes for its GPUs.")
